"""One of the two processes of `test_sharding.test_two_processes`."""

import sys

import jax
from op_cases import CASES
from support import assert_close

if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((2,), ("data",))
    for case in CASES.values():
        weights, *rows = case.arguments()
        step = jax.jit(jax.value_and_grad(case.loss(None)))
        sharding = jax.NamedSharding(mesh, jax.P("data"))
        shared = [jax.make_array_from_callback(a.shape, sharding, a.__getitem__) for a in rows]
        expected = step(weights, *rows)
        with jax.set_mesh(mesh):
            assert_close(step(weights, *shared), expected, 3e-5)
