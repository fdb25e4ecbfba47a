"""Causal convolutions with a stride, plain or transposed, in chunks of any size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import with_nan_padding
from support import FORMATS, assert_close, assert_equal, check_against_float64, normal

import jax_seqops as so

X = normal(0, 3, 24, 8)
# name: (transposed, taps, outputs, options)
LAYERS = {
    "strided": (False, 6, 4, {"stride": 3}),
    "stride past the kernel": (False, 2, 8, {"stride": 4, "activation": "silu"}),
    "dilated depthwise": (False, 3, 8, {"stride": 2, "dilation": 3, "groups": 8}),
    "transposed": (True, 4, 6, {"stride": 2}),
    "transposed, uneven": (True, 7, 4, {"stride": 3, "groups": 2}),
    "transposed, with gaps": (True, 2, 3, {"stride": 3}),
}


class Layer:
    def __init__(self, name, **how):
        self.transposed, taps, outputs, self.options = LAYERS[name]
        self.stride, groups = self.options["stride"], self.options.get("groups", 1)
        shape = (outputs // groups, 8) if self.transposed else (8 // groups, outputs)
        self.weights = normal(1, taps, *shape, scale=0.3), normal(2, outputs)
        function = so.causal_conv_transpose1d if self.transposed else so.causal_conv1d
        self.function = functools.partial(
            function, **self.options, **{"precision": "highest"} | how
        )

    def __call__(self, x, state=None, **masks):
        return jax.jit(lambda *a: self.function(*a, **masks))(x, *self.weights, state)

    def whole(self, x):
        how = self.options | {"precision": "highest", "implementation": "xla"}
        if not self.transposed:
            return so.conv1d(x, *self.weights, padding="CAUSAL", **how)
        y = so.conv_transpose1d(x, *self.weights, output_padding=self.stride - 1, **how)
        return y[:, : x.shape[1] * self.stride]


@pytest.mark.parametrize("name", LAYERS)
def test_chunks_of_any_size_equal_the_whole(primitives, name):
    layer, state, pieces = Layer(name, implementation=primitives), None, []
    for chunk in np.split(X[:, :23], [1, 2, 2, 14], axis=1):
        y, state = layer(chunk, state)
        pieces.append(y)
    assert_close(np.concatenate(pieces, 1), layer.whole(X[:, :23]), 1e-5)
    assert_equal(state, layer(X[:, :23])[1])


@pytest.mark.parametrize("name", LAYERS)
def test_a_reset_starts_a_new_sequence(primitives, name):
    layer, resets = Layer(name, implementation=primitives), np.zeros(X.shape[:2], bool)
    resets[:, 12] = True
    y, state = layer(X[:, :5], resets=resets[:, :5])
    rest, state = layer(X[:, 5:], state, resets=resets[:, 5:])
    expected = [layer.whole(half) for half in np.split(X, 2, 1)]
    assert_close(np.concatenate([y, rest], 1), np.concatenate(expected, 1), 1e-5)
    assert_equal(state, layer(X[:, 12:])[1])


@pytest.mark.parametrize("format", ["highest", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_with_a_state_lengths_and_resets(primitives, name, format):
    (dtype, precision, *_), lengths = FORMATS[format], [24, 0, 12]
    layer = Layer(name, precision=precision)
    function = functools.partial(layer.function, lengths=lengths, resets=normal(3, 3, 24) > 1)
    state = jax.eval_shape(layer.function, X[:, :1], *layer.weights)[1]
    args = with_nan_padding(X.astype(dtype), lengths), *layer.weights, normal(4, *state.shape)
    check_against_float64(function, args, primitives, format)


def test_a_row_that_ends_within_a_stride_cannot_go_on():
    layer = Layer("strided")
    y, state = layer(X, lengths=[24, 7, 9])
    assert_close(y[1, :3], layer.whole(X[1:2, :7])[0], 1e-5)
    assert np.isnan(state[1]).all()
    assert_equal(state[2], X[2, 4:9])


def test_a_nan_reaches_only_the_outputs_that_read_it(primitives):
    x = X.copy()
    x[0, 2] = np.nan
    y, _ = Layer("transposed, uneven", implementation=primitives)(x)
    assert np.flatnonzero(np.isnan(y[0]).any(1)).tolist() == list(range(6, 13))


def test_a_state_of_another_length_is_refused():
    for name, steps in (("strided", 8), ("transposed", 2)):
        with pytest.raises(ValueError, match="state has shape"):
            Layer(name)(X, jnp.zeros((3, steps, 8)))


def test_the_transposed_output_lengths():
    options = {"stride": 3, "padding": (1, 2), "output_padding": 1, "dilation": 2}
    y = so.conv_transpose1d(X, normal(1, 4, 2, 8), normal(2, 2), lengths=[24, 5, 0], **options)
    found = so.conv_transpose1d_output_lengths([24, 5, 0], 4, **options)
    assert found.tolist() == [y.shape[1], 17, 0] and y[1, 16].any() and not y[1, 17:].any()
