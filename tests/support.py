"""Comparisons with float64, at the documented tolerances."""

import contextlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_seqops as so

# name: (dtype, precision, tolerance of outputs, tolerance of gradients)
FORMATS = {
    "highest": (jnp.float32, "highest", 1e-5, 3e-5),
    "float32": (jnp.float32, None, 2e-3, 5e-3),
    "float16": (jnp.float16, None, 2e-3, 5e-3),
    "bfloat16": (jnp.bfloat16, None, 1e-2, 2e-2),
}


def on_gpu(*values):
    """Parameters that differ from a test's others only to the kernels."""
    return [pytest.param(value, marks=pytest.mark.gpu) for value in values]


def normal(seed, *shape, dtype=np.float32, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def widen(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def cast(tree, dtype):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), tree)


def assert_close(found, expected, tolerance):
    """Each leaf's relative L2 error is within `tolerance`, and its worst element's error within
    twice that share of its largest element. NaN never passes."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    leaves = jax.tree.leaves_with_path(widen(found))
    for (path, a), b in zip(leaves, jax.tree.leaves(widen(expected)), strict=True):
        assert a.shape == b.shape, jax.tree_util.keystr(path)
        error, norm = np.linalg.norm(a - b), np.linalg.norm(b)
        assert error <= tolerance * norm, f"{jax.tree_util.keystr(path)}: {error / (norm or 1):.2e}"
        worst, largest = abs(a - b).max(initial=0), abs(b).max(initial=0)
        assert worst <= 2 * tolerance * largest, (
            f"{jax.tree_util.keystr(path)}: one element is off by {worst / largest:.2e}"
        )


def assert_equal(found, expected):
    jax.tree.map(np.testing.assert_array_equal, widen(found), widen(expected))


@contextlib.contextmanager
def float64_on_cpu():
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        yield


def with_gradients(function, args, cotangents, **compiler_options):
    @jax.jit(compiler_options=compiler_options)
    def run(args, cotangents):
        outputs, pull_back = jax.vjp(function, *args)
        return outputs, pull_back(jax.tree.map(lambda c, y: c.astype(y.dtype), cotangents, outputs))

    return jax.device_get(run(args, cotangents))


def random_cotangents(function, args, scale=1.0, seed=99):
    outputs, tree = jax.tree.flatten(jax.eval_shape(function, *args))
    return tree.unflatten(
        [normal(seed + i, *y.shape, dtype=y.dtype, scale=scale) for i, y in enumerate(outputs)]
    )


def in_float64(function, args, cotangents):
    with float64_on_cpu():
        return with_gradients(
            lambda *a: function(*a, implementation="xla"),
            widen(args),
            widen(cotangents),
            xla_backend_optimization_level=0,
        )


def check_against_float64(
    function, args, implementation, format, scale=1.0, view=lambda d: d, draws=1
):
    """Compares outputs and gradients with the plain-JAX version in float64, which other tests
    compare with NumPy. `function` takes `args` and `implementation`.
    Gradients are compared through `view`. Of `draws` sets of cotangents it takes the one whose
    gradients cancel least in float64."""

    def ours(*args):
        return function(*args, implementation=implementation)

    def smallest_gradient(solved):
        return min(filter(None, map(np.linalg.norm, jax.tree.leaves(solved[1][1]))), default=0)

    drawn = [random_cotangents(ours, args, scale, 99 * (1 + i)) for i in range(draws)]
    solved = [(cotangents, in_float64(function, args, cotangents)) for cotangents in drawn]
    cotangents, expected = max(solved, key=smallest_gradient)
    found = with_gradients(ours, args, cotangents)
    assert_close(found[0], expected[0], FORMATS[format][2])
    assert_close(view(found[1]), view(expected[1]), FORMATS[format][3])
    assert jax.tree.map(lambda x: x.dtype, found[1]) == jax.tree.map(lambda x: x.dtype, tuple(args))
    return found


def check_finite_differences(function, args):
    """Checks the float64 gradient of `function` along a random direction."""
    with float64_on_cpu():
        args = widen(args)
        cotangents = random_cotangents(function, args)
        direction = random_cotangents(lambda *a: a, args)

        def dot(a, b):
            return sum(np.vdot(x, y) for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True))

        jitted = jax.jit(function)
        ahead, behind = (
            dot(jitted(*jax.tree.map(lambda x, d, s=s: x + s * d, args, direction)), cotangents)
            for s in (1e-6, -1e-6)
        )
        slope = dot(with_gradients(function, args, cotangents)[1], direction)
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5)


def lowered_for_cuda(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def exported_for_cpu_and_cuda(function, *shapes):
    """`shapes` are symbolic ones of float32 arrays, such as "batch, 8"."""
    scope = jax.export.SymbolicScope()
    types = (jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=scope), "f") for s in shapes)
    options = {"platforms": ["cpu", "cuda"], "disabled_checks": so.export_checks()}
    return jax.export.export(jax.jit(function), **options)(*types)


def handlers_in(text):
    return sorted(re.findall(r"custom_call @jax_seqops_(\w+?)_v\d+", text))
