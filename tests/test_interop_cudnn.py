"""cuDNN's packed weights, which `jax.experimental.rnn` uses too."""

import dataclasses
import pathlib

import jax
import jax.numpy as jnp
import pytest
from interop_cases import LENGTHS, X
from jax.experimental import rnn as jax_rnn
from rnn_cases import run, weights
from support import assert_close, assert_equal, normal

import jax_seqops as so
from jax_seqops import interop

pytestmark = pytest.mark.usefixtures("other_frameworks_settings")


@pytest.mark.parametrize(
    "cell, options",
    [("lstm", {"proj_size": 3}), ("gru", {"skip_input": True}), ("rnn", {"use_bias": False})],
)
def test_cudnn_round_trip(cell, options):
    options = options | {"num_layers": 3, "bidirectional": True, "nonlinearity": "tanh"}
    params = weights(cell, 6, 6, **options)
    flat = interop.to_cudnn(params)
    assert flat.shape == (interop.cudnn_param_count(cell, 6, 6, **options),)
    assert_equal(interop.from_cudnn(flat, cell, 6, 6, **options), params)
    with pytest.raises(ValueError, match="flat has shape"):
        interop.from_cudnn(flat[1:], cell, 6, 6, **options)


@pytest.mark.parametrize("mode, absent", [("single_input", "b_hh"), ("single_recurrent", "b_ih")])
def test_cudnn_with_a_single_bias(mode, absent):
    options, double = {"num_layers": 2, "bias_mode": mode}, weights("gru", 5, 6, num_layers=2)
    params = tuple(dataclasses.replace(layer, **{absent: None}) for layer in double)
    flat = interop.to_cudnn(params, bias_mode=mode)
    assert flat.size == interop.cudnn_param_count("gru", 5, 6, **options) == 18 * (11 + 12 + 2)
    assert_equal(interop.from_cudnn(flat, "gru", 5, 6, **options), params)
    with pytest.raises(ValueError, match=f"has a {absent}"):
        interop.to_cudnn(double, bias_mode=mode)


@pytest.mark.parametrize("layers, both", [(1, False), (3, True)])
def test_compat_lstm_is_jax_experimentals(layers, both):
    sizes, key = (5, 6, layers), jax.random.key(0)
    flat = so.compat.init_lstm_weight(key, *sizes, both)
    assert_equal(flat, jax_rnn.init_lstm_weight(key, *sizes, both))
    h, c = normal(1, 2, layers * (1 + both), 3, 6)

    def theirs(flat):
        unpacked = jax_rnn.unpack_lstm_weights(flat, *sizes, both)
        return jax_rnn.lstm_ref(X, h, c, *unpacked, LENGTHS, *sizes, 0.0, both)

    def ours(flat):
        return so.compat.lstm(X, h, c, flat, LENGTHS, *sizes, 0.0, both)

    def with_gradient(function):
        return jax.jit(
            lambda w: (function(w), jax.grad(lambda w: sum(map(jnp.sum, function(w))))(w))
        )(flat)

    assert_close(with_gradient(ours), with_gradient(theirs), 3e-5)
    with pytest.raises(ValueError, match=r"dropout is 0\.1"):
        so.compat.lstm(X, h, c, flat, LENGTHS, *sizes, 0.1, both)


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    "mode, absent",
    [("double", {}), ("single_input", {"b_hh": None}), ("single_recurrent", {"b_ih": None})],
)
def test_cudnn_packs_its_weights_as_we_do(torch, monkeypatch, cell, mode, absent):
    if not torch.cuda.is_available():
        pytest.skip("needs a PyTorch with CUDA")
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parents[1])
    from benchmarks import cudnn

    options = {"num_layers": 2, "bidirectional": True}
    params = tuple(dataclasses.replace(w, **absent) for w in weights(cell, 5, 6, **options))
    stack = cudnn.Stack("standard", "float32", cell, 2, 7, 3, 5, 6, 2, bias_mode=mode)
    flat = stack.pack(jax.device_put(params))
    assert_equal(interop.from_cudnn(flat, cell, 5, 6, bias_mode=mode, **options), params)
    y = stack.function()(torch.tensor(X, device="cuda").transpose(0, 1), flat)
    assert_close(run(params, X)[0], y.transpose(0, 1).cpu().numpy(), 2e-3)
