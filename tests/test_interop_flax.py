"""Flax's cells, against their own output."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from interop_cases import LENGTHS, REAL, X, randomised
from rnn_cases import run
from support import assert_close, normal

import jax_seqops as so
from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


def linen_parameters(cell):
    return randomised(linen.RNN(cell).init(jax.random.key(0), X))


def test_a_linen_cells_fields():
    cell = linen.SimpleCell(6, activation_fn=linen.relu)
    params = interop.from_flax(linen_parameters(cell), **vars(cell))
    assert_close(so.rnn(params, X)[0], linen.RNN(cell).apply(linen_parameters(cell), X), 1e-5)
    for kind, field in [
        (linen.SimpleCell, {"residual": True}),
        (linen.LSTMCell, {"gate_fn": linen.hard_sigmoid}),
        (linen.GRUCell, {"activation_fn": linen.relu}),
        (linen.GRUCell, {"carry_init": linen.initializers.ones}),
    ]:
        cell = kind(6, **field)
        with pytest.raises(ValueError, match=f"^{next(iter(field))} is"):
            interop.from_flax(linen_parameters(cell), **vars(cell))
    with_norm = linen_parameters(cell)["params"]["cell"] | {"LayerNorm_0": {"scale": np.ones(6)}}
    with pytest.raises(ValueError, match="has 'LayerNorm_0'"):
        interop.from_flax(with_norm)


@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"])
def test_flax(name):
    cells = [
        getattr(nnx, name)(5, 6, rngs=nnx.Rngs(seed), bias_init=nnx.initializers.normal(1))
        for seed in (0, 1)
    ]
    theirs = nnx.Bidirectional(*map(nnx.RNN, cells))
    assert_close(
        run(interop.from_flax(*cells), X, lengths=LENGTHS)[0],
        theirs(X, seq_lengths=LENGTHS) * REAL,
        1e-5,
    )

    theirs = linen.Bidirectional(*(linen.RNN(getattr(linen, name)(6)) for _ in range(2)))
    variables = randomised(theirs.init(jax.random.key(0), X))
    params = interop.from_flax(
        *(variables["params"][f"{way}_rnn"] for way in ("forward", "backward")), nonlinearity="tanh"
    )
    assert_close(
        run(params, X, lengths=LENGTHS)[0],
        theirs.apply(variables, X, seq_lengths=LENGTHS) * REAL,
        1e-5,
    )


def test_flax_cells_with_other_functions():
    rngs = nnx.Rngs(0)
    assert (
        interop.from_flax(nnx.SimpleCell(5, 6, activation_fn=nnx.relu, rngs=rngs))[0].nonlinearity
        == "relu"
    )
    for cell in (
        nnx.GRUCell(5, 6, activation_fn=nnx.relu, rngs=rngs),
        nnx.LSTMCell(5, 6, gate_fn=nnx.hard_sigmoid, rngs=rngs),
        nnx.SimpleCell(6, 6, residual=True, rngs=rngs),
    ):
        with pytest.raises(ValueError, match="_fn"):
            interop.from_flax(cell)


def test_wrappers_convert_whole(other_frameworks_settings):
    x, key = normal(0, 2, 5, 3), jax.random.key(0)
    rngs = nnx.Rngs(0)
    module = nnx.Bidirectional(*(nnx.RNN(nnx.GRUCell(3, 4, rngs=rngs)) for _ in range(2)))
    assert_close(so.gru(so.interop.from_flax(module), x)[0], module(x), 1e-5)
    assert_close(
        so.gru(so.interop.from_flax(module.forward_rnn), x)[0], module.forward_rnn(x), 1e-5
    )

    boxed = linen.with_partitioning(linen.initializers.normal(1), (None, "model"))
    cells = [linen.SimpleCell(4, jax.nn.relu, kernel_init=boxed) for _ in range(2)]
    module = linen.Bidirectional(*map(linen.RNN, cells))
    y, variables = module.init_with_output(key, x)
    for params in (
        so.interop.from_flax(module.bind(variables)),
        so.interop.from_flax(variables, **vars(module)),
        so.interop.from_flax(variables, nonlinearity="relu"),
    ):
        assert_close(so.rnn(params, x)[0], y, 1e-5)


def test_what_a_wrapper_changes_is_refused():
    rnn = nnx.RNN(nnx.GRUCell(3, 4, rngs=nnx.Rngs(0)), reverse=True)
    with pytest.raises(ValueError, match="reverse is True"):
        so.interop.from_flax(rnn)
    with pytest.raises(ValueError, match="expected a concatenation"):
        so.interop.from_flax(nnx.Bidirectional(rnn, rnn, merge_fn=lambda a, b: a + b))
