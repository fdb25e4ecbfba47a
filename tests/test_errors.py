"""Bad input is refused with a message that names the argument."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from rnn_cases import weights

import jax_seqops as so

KEY = jax.random.key(0)
X, KERNEL = np.ones((2, 5, 4), np.float32), np.ones((3, 4, 6), np.float32)
LSTM, GRU, BOTH_WAYS = (
    weights("lstm", 4, 8),
    weights("gru", 4, 8),
    weights("gru", 4, 8, bidirectional=True),
)
H, LABELS = np.zeros((1, 2, 8), np.float32), [[1, 2], [3, 1]]


def changed(params, **fields):
    return (dataclasses.replace(params[0], **fields),)


ERRORS = [
    (r"cell is 'lsmt'", lambda: so.init_rnn(KEY, "lsmt", 4, 8)),
    (r"hidden_size is 0", lambda: so.init_rnn(KEY, "gru", 4, 0)),
    (r"num_layers is 1.5", lambda: so.init_rnn(KEY, "gru", 4, 8, num_layers=1.5)),
    (r"proj_size is 2", lambda: so.init_rnn(KEY, "gru", 4, 8, proj_size=2)),
    (r"nonlinearity is 'relu'", lambda: so.init_rnn(KEY, "lstm", 4, 8, nonlinearity="relu")),
    (r"input_size is 4", lambda: so.init_rnn(KEY, "lstm", 4, 8, skip_input=True)),
    (r"dtype has dtype int32", lambda: so.init_rnn(KEY, "lstm", 4, 8, dtype=jnp.int32)),
    (r"batch_size is -1", lambda: so.init_state(GRU, -1)),
    (r"name is 'f'", lambda: GRU[0].gate("f")),
    (r"params is a RNNWeights", lambda: so.gru(GRU[0], X)),
    (r"params\[0\].cell is 'gru'", lambda: so.lstm(GRU, X)),
    (r"params\[1\] takes 4 inputs", lambda: so.gru(GRU + GRU, X)),
    (r"params\[0\].b_ih has shape \(24,\)", lambda: so.gru(changed(GRU, b_ih=np.ones(24)), X)),
    (r"params\[0\].peephole is set", lambda: so.gru(changed(GRU, peephole=np.ones((1, 3, 8))), X)),
    (r"x has shape \(2, 5, 3\); expected \[B, T, 4\]", lambda: so.gru(GRU, X[..., :3])),
    (r"x has dtype int32", lambda: so.gru(GRU, X.astype(np.int32))),
    (r"state is a ndarray", lambda: so.lstm(LSTM, X, H)),
    (r"state is a tuple", lambda: so.gru(GRU, X, (H, H))),
    (r"state h has shape \(2, 8\)", lambda: so.gru(GRU, X, H[0])),
    (r"lengths holds 6", lambda: so.gru(GRU, X, lengths=[6, 1])),
    (r"lengths holds -1", lambda: jax.jit(lambda x: so.gru(GRU, x, lengths=np.array([-1, 1])))(X)),
    (r"lengths holds 4294967297", lambda: so.gru(GRU, X, lengths=np.array([2**32 + 1, 1]))),
    (r"lengths has shape \(3,\)", lambda: so.gru(GRU, X, lengths=[1, 1, 1])),
    (r"lengths has dtype float", lambda: so.gru(GRU, X, lengths=[1.0, 2.0])),
    (r"resets has dtype float32", lambda: so.gru(GRU, X, resets=X[..., 0])),
    (r"resets has shape \(5, 2\)", lambda: so.gru(GRU, X, resets=np.ones((5, 2), bool))),
    (r"reverse is True", lambda: so.gru(BOTH_WAYS, X, reverse=True)),
    (r"key is None", lambda: so.gru(GRU, X, dropout_rate=0.1)),
    (r"dropout_rate is 1.5", lambda: so.gru(GRU, X, dropout_rate=1.5, key=KEY)),
    (r"cell_clip is 0", lambda: so.lstm(LSTM, X, cell_clip=0)),
    (r"precision is 'best'", lambda: so.gru(GRU, X, precision="best")),
    (r"implementation is 'cudnn'", lambda: so.gru(GRU, X, implementation="cudnn")),
    (
        r"number of steps is",
        lambda: jax.eval_shape(lambda: so.gru(GRU, jnp.zeros((1, 2**30 + 1, 4)))),
    ),
    (r"logits has shape \(4,\)", lambda: so.ctc_loss(X[0, 0], [1])),
    (r"labels has shape \(2,\)", lambda: so.ctc_loss(X, [1, 2])),
    (r"labels is ragged", lambda: so.ctc_loss(X, [[1, 2], [1]])),
    (r"labels has dtype float", lambda: so.ctc_loss(X, np.float32(LABELS))),
    (r"labels holds 4 in row 1", lambda: so.ctc_loss(X, [[1, 2], [4, 1]])),
    (r"labels holds 3 in row 1", lambda: so.ctc_align(X, LABELS, blank=-1)),
    (r"blank is 4", lambda: so.ctc_greedy_decode(X, blank=4)),
    (r"logit_lengths holds 6", lambda: so.ctc_loss(X, LABELS, [6, 5])),
    (r"label_lengths holds 3", lambda: so.ctc_loss(X, LABELS, None, [3, 1])),
    (r"reduction is 'avg'", lambda: so.ctc_loss(X, LABELS, reduction="avg")),
    (r"x has 2 steps", lambda: so.conv1d(X[:, :2], KERNEL)),
    (r"x has 0 steps", lambda: so.conv1d(X[:, :0], KERNEL, padding=5)),
    (r"stride is 0", lambda: so.conv1d(X, KERNEL, stride=0)),
    (r"dilation is -1", lambda: so.conv1d(X, KERNEL, dilation=-1)),
    (r"groups is 3", lambda: so.conv1d(X, KERNEL, groups=3)),
    (r"kernel has shape \(3, 4, 6\)", lambda: so.conv1d(X, KERNEL, groups=2)),
    (r"bias has shape \(4,\)", lambda: so.conv1d(X, KERNEL, np.ones(4))),
    (r"padding is -1", lambda: so.conv1d(X, KERNEL, padding=(1, -1))),
    (r"padding is 'CIRCULAR'", lambda: so.conv1d(X, KERNEL, padding="circular")),
    (
        r"expected explicit padding",
        lambda: so.conv1d(X, KERNEL, stride=2, padding="SAME", lengths=[5, 4]),
    ),
    (r"activation is 'tanh'", lambda: so.conv1d(X, KERNEL, activation="tanh")),
    (r"lengths holds -2", lambda: so.conv1d_output_lengths([3, -2], 3)),
    (r"state has shape \(2, 5, 4\)", lambda: so.causal_conv1d(X, KERNEL, None, X)),
    (
        r"output_padding is 2",
        lambda: so.conv_transpose1d(X, KERNEL.swapaxes(1, 2), stride=2, output_padding=2),
    ),
    (r"rate is -0.1", lambda: so.dropout(X, -0.1, KEY)),
    (r"rate is nan", lambda: so.dropout(X, np.nan, KEY, deterministic=True)),
    (r"key is None", lambda: so.dropout(X, 0.5)),
    (r"key is 7", lambda: so.dropout(X, 0.5, 7)),
    (r"key has shape \(2,\)", lambda: so.dropout(X, 0.5, jax.random.split(KEY))),
    (r"broadcast_dims holds 3", lambda: so.dropout(X, 0.5, KEY, broadcast_dims=(3,))),
    (r"x has dtype int32", lambda: so.dropout(np.arange(3), 0.5, KEY)),
]


@pytest.mark.parametrize("message, call", ERRORS, ids=[message for message, _ in ERRORS])
def test_bad_input(message, call):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        call()
    assert "expected" in str(caught.value)
