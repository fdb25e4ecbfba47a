"""`so.scan`: compiles a step that is written in JAX into a cell for our kernels."""
