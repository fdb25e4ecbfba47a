"""The Equinox modules and converter against Equinox's own layers."""

import equinox as eqx
import jax
import numpy as np
import pytest
from support import assert_close, assert_equal, normal

import jax_seqops as so

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")

X, KEY = normal(0, 7, 4), jax.random.key(0)


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_converted_cell_gives_its_own_results(kind, use_bias):
    cell = getattr(eqx.nn, f"{kind}Cell")(4, 8, use_bias, key=KEY)
    layer = getattr(so.equinox, kind).from_params(so.interop.from_equinox(cell))
    start = jax.tree.map(lambda s: s[0], layer.initialize_carry((4,)))
    _, states = jax.lax.scan(lambda state, x: (cell(x, state),) * 2, start, X)
    y, last = eqx.filter_jit(layer)(X)
    assert_close(
        (y, last), (jax.tree.leaves(states)[0], jax.tree.map(lambda s: s[-1:], states)), 1e-5
    )


def test_other_cells_are_refused():
    class Own(eqx.nn.GRUCell):
        def __call__(self, x, h):
            return h

    gru, lstm = eqx.nn.GRUCell(4, 8, key=KEY), eqx.nn.LSTMCell(4, 8, key=KEY)
    assert so.interop.from_equinox(gru, gru)[0].directions == 2
    for cell in (Own(4, 8, key=KEY), eqx.nn.Linear(4, 8, key=KEY)):
        with pytest.raises(TypeError, match="expected Equinox's LSTMCell"):
            so.interop.from_equinox(cell)
    with pytest.raises(ValueError, match="backward is a LSTMCell"):
        so.interop.from_equinox(gru, lstm)


def test_dropout_inference_and_gradients():
    layer = so.equinox.GRU(4, 8, num_layers=2, dropout_rate=0.5, key=KEY)
    with pytest.raises(ValueError, match="key is None"):
        layer(X)
    plain = eqx.nn.inference_mode(layer)(X)
    assert_equal(plain, so.gru(layer.params, X))
    assert not np.array_equal(layer(X, key=KEY)[0], plain[0])
    gradients = eqx.filter_grad(lambda m: jax.vmap(m)(X[None])[0].sum())(
        eqx.nn.inference_mode(layer)
    )
    assert_close(gradients.params, jax.grad(lambda p: so.gru(p, X)[0].sum())(layer.params), 1e-5)


@pytest.mark.parametrize(
    "kind, options",
    [
        ("Conv1d", {}),
        ("Conv1d", {"stride": 2, "padding": "SAME_LOWER", "groups": 2, "use_bias": False}),
        ("Conv1d", {"padding": ((1, 4),), "dilation": 2, "padding_mode": "REFLECT"}),
        ("Conv1d", {"padding": "same", "stride": 3, "padding_mode": "REPLICATE"}),
        ("Conv1d", {"padding": 2, "padding_mode": "circular"}),
        ("ConvTranspose1d", {"stride": 3, "padding": 1, "output_padding": 2, "groups": 2}),
        ("ConvTranspose1d", {"stride": 3, "padding": "SAME_LOWER"}),
        ("ConvTranspose1d", {"stride": 6, "padding": "SAME"}),
        ("ConvTranspose1d", {"stride": 2, "padding": "SAME", "padding_mode": "CIRCULAR"}),
    ],
)
def test_convolutions_are_equinoxs(kind, options):
    ours, theirs = (getattr(m, kind)(4, 6, 4, key=KEY, **options) for m in (so.equinox, eqx.nn))
    assert_equal(jax.tree.leaves(ours), jax.tree.leaves(theirs))
    assert_close(ours(X.T), theirs(X.T), 1e-5)


@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d"])
def test_convolutions_stream_and_load_what_was_saved(kind, tmp_path):
    def make(seed, **options):
        key = jax.random.key(seed)
        return getattr(so.equinox, kind)(4, 6, 4, 2, padding="CAUSAL", key=key, **options)

    eqx.tree_serialise_leaves(tmp_path / "layer.eqx", whole := make(0))
    layer = eqx.tree_deserialise_leaves(tmp_path / "layer.eqx", make(1, channels_first=False))
    first, state = layer(X[:3], layer.initialize_carry((4,)))
    assert_close(np.concatenate([first, layer(X[3:], state)[0]]), whole(X.T).T, 1e-5)
