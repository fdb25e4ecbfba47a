"""What optimisers and serialisers need of our weights."""

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import processes
import pytest
from flax import linen, nnx
from rnn_cases import weights
from support import assert_close, assert_equal, handlers_in, normal

import jax_seqops as so

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")

X, KEY = normal(0, 3, 7, 4), jax.random.key(0)
PARAMS = weights("lstm", 4, 8, proj_size=4, bidirectional=True)


def chosen(tree):
    """The last names of the leaves that are matrices, and of the others."""
    found = {True: set(), False: set()}
    for path, flag in jax.tree.leaves_with_path(so.matrix_mask(tree)):
        found[flag].add(
            jax.tree_util.keystr(path, simple=True, separator="/")
            .removesuffix("/value")
            .split("/")[-1]
        )
    return found[True], found[False]


def test_the_mask_knows_every_kind_of_tree():
    ours = {"w_ih", "w_hh", "w_proj"}, {"b_ih", "b_hh"}
    boxed = linen.with_partitioning(linen.initializers.zeros, ("model",))
    assert chosen(PARAMS) == chosen(nnx.state(so.nnx.LSTM.from_params(PARAMS))) == ours
    assert chosen(so.linen.LSTM(8, proj_size=4, bias_init=boxed).init(KEY, X)) == ours
    assert chosen(linen.MultiHeadAttention(2).init(KEY, X)) == ({"kernel"}, {"bias"})
    assert chosen(eqx.nn.Conv1d(4, 8, 3, key=KEY)) == ({"weight"}, {"bias"})
    others = {"embedding": X[0], "gain": X[0, 0], "peephole": X, "steps": np.ones((2, 2), int)}
    assert chosen(others | {"activation": jnp.tanh})[0] == {"embedding"}


def test_adamw_decays_only_the_matrices():
    optimiser = optax.adamw(1.0, weight_decay=0.5, mask=so.matrix_mask)
    zeros = jax.tree.map(jnp.zeros_like, PARAMS)
    ((updates,), _), (layer,) = optimiser.update(zeros, optimiser.init(PARAMS), PARAMS), PARAMS
    assert_close(updates.w_hh, -0.5 * layer.w_hh, 1e-6)
    assert not updates.b_ih.any() and not updates.b_hh.any()


@pytest.mark.parametrize("in_module", [False, True])
def test_muon_treats_each_direction_as_a_matrix_and_leaves_the_biases_to_adam(in_module):
    def dimensions(params):
        numbers = optax.contrib.MuonDimensionNumbers(-2, -1)
        return jax.tree.map(
            lambda is_matrix: numbers if is_matrix else None, so.matrix_mask(params)
        )

    def first_update(optimiser, tree):
        return jax.jit(optimiser.update)(tree, optimiser.init(tree), tree)[0]

    module = so.nnx.LSTM.from_params(PARAMS)
    tree = nnx.state(module) if in_module else PARAMS
    found = first_update(optax.contrib.muon(1.0, muon_weight_dimension_numbers=dimensions), tree)
    (found,) = nnx.merge(nnx.graphdef(module), found).params if in_module else found
    plain = {"matrix": PARAMS[0].w_hh[1], "vector": PARAMS[0].b_ih[1]}
    expected = first_update(optax.contrib.muon(1.0), plain)
    assert_close({"matrix": found.w_hh[1], "vector": found.b_ih[1]}, expected, 1e-4)


def test_a_whole_model_exports_and_serialises_with_its_weights_as_arguments():
    def step(params, x):
        def loss(params):
            y = so.conv1d(x[..., :1], params[1], padding="SAME")
            y = so.dropout(so.rnn(params[0], so.conv1d(y, params[2], groups=4))[0], 0.1, KEY)
            return so.ctc_loss(y, np.ones((3, 1), int)).sum()

        return jax.value_and_grad(loss)(params)

    args = (weights("relu", 4, 8), normal(1, 3, 1, 4), normal(2, 2, 1, 4)), X
    options = {"platforms": ["cpu", "cuda"], "disabled_checks": so.export_checks()}
    exported = jax.export.export(jax.jit(step), **options)(*args)
    assert len(set(handlers_in(exported.mlir_module()))) >= 8
    assert_close(
        jax.export.deserialize(exported.serialize()).call(*args), jax.jit(step)(*args), 1e-5
    )


def test_flax_serialisation_keeps_the_weights_and_their_equations():
    saved = {"rnn": weights("relu", 4, 8, num_layers=2, use_bias=False)}
    stored = flax.serialization.to_bytes(saved)
    assert_equal(flax.serialization.from_bytes(jax.tree.map(np.zeros_like, saved), stored), saved)
    for cell, use_bias in (("rnn", False), ("relu", True), ("gru", False)):
        other = {"rnn": weights(cell, 4, 8, num_layers=2, use_bias=use_bias)}
        with pytest.raises(ValueError, match="the stored layer has"):
            flax.serialization.from_bytes(other, stored)


def test_flax_may_be_imported_afterwards():
    program = """
import sys, jax, jax_seqops as so
params = so.init_rnn(jax.random.key(0), "gru", 2, 2)
print("flax" in sys.modules)
import flax
print(sorted(flax.serialization.msgpack_restore(flax.serialization.to_bytes(params))["0"]))
"""
    assert processes.run("-c", program).splitlines() == [
        "False",
        "['b_hh', 'b_ih', 'w_hh', 'w_ih']",
    ]
