"""`so.scan` against `lax.scan`. Without a GPU, its generated code runs on the CPU."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stress
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.scipy.special import ndtr
from scan_cases import CELLS, H, W, X, arrays, check, check_cell, check_random_step, check_scan
from scan_spellings import random_spelling
from support import (
    assert_close,
    assert_equal,
    exported_for_cpu_and_cuda,
    handlers_in,
    lowered_for_cuda,
    normal,
    with_gradients,
)

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override
from jax_seqops._scan import elementwise


@pytest.mark.parametrize("name", CELLS)
def test_ten_cells(generated, name):
    check_cell(generated, "highest", name, 5, 3, 12)


@pytest.mark.parametrize("name", ["norm_lstm", "slstm", "spiking", "rotating"])
def test_the_reference(name):
    with jax.default_device(jax.devices("cpu")[0]):
        check_cell(None, "highest", name, 5, 3, 12, reverse=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_steps(generated, seed):
    check_random_step(stress.Draw(seed), generated, large=False)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.usefixtures("other_frameworks_settings")
def test_any_spelling_is_right_or_is_refused_with_a_reason(seed):
    weights, init, xs, step = problem = random_spelling(seed)
    said = so.explain_scan(functools.partial(step, jnp.asarray(weights)), init, xs)
    if said.startswith("Fused"):
        with jax.default_device(jax.devices("cpu")[0]):
            check_scan(None, "highest", problem)
    else:
        assert re.match(r"Not fused: (`\w+` at \S*scan_spellings.py|the step)", said)


@pytest.mark.parametrize("name, totals", [("norm_gru", [2, 1]), ("norm_lstm", [4, 2])])
def test_the_gradient_of_a_norm_needs_one_round_of_totals(name, totals):
    weights, init, xs, step = CELLS[name](arrays(np.float32), 5, 3, 12)

    def loss(weights):
        return so.scan(functools.partial(step, weights), init, xs, implementation="cuda")[1].sum()

    text = lowered_for_cuda(jax.grad(loss), weights)
    assert [int(count) for count in re.findall(r"totals = (\d+)", text)] == totals


@pytest.mark.parametrize("name", ["rotating", "min_gru", "independent"])
def test_chunks_of_time(generated, name):
    weights, *others = CELLS[name](arrays(np.float32), 531, 2, 6)
    if name == "rotating":
        weights[0] += 2.5  # a memory of 100 steps would magnify the rounding of the fixed factor
    check_scan(generated, "highest", (weights, *others), reverse=name == "min_gru")


def test_a_reset_ends_a_nan_in_chunks_of_time(generated):
    x, resets = np.ones((640, 2), np.float32), np.arange(640) == 100
    x[3] = np.nan

    def step(h, at):
        return (jnp.where(at[1], 0, h) / 2 + at[0],) * 2

    found, expected = (so.scan(step, x[0], (x, resets), implementation=i) for i in ("cuda", "xla"))
    assert np.isfinite(expected[0]).all()
    np.testing.assert_allclose(found[1], expected[1], rtol=1e-6)


def test_every_function_has_jaxs_result_at_the_edges(generated):
    edges = np.float32([0, -0.0, 0.3, -0.5, 1, -1, 1.5, 2.5, -7, 90, np.inf, -np.inf, np.nan])
    integers = np.int32([0, 1, -1, 2, -3, 7, 65536, -65537, 2**24 + 1, 5, 9, 2**31 - 1, -(2**31)])
    special = {"and", "or", "xor", "not", "clamp", "integer_pow", "select_n"}
    binary = {"add", "sub", "mul", "div", "rem", "max", "min", "eq", "ne", "lt", "le", "gt", "ge"}

    def everything(a, b, i, j):
        floats = [
            getattr(lax, name)(*(a, b)[: 1 + (name in binary | {"atan2", "pow"})])
            for name in sorted(elementwise.FUNCTIONS - special)
        ]
        floats += [lax.clamp(-b, a, b), a**3, a**-2, jnp.round(a), (a < b) ^ ~(i < j) | (a > 1)]
        others = [getattr(lax, name)(i, j) for name in sorted(binary)]
        others += [i & j, i | j, i ^ j, ~i, -i, abs(i), jnp.sign(i), i**2, i % j, a.astype(i.dtype)]
        return floats + others + [lax.select_n(jnp.clip(i, 0, 2), a, b, -a), i.astype(a.dtype)]

    given = *np.meshgrid(edges, edges), *np.meshgrid(integers, integers)
    init = given, jax.tree.map(jnp.zeros_like, jax.eval_shape(everything, *given))
    found, expected = (
        so.scan(lambda c, _: ((c[0], everything(*c[0])), None), init, length=2, implementation=i)
        for i in (generated, "xla")
    )
    for index, (a, b) in enumerate(zip(found[0][1], expected[0][1], strict=True)):
        assert a.dtype == b.dtype
        tolerance = 2e-5 * (a.dtype == np.float32)
        np.testing.assert_allclose(a, b, tolerance, 1e-7, err_msg=f"result {index}")


@pytest.mark.parametrize("name", ["max", "min", "prod", "argmax", "argmin", "all", "any"])
def test_reductions_over_gates_with_ties_and_nan(generated, name):
    grid = np.meshgrid(*[np.float32([-np.inf, 0, 2, np.nan])] * 3)
    terms = [x.reshape(2, 32) for x in grid]

    def run(how, terms):
        def step(carry, _):
            stacked = jnp.stack([term * carry[0] for term in terms])
            return (carry[0] + 0, getattr(stacked, name)(0).astype(np.float32)), None

        return so.scan(step, (np.ones((2, 32), "f"),) * 2, length=1, implementation=how)[0][1]

    found, expected = (
        with_gradients(functools.partial(run, how), (terms,), np.ones((2, 32), "f"))
        for how in (generated, "xla")
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-6), found, expected)


INDEXING = {
    "set": lambda g, x: g.at[:, 1].set(g[:, 0] * x),
    "set a number": lambda g, x: g.at[:, -1, 6:].set(0.5),
    "add, multiply": lambda g, x: g.at[:, :2].add(1.0).at[:, 1:].multiply(x[:, None]),
    "subtract": lambda g, x: jax.vmap(lambda g, x: g.at[2].subtract(x))(g, x),
    "take": lambda g, x: g * jnp.take(g, -2, 1)[:, None],
    "dynamic": lambda g, x: lax.dynamic_update_slice(
        g, lax.dynamic_slice_in_dim(g, 1, 2, 1), (0,) * 3
    ),
    "flip": lambda g, x: g[:, ::-1] + x[:, None],
}


@pytest.mark.parametrize("name", INDEXING)
def test_indexing_of_whole_gates(generated, name):
    def step(w, gates, x):
        return (jnp.tanh(INDEXING[name](gates * w, x)),) * 2

    check(generated, step, normal(0, 2, 3, 12), normal(1, 4, 2, 12), normal(2, 2, 3, 12))


def two_layers(w, h, x):
    return (jnp.tanh(jnp.tanh(h @ jnp.tile(w, (1, 2)) + 1) @ jnp.concatenate([w, -w.T]) + x),) * 2


def a_slice_of_the_weights_for_each_gate(w, h, x):
    """As in Keras. The second matrix is made only after the first product."""
    return (jnp.tanh(x[:, :4] @ w[:4] + h) * jax.nn.sigmoid(x[:, :4] @ w[4:]),) * 2


def maxout(w, h, x):
    pieces = (h @ jnp.concatenate([w, w.T, w[::-1]], 1)).reshape(3, 8, 3)
    return (jnp.tanh(pieces.max(-1) + x),) * 2


def heads_in_the_step(w, h, x):
    heads = jnp.einsum("bnd,ndk->bnk", h.reshape(3, 2, 4), w[:4].reshape(2, 4, 4))
    heads /= jnp.sqrt(1 + jnp.square(heads).sum(-1, keepdims=True))
    return (heads.reshape(3, 8) + x,) * 2


def one_array_of_two_states(w, state, x):
    h, c = state[:, :8], state[:, 8:]
    c = c / 2 + jnp.tanh(h @ w + x)
    return jnp.concatenate([jnp.tanh(c), c], -1), h


def a_rate_for_each_row(w, carry, x):
    h, rate = carry
    h = jnp.tanh(h * rate[:, None] + x)
    return (h, rate / 2 + h.mean(-1)), rate


def products_with_vectors(w, h, x):
    gate = jax.nn.sigmoid(h @ w[:, :1] + jnp.einsum("bh,bh->b", x, h)[:, None])
    return (gate * h + x,) * 2


def weights_in_the_carry(_, carry, x):
    w, h = carry
    return (w, jnp.tanh(h @ w + x)), h @ w


def the_last_input(w, carry, x):
    h, previous = carry
    return (jnp.tanh(h @ w + x - previous), x), (h, w[0], 1.5, x)


@jax.checkpoint
def dropout_from_keys(w, h, x):
    key = jax.random.fold_in(jax.random.key(0), jnp.asarray(x[1]))
    keeps = jax.random.bits(key, h.shape, np.uint32) > 2**30
    return (jnp.tanh(jnp.where(keeps, h, 0) @ w + x[0]),) * 2


def a_complex_cell(w, z, x):
    z = z * jnp.exp(lax.complex(-abs(z), x) / 4) + jnp.conj(z) / (z * z + 9) + z**3 / 99 + 0.5
    return z, abs(z)


@pytest.mark.parametrize(
    "step, options",
    [
        (two_layers, {}),
        (a_slice_of_the_weights_for_each_gate, {}),
        (heads_in_the_step, {}),
        (one_array_of_two_states, {"init": normal(0, 3, 16)}),
        (a_rate_for_each_row, {"init": (H, H[:, 0])}),
        (products_with_vectors, {}),
        (weights_in_the_carry, {"init": (W, H), "weights": None}),
        (the_last_input, {"init": (H, H), "reverse": True}),
        (dropout_from_keys, {"xs": (X, np.arange(5, dtype=np.int32))}),
        (a_complex_cell, {"init": np.complex64(H * 1j)}),
        (lambda w, h, x: (lax.erf(h + x) + lax.erfc(h),) * 2, {}),
        (lambda w, h, x: (jnp.log2(2 + jnp.sinc(h) + ndtr(h @ w + x)),) * 2, {}),
        (lambda w, h, x: (jnp.select([x > 1, h > 0], [h, jnp.tanh(h @ w)], x),) * 2, {}),
        (maxout, {}),
        (lambda w, h, _: (jnp.sin(h @ w), None), {"xs": None, "length": 4}),
        (lambda w, h, x: (w[0, 0] * h + x,) * 2, {"init": H[0, 0], "xs": X[:, 0, 0]}),
        (lambda w, h, x: (jnp.sin(h @ w[:1, :1]) + x,) * 2, {"init": H[:, :1], "xs": X[..., :1]}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_other_ways_to_write_a_step(generated, step, options):
    check(generated, step, **options)


def test_mixed_precision_keeps_each_dtype(generated):
    def step(h, x):
        low = jnp.matmul(h.astype(x.dtype), W.astype(x.dtype), preferred_element_type=h.dtype)
        return jnp.tanh(low + x.astype(h.dtype)), (h.astype(np.float16), h > 0)

    found, expected = (
        so.scan(step, H, X.astype(jnp.bfloat16), implementation=i) for i in (generated, "xla")
    )
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert_close((found[0], found[1][0]), (expected[0], expected[1][0]), 1e-2)


def test_without_a_gpu_it_is_lax_scan_but_lowers_to_the_kernels_for_cuda(monkeypatch):
    def gradient(scan):
        def loss(w, h, x):
            return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, x)[1].sum()

        return jax.vmap(jax.grad(loss), (None, 0, 1))

    monkeypatch.setattr(extension, "local_capabilities", set)
    with override(scan_fuses=False), jax.default_device(jax.devices("cpu")[0]):
        assert_equal(*(jax.jit(gradient(scan))(W, H, X) for scan in (so.scan, lax.scan)))
        text = lowered_for_cuda(gradient(so.scan), W, H, X)
    assert handlers_in(text) == ["scan"] * 2 and "stablehlo.while" not in text


def test_slices_fuse_with_a_symbolic_batch():
    """JAX then writes them as gathers."""

    def run(scan, state, xs):
        return scan(functools.partial(one_array_of_two_states, W), state, xs)

    args = normal(0, 3, 16), X
    exported = exported_for_cpu_and_cuda(
        functools.partial(run, so.scan), "batch, 16", "5, batch, 8"
    )
    assert handlers_in(exported.mlir_module()) == ["scan"]
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(*args), run(lax.scan, *args), 1e-5)


@pytest.mark.parametrize("reads_xs", [False, True])
def test_a_gradient_exports_with_any_length(reads_xs):
    def gradient(scan, xs):
        def step(w, h, x):
            return jnp.tanh(h @ w + (x if reads_xs else 1)), None

        return jax.grad(lambda w: scan(functools.partial(step, w), H, xs)[0].sum())(W)

    exported = exported_for_cpu_and_cuda(functools.partial(gradient, so.scan), "steps, 3, 8")
    assert handlers_in(exported.mlir_module()) == ["scan"] * 2
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(X), gradient(lax.scan, X), 1e-5)


def test_results_are_as_weakly_typed_as_lax_scans():
    arguments = lambda c, _: ((c[0] + 1.0, 2 * c[1], c[2] / 2), c[1]), (0.0, 1, H), None, 4
    found, expected = so.scan(*arguments), lax.scan(*arguments)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, expected)
    assert_equal(found, expected)


def test_an_unused_output_with_an_infinite_slope_spoils_no_gradient(generated):
    def gradient(how):
        def step(h, x):
            h = jax.nn.relu(h / 2 + x)
            return h, jnp.sqrt(h)

        return jax.grad(lambda x: so.scan(step, H, x, implementation=how)[0].sum())(X)

    assert_close(gradient(generated), gradient("xla"), 1e-6)


def test_a_python_number_takes_the_steps_dtype():
    x = X[:, 0, 0].astype(np.float16)
    found = so.scan(lambda total, x: (total + x, total), 0.0, x)
    assert found[0].dtype == found[1].dtype == np.float16
    assert_close(found, lax.scan(lambda total, x: (total + x, total), 0.0, x), 2e-3)


@pytest.mark.parametrize("steps, rows", [(0, 3), (5, 0), (1, 3)])
def test_empty_and_single_steps(steps, rows):
    arguments = lambda h, x: (jnp.tanh(h @ W + x),) * 2, H[:rows], X[:steps, :rows]
    assert_equal(so.scan(*arguments), lax.scan(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda h, x: (h[0], x), H, X),
        (lambda h, x: ([h], x), H, X),
        (lambda h, x: h, H, X),
        (lambda h, x: (h, x), H, (X, X[1:])),
        (lambda h, x: (h, x), H, X, 4),
        (lambda h, x: (h, x), H),
    ],
)
def test_bad_arguments_raise_what_lax_scan_raises(arguments):
    with pytest.raises((TypeError, ValueError)) as expected:
        lax.scan(*arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value).splitlines()[0])):
        so.scan(*arguments)


@jax.custom_vjp
def clips_its_gradient(x):
    return x


clips_its_gradient.defvjp(lambda x: (x, None), lambda _, d: (jnp.clip(d, -1, 1),))

UNFUSABLE = {
    "cumsum": lambda h, x: jnp.cumsum(h, 1) + x,
    "reduce_max": lambda h, x: h - h.max(-1, keepdims=True) + x,
    "rev": lambda h, x: h[:, ::-1] + x,
    "reduce_sum": lambda h, x: h @ jnp.ones((40, 40)) - h.mean(0, keepdims=True),
    "slice": lambda h, x: jnp.concatenate([h[:, 1:], x[:, :1]], 1),
    "scatter": lambda h, x: h.at[:, 3].set(x[:, 0]),
    "scatter.*no kernel": lambda h, x: h.at[:, :20].apply(jnp.sin),
    "dynamic_slice": lambda h, x: jnp.tile(lax.dynamic_slice_in_dim(h, 30, 20, 1), 2),
    "dot_general": lambda h, x: jnp.tanh(h @ jnp.ones((40, 36))) @ jnp.ones((36, 40)),
    "dot_general.*changes from step": lambda h, x: h @ (x.T @ x),
    "dot_general.*8 gates": lambda h, x: sum(jnp.split(h @ jnp.ones((40, 360)), 9, 1)),
    "clips_its_gradient": lambda h, x: x * clips_its_gradient(h.mean(-1, keepdims=True)),
    "debug_callback": lambda h, x: (jax.debug.callback(id, h), h + x)[1],
}


@pytest.mark.parametrize("name", UNFUSABLE)
def test_what_cannot_fuse_is_named_with_its_line(name, monkeypatch):
    function, x = UNFUSABLE[name], normal(0, 2, 3, 40)
    arguments = lambda h, x: (function(h, x), None), x[0], x
    operation, _, reason = name.partition(".*")
    named = rf"`{operation}` at \S*test_scan.py:{function.__code__.co_firstlineno}\b.*{reason}"
    assert re.match(f"Not fused: {named}", so.explain_scan(*arguments))
    with pytest.raises(ValueError, match=named):
        so.scan(*arguments, implementation="cuda")
    monkeypatch.setattr(extension, "local_capabilities", lambda: {"9.0"})
    with pytest.warns(RuntimeWarning, match=named) as caught:
        found = so.scan(*arguments)
    assert len(caught) == 1 and caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        assert_equal(found, so.scan(*arguments, implementation="xla"))


def explained(step, *shapes):
    texts = []

    def trace(w, init, xs):
        texts.append(so.explain_scan(functools.partial(step, w), init, xs))

    jax.eval_shape(trace, *(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return texts[0]


def test_a_step_that_is_too_large_is_said_to_be_so():
    def dense(w, h, x):
        return jnp.tanh(h @ w + x), None

    def linear_attention(w, state, x):
        state += x[:, :, None] * x[:, None]
        return state, jnp.einsum("bij,bj->bi", state, x)

    assert explained(dense, (1024, 1024), (2, 1024), (9, 2, 1024)).startswith("Fused")
    too_wide = explained(dense, (8192, 8192), (2, 8192), (9, 2, 8192))
    assert re.search("`dot_general` at .* too large to fuse: 8192 units", too_wide)
    assert "too large to fuse" in explained(linear_attention, (), (64, 128, 128), (4096, 64, 128))


def test_the_explanation_says_what_runs_where():
    weights, init, xs, step = CELLS["leaky"](arrays(np.float32), 5, 3, 12)
    assert so.explain_scan(functools.partial(step, weights), init, xs).splitlines() == [
        "Fused: 3 rows, 1 head, 12 units.",
        "Before the loop, over all steps: 1 dot_general.",
        "In the kernel: 1 tanh, 1 dot_general, 2 add, 1 sub, 1 mul.",
        "Between the units: a product of 1 gate in float32.",
        "After the loop, over all steps: 1 tanh, 1 dot_general.",
    ]


def test_generated_code_holds_none_of_the_users_names():
    @jax.custom_jvp
    def secret_function(secret_value):
        return checkpoint_name(jnp.tanh(secret_value), "secret")

    secret_function.defjvps(lambda tangent, y, x: tangent)

    def run(h):
        return so.scan(lambda h, x: (secret_function(h @ W + x), None), h, X)[0].sum()

    text = lowered_for_cuda(jax.value_and_grad(run), H)
    sources = re.findall(r'source = "(.*?)"', text)
    assert handlers_in(text) == ["scan"] * len(sources) == ["scan"] * 2
    assert "secret" not in "".join(sources)


def test_equal_steps_compile_once_and_others_do_not_share():
    def run(rate):
        def step(h, x):
            return h * rate + x, None

        (eqn,) = (
            e for e in jax.make_jaxpr(lambda: so.scan(step, H, X))().eqns if "call" in e.params
        )
        return eqn.params["call"]

    assert run(0.5) == run(0.5) != run(0.50000006)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_gradients_of_shared_values_are_summed_in_float32(generated, dtype):
    """The large terms cancel, and a 16-bit sum would lose the small one among them."""
    init = np.repeat([[1024], [-1024]], 100, 0).repeat(8, 1).astype(dtype)
    init[0], init[-1] = 0.125, 0

    def step(gain, h, gate):
        return h * gain * gate, None

    def total(gain, gates):
        h, _ = so.scan(functools.partial(step, gain), init, gates, implementation=generated)
        return h.astype(np.float32).sum()

    found = jax.grad(total, (0, 1))(np.ones((1, 1), dtype), np.ones((2, 1, 1), dtype))
    assert_equal(found, (np.full((1, 1), 2.0), np.full((2, 1, 1), 1.0)))
