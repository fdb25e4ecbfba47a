"""One small call of every op, for the tests that all ops must pass."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from rnn_cases import weights
from support import normal

import jax_seqops as so

BATCH = 4


@dataclasses.dataclass(frozen=True)
class Case:
    """`call(weights, x, rows, implementation)` gives `[B, ...]`. `rows` holds integers per row."""

    call: Callable
    make_weights: Callable
    handlers: tuple[str, ...]
    """Of a training step."""

    def arguments(self, seed=0, batch=BATCH):
        lengths = np.random.default_rng(seed).integers(3, 7, batch).astype(np.int32)
        return self.make_weights(seed), normal(seed + 1, batch, 6, 8), lengths

    def bound(self, implementation):
        return lambda weights, x, rows: self.call(weights, x, rows, implementation)

    def loss(self, implementation):
        return lambda *args: jnp.sin(self.call(*args, implementation)).sum()


def _recurrent(params, x, lengths, implementation):
    function = getattr(so, params[0].cell)
    y, state = function(
        params, x, lengths=lengths, precision="highest", implementation=implementation
    )
    return y + jax.tree.leaves(state)[-1][0][..., None, :1]


def _convolution(groups):
    def call(weights, x, lengths, implementation):
        options = {"padding": 1, "groups": groups, "activation": "silu", "precision": "highest"}
        return so.conv1d(x, *weights, lengths=lengths, implementation=implementation, **options)

    return call, lambda seed: (normal(seed, 3, 8 // groups, 8, scale=0.3), normal(seed + 9, 8))


def _ctc(scale, x, lengths, implementation):
    labels = jnp.stack([lengths, lengths - 1], axis=-1)
    return so.ctc_loss(x * scale, labels, lengths, implementation=implementation)


def _dropout(scale, x, lengths, implementation):
    return so.dropout(x * scale, 0.4, jax.random.key(0), implementation=implementation)


def _scan(weights, x, lengths, implementation):
    matrix, gain = weights

    def step(h, at):
        gate, candidate = jnp.split(jnp.matmul(h, matrix, precision="highest"), 2, -1)
        candidate += at[0] * gain.reshape(*[1] * (h.ndim - 1), -1)
        new = jax.nn.sigmoid(gate) * jnp.tanh(candidate - candidate.mean(-1, keepdims=True))
        return (jnp.where((at[1] < lengths)[..., None], new, h),) * 2

    xs = jnp.moveaxis(x, -2, 0), np.arange(6, dtype=np.int32).astype(lengths.dtype)
    return jnp.moveaxis(so.scan(step, x[..., 0, :], xs, implementation=implementation)[1], 0, -2)


def _scale(seed):
    return np.float32(1 + seed / 10)


_RNN, _PAIR = ("rnn_backward", "rnn_forward"), ("rnn_pair_backward", "rnn_pair_forward")
CASES = {
    "lstm": Case(_recurrent, lambda seed: weights("lstm", 8, 5, seed, bidirectional=True), _RNN),
    "gru": Case(_recurrent, lambda seed: weights("gru", 8, 8, seed), _RNN),
    "pair": Case(_recurrent, lambda seed: weights("gru", 8, 8, seed, num_layers=2), _PAIR),
    "conv": Case(*_convolution(1), ("conv_dense", "conv_dense", "conv_dense_weights")),
    "depthwise": Case(*_convolution(8), ("conv_depthwise", "conv_depthwise_weights")),
    "scan": Case(_scan, lambda s: (normal(s, 8, 16, scale=0.3), normal(s + 9, 8)), ("scan",) * 2),
    "ctc": Case(_ctc, _scale, ("ctc_backward", "ctc_forward")),
    "dropout": Case(_dropout, _scale, ("dropout", "dropout")),
}
