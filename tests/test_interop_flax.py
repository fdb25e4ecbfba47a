"""Flax's cells, against their own output."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from interop_cases import LENGTHS, REAL, X, randomised
from rnn_cases import run
from support import assert_close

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
