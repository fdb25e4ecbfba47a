"""Times jax_seqops against its peers. `python -m benchmarks --help` lists the options."""
