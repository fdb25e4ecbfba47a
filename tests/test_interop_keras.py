"""Keras's layers, against their own output. Skipped in part if Keras is missing."""

import os

import jax
import numpy as np
import pytest
from interop_cases import LENGTHS, REAL, X, randomised
from rnn_cases import run
from support import assert_close, assert_equal

from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


@pytest.fixture
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras")


@pytest.mark.parametrize(
    "name, options",
    [
        ("LSTM", {}),
        ("GRU", {}),
        ("GRU", {"reset_after": False}),
        ("GRU", {"use_bias": False, "reset_after": True}),
        ("SimpleRNN", {"activation": "relu"}),
    ],
)
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_keras(keras, name, options):
    cell, params, y = name.lower().removeprefix("simple"), (), X
    told = {
        "nonlinearity": options.get("activation"),
        "reset_after": True if "use_bias" in options else None,
    }
    for _ in range(2):
        layer = keras.layers.Bidirectional(
            getattr(keras.layers, name)(6, return_sequences=True, **options)
        )
        layer.build(y.shape)
        layer.set_weights(randomised(layer.get_weights()))
        y, params = (
            layer(y, mask=REAL[..., 0]),
            params + interop.from_keras(cell, layer.get_weights(), **told),
        )
    assert_close(run(params, X, lengths=LENGTHS)[0], y * REAL, 1e-5)
    assert_equal(interop.from_keras(cell, layer.get_weights(), **layer.get_config()), params[1:])
    half = layer.forward_layer
    assert_equal(
        interop.from_keras(cell, half.get_weights(), **half.get_config()),
        jax.tree.map(lambda w: w[:1], params[1:]),
    )
    with pytest.raises(ValueError, match=r"weights\[1\] has shape"):
        interop.from_keras(
            cell,
            [w[..., : None if i != 1 else -1] for i, w in enumerate(layer.get_weights())],
            **told,
        )


@pytest.mark.parametrize(
    "setting, both",
    [
        ({"go_backwards": True}, False),
        ({"activation": "relu"}, False),
        ({"activation": "relu"}, True),
        ({"recurrent_activation": "hard_sigmoid"}, False),
        ({"recurrent_activation": "hard_sigmoid"}, True),
    ],
)
def test_keras_settings_are_refused_by_name(keras, setting, both):
    layer = keras.layers.LSTM(6, **setting)
    layer = keras.layers.Bidirectional(layer) if both else layer
    layer.build(X.shape)
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} is"):
        interop.from_keras("lstm", layer.get_weights(), **layer.get_config())


def test_keras_weights_and_configs_that_do_not_fit():
    arrays, both = [np.ones((5, 24)), np.ones((6, 24)), np.ones(24)], {"layer": {"config": {}}}
    for given, config, cause in [
        ([*arrays[:2], np.ones(48)], {}, "bias of a CuDNNLSTM"),
        (arrays, {"units": 5}, "units is 5"),
        (arrays, {"use_bias": False}, "use_bias is False"),
        (arrays, {"layer_norm": True}, "layer_norm is not known"),
        (arrays, both, "describes 2 directions"),
        (2 * arrays, both | {"merge_mode": "sum"}, "merge_mode is 'sum'"),
    ]:
        with pytest.raises((ValueError, TypeError), match=cause):
            interop.from_keras("lstm", given, **config)
