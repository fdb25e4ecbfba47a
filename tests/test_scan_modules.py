"""Other libraries' cells through `so.scan`, and the `Scan` modules against Flax's `RNN`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import FORMATS, assert_close, assert_equal, handlers_in, lowered_for_cuda, normal

import jax_seqops as so

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")
X, LENGTHS = normal(0, 3, 6, 5), np.array([6, 2, 4])
OPTIONS = [
    {},
    {"seq_lengths": LENGTHS, "return_carry": True},
    {"seq_lengths": LENGTHS, "return_carry": True, "reverse": True, "keep_order": True},
    {"time_major": True, "reverse": True},
]


def check_against(ours, theirs, parameters, tolerance=3e-5):
    """Results and gradients agree, and ours run on two kernels with no loop."""

    def trained(function):
        def run(parameters, x):
            y, pull_back = jax.vjp(function, parameters, x)
            return y, pull_back(y)

        return run

    assert_close(*(jax.jit(trained(f))(parameters, X) for f in (ours, theirs)), tolerance)
    text = lowered_for_cuda(trained(ours), parameters, X)
    assert handlers_in(text) == ["scan"] * 2 and "stablehlo.while" not in text


LINEN_CELLS = [
    linen.LSTMCell(7),
    linen.OptimizedLSTMCell(7),
    linen.GRUCell(7),
    linen.MGUCell(7),
    linen.SimpleCell(7, residual=True),
]


@pytest.mark.parametrize("index", range(len(LINEN_CELLS)))
def test_linen_cells(index):
    cell, options = LINEN_CELLS[index], OPTIONS[index % len(OPTIONS)]
    modules = so.linen.Scan(cell), linen.RNN(cell)
    ours, theirs = (jax.jit(module.init)(jax.random.key(0), X) for module in modules)
    assert_equal(ours, theirs)
    check_against(*(functools.partial(module.apply, **options) for module in modules), theirs)


@pytest.mark.parametrize("cell", [linen.LSTMCell, linen.GRUCell])
def test_linen_cells_in_mixed_precision(cell):
    """Each gate casts its matrix just before its product."""
    modules = [kind(cell(7, dtype=jnp.bfloat16)) for kind in (so.linen.Scan, linen.RNN)]
    variables = jax.jit(modules[1].init)(jax.random.key(0), X)
    check_against(*(module.apply for module in modules), variables, FORMATS["bfloat16"][3])


NNX_CELLS = [nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell]


@pytest.mark.parametrize("cell, options", list(zip(NNX_CELLS, OPTIONS[::-1], strict=True)))
def test_nnx_cells(cell, options):
    splits = [
        nnx.split(kind(cell(5, 7, rngs=nnx.Rngs(0))), nnx.Param, ...)
        for kind in (so.nnx.Scan, nnx.RNN)
    ]
    assert jax.tree.structure(splits[0][1:]) == jax.tree.structure(splits[1][1:])

    def call(structure, _, rest, parameters, x):
        return nnx.merge(structure, parameters, rest, copy=True)(x, **options)

    check_against(*(functools.partial(call, *split) for split in splits), splits[1][1])


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_equinox_cells(name):
    cell = getattr(pytest.importorskip("equinox").nn, name)(5, 7, key=jax.random.key(0))
    init = jnp.zeros(7) if name == "GRUCell" else (jnp.zeros(7), jnp.zeros(7))

    def run(scan, cell, x):
        return jax.vmap(lambda x: scan(lambda h, x: (cell(x, h),) * 2, init, x)[1])(x)

    check_against(functools.partial(run, so.scan), functools.partial(run, jax.lax.scan), cell)


def test_linens_bidirectional_takes_two_scans():
    def both(kind):
        return linen.Bidirectional(kind(linen.GRUCell(4)), kind(linen.GRUCell(4)))

    variables = both(linen.RNN).init(jax.random.key(0), X)
    found, expected = (
        both(kind).apply(variables, X, seq_lengths=LENGTHS) for kind in (so.linen.Scan, linen.RNN)
    )
    assert_close(found, expected, 1e-5)


def test_bad_lengths():
    module = so.linen.Scan(linen.GRUCell(4), return_carry=True)
    call = functools.partial(module.apply, module.init(jax.random.key(0), X), X)
    with pytest.raises(ValueError, match="seq_lengths holds 7"):
        call(seq_lengths=[1, 7, 2])
    for result in jax.jit(call)(seq_lengths=np.array([1, 7, 2])):
        assert np.isnan(result[1]).all() and np.isfinite(result[::2]).all()


class LinenNoise(linen.GRUCell):
    @linen.compact
    def __call__(self, h, x):
        return h / 2, linen.Dropout(0.5, deterministic=False)(jnp.ones_like(h))


class NnxNoise(nnx.GRUCell):
    def __init__(self, counts=False):
        super().__init__(5, 32, rngs=nnx.Rngs(0))
        self.dropout, self.counts = nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=1)), counts
        self.calls = nnx.BatchStat(jnp.zeros(()))

    def __call__(self, h, x):
        if self.counts:
            self.calls[...] += 1
        return h / 2, self.dropout(jnp.ones_like(h))


@pytest.mark.parametrize("each_step", [False, True])
def test_a_mask_for_each_step_or_one_for_all(each_step):
    in_linen = so.linen.Scan(LinenNoise(32), split_rngs={"dropout": each_step})
    in_nnx = so.nnx.Scan(NnxNoise(), broadcast_rngs=None if each_step else "dropout")
    first, second = in_nnx(X), in_nnx(X)
    for y in (first, in_linen.apply({}, X, rngs={"dropout": jax.random.key(0)})):
        assert (y[:, 0] != y[:, 1]).any() == each_step
    assert (first != second).any()


def test_a_cell_that_changes_its_variables_is_refused():
    with pytest.raises(ValueError, match="changed one of its variables"):
        so.nnx.Scan(NnxNoise(counts=True))(X)
