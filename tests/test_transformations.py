"""Every op under every transformation, against plain JAX or a Python loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from op_cases import BATCH, CASES
from support import assert_close, float64_on_cpu, handlers_in, lowered_for_cuda, widen

TOLERANCE = 3e-5
pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def training_step(case, implementation):
    return jax.value_and_grad(case.loss(implementation), (0, 1))


def agrees_with_xla(build, implementation, *args):
    assert_close(jax.jit(build(implementation))(*args), jax.jit(build("xla"))(*args), TOLERANCE)


def test_eager(case, primitives):
    args = case.arguments()
    expected = jax.jit(training_step(case, "xla"))(*args)
    assert_close(training_step(case, primitives)(*args), expected, TOLERANCE)
    with jax.disable_jit():
        assert_close(case.loss(primitives)(*args), expected[0], TOLERANCE)


@pytest.mark.parametrize(
    "axes", [(None, 1, None), (0, None, None), (None, None, 1), (0, 2, 0)], ids=str
)
def test_vmap_of_grad_equals_a_loop(case, primitives, axes):
    fixed = case.arguments()
    slices = [
        [f if a is None else v for f, v, a in zip(fixed, case.arguments(s), axes, strict=True)]
        for s in range(3)
    ]
    mapped = [
        fixed[i] if a is None else stack([s[i] for s in slices], a) for i, a in enumerate(axes)
    ]
    found = jax.jit(jax.vmap(training_step(case, primitives), axes))(*mapped)
    one = jax.jit(training_step(case, "xla"))
    assert_close(found, stack([one(*s) for s in slices]), TOLERANCE)


def test_grad_of_nested_vmap(case, primitives):
    weights = stack([case.arguments(seed)[0] for seed in range(2)])
    _, x, rows = stack([case.arguments(seed) for seed in range(3)])

    def build(implementation):
        over_data = jax.vmap(case.loss(implementation), (None, 0, 0))
        return jax.grad(lambda *args: jax.vmap(over_data, (0, None, None))(*args).sum(), (0, 1))

    agrees_with_xla(build, primitives, weights, x, rows)


def test_grad_of_vmap_over_examples_is_the_batched_call(case, primitives):
    args = case.arguments()

    def build(implementation):
        return jax.grad(
            lambda *a: jax.vmap(case.loss(implementation), (None, 0, 0))(*a).sum(), (0, 1)
        )

    agrees_with_xla(build, primitives, *args)
    calls = [
        line
        for line in lowered_for_cuda(build("cuda"), *args).splitlines()
        if "@jax_seqops" in line
    ]
    assert len(calls) == len(case.handlers) and all(": (tensor<1x1x" in line for line in calls)


def test_checkpoint_inside_scan(case, primitives):
    weights = case.arguments()[0]
    _, x, rows = stack([case.arguments(seed) for seed in range(3)])

    def build(implementation):
        def total(weights, x, rows):
            loss = jax.checkpoint(case.loss(implementation))
            return jax.lax.scan(lambda sum, at: (sum + loss(weights, *at), None), 0.0, (x, rows))[0]

        return jax.value_and_grad(total, (0, 1))

    agrees_with_xla(build, primitives, weights, x, rows)


def test_gradient_penalty(case, primitives):
    def build(implementation):
        return jax.grad(lambda *a: (jax.grad(case.loss(implementation), 1)(*a) ** 2).sum(), (0, 1))

    agrees_with_xla(build, primitives, *case.arguments())


def test_hessian(case, primitives):
    agrees_with_xla(lambda i: jax.hessian(case.loss(i), 1), primitives, *case.arguments(batch=1))


def test_forward_mode(case, primitives):
    weights, x, rows = case.arguments()

    def build(implementation):
        def run(weights, x):
            def function(weights, x):
                return case.call(weights, x, rows, implementation)

            y, push = jax.linearize(function, weights, x)
            along_x = jax.vmap(lambda x: jax.jvp(lambda x: function(weights, x), (x,), (x,)))
            return (
                (y, push(weights, x)),
                jax.jacfwd(lambda s: function(weights, x * s[0] + s[1]))(jnp.ones(2)),
                along_x(jnp.stack([x, -x])),
            )

        return run

    agrees_with_xla(build, primitives, weights, x)
    found = jax.jvp(lambda x: case.loss(primitives)(weights, x, rows), (x,), (x,))[1]
    assert_close(found, np.vdot(jax.jit(jax.grad(case.loss("xla"), 1))(weights, x, rows), x), 1e-4)


def test_derivatives_of_forward_mode(case, primitives):
    weights, x, rows = case.arguments()

    def build(implementation):
        def slope(x):
            return jax.jvp(lambda x: case.loss(implementation)(weights, x, rows), (x,), (x,))[1]

        return lambda x: (jax.grad(slope)(x), jax.jvp(slope, (x,), (x,)))

    agrees_with_xla(build, primitives, x)


def test_x64_mode(case, primitives):
    weights, x, rows = args = case.arguments()
    expected = jax.jit(training_step(case, primitives))(*args)
    with jax.enable_x64():
        found = jax.jit(training_step(case, primitives))(weights, x, rows.astype(np.int64))
    assert_close(found, expected, 1e-6)
    assert {leaf.dtype for leaf in jax.tree.leaves(found)} == {np.dtype(np.float32)}
    with float64_on_cpu():
        assert jax.eval_shape(case.bound(None), *widen((weights, x)), rows).dtype == jnp.float64
        with pytest.raises(ValueError, match="no kernel for float64"):
            case.bound("cuda")(*widen((weights, x)), rows)


def test_lowers_to_our_kernels_alone(case):
    for implementation in (None, "cuda"):
        text = lowered_for_cuda(training_step(case, implementation), *case.arguments())
        assert tuple(handlers_in(text)) == case.handlers
        assert "stablehlo.while" not in text and "stablehlo.convolution" not in text
    assert not handlers_in(lowered_for_cuda(training_step(case, "xla"), *case.arguments()))


def test_cuda_refuses_other_platforms(case):
    with pytest.raises(ValueError, match="compiled for cpu"):
        jax.jit(case.bound("cuda")).trace(*case.arguments()).lower(lowering_platforms=("cpu",))


def test_export_with_a_symbolic_batch(case, primitives):
    weights, x, rows = case.arguments()
    leaves, tree = jax.tree.flatten(weights)
    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [jax.ShapeDtypeStruct((batch, *a.shape[1:]), a.dtype) for a in (x, rows)]

    def step(leaves, x, rows):
        return jax.tree.leaves(training_step(case, primitives)(tree.unflatten(leaves), x, rows))

    allowed = [
        jax.export.DisabledSafetyCheck.custom_call(f"jax_seqops_{h}_v1") for h in case.handlers
    ]
    exported = jax.export.export(
        jax.jit(step), platforms=("cpu", "cuda")[bool(primitives) :], disabled_checks=allowed
    )
    restored = jax.export.deserialize(exported(leaves, *shapes).serialize())
    for size in (1, BATCH + 1):
        args = leaves, *case.arguments(batch=size)[1:]
        assert_close(restored.call(*args), jax.jit(step)(*args), TOLERANCE)
