"""The ops in naive float64 NumPy, one example at a time."""

import itertools
import math

import numpy as np


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def _step(layer, d, x, h, c, cell_clip):
    def part(name):
        array = getattr(layer, name)
        return None if array is None else np.asarray(array[d]).astype(np.float64)

    w_hh, gates = part("w_hh"), {"lstm": 4, "gru": 3, "rnn": 1}[layer.cell]
    b_ih, b_hh = (np.zeros(w_hh.shape[1]) if b is None else b for b in map(part, ("b_ih", "b_hh")))
    a = np.split((np.tile(x, gates) if layer.w_ih is None else x @ part("w_ih")) + b_ih, gates)
    b = np.split(h @ w_hh + b_hh, gates)
    if layer.cell == "rnn":
        return (
            np.tanh(a[0] + b[0]) if layer.nonlinearity == "tanh" else np.maximum(a[0] + b[0], 0)
        ), c
    if layer.cell == "gru":
        r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
        hidden = r * b[2] if layer.reset_after else np.split((r * h) @ w_hh + b_hh, 3)[2]
        return (1 - z) * np.tanh(a[2] + hidden) + z * h, c
    peep = np.zeros((3, 1)) if layer.peephole is None else part("peephole")
    c = sigmoid(a[1] + b[1] + peep[1] * c) * c + sigmoid(a[0] + b[0] + peep[0] * c) * np.tanh(
        a[2] + b[2]
    )
    if cell_clip:
        c = np.clip(c, -cell_clip, cell_clip)
    h = sigmoid(a[3] + b[3] + peep[2] * c) * np.tanh(c)
    return (h if layer.w_proj is None else h @ part("w_proj")), c


def recurrent(params, x, state=None, lengths=None, resets=None, reverse=False, cell_clip=None):
    batch, steps, _ = x.shape
    directions, outputs, hidden = params[0].directions, params[0].output_size, params[0].hidden_size
    h = np.zeros((len(params) * directions, batch, outputs))
    c = np.zeros((len(params) * directions, batch, hidden))
    if state is not None:
        h[:], c[:] = state if params[0].cell == "lstm" else (state, 0)
    resets = np.zeros((batch, steps), bool) if resets is None else resets
    x = np.asarray(x).astype(np.float64)
    for index, layer in enumerate(params):
        y = np.zeros((batch, steps, directions, outputs))
        for b, d in itertools.product(range(batch), range(directions)):
            at, backwards = (index * directions + d, b), reverse or d == 1
            for t in range(steps if lengths is None else lengths[b])[:: -1 if backwards else 1]:
                if resets[b, t] and not backwards:
                    h[at], c[at] = 0, 0
                h[at], c[at] = _step(layer, d, x[b, t], h[at], c[at], cell_clip)
                y[b, t, d] = h[at]
                if resets[b, t] and backwards:
                    h[at], c[at] = 0, 0
        x = y.reshape(batch, steps, directions * outputs)
    return x, ((h, c) if params[0].cell == "lstm" else h)


def log_softmax(x):
    x = x - x.max(-1, keepdims=True)
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def ctc(logits, labels, blank=0, apply_softmax=True):
    """One example's loss and gradient, by the forward-backward algorithm."""
    logits = np.asarray(logits).astype(np.float64)
    if len(logits) == 0:
        return (np.inf if len(labels) else 0.0), logits
    logp = log_softmax(logits) if apply_softmax else logits
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels

    def before_emission(logp, states):
        table = np.full((len(logp), len(states)), -np.inf)
        table[0, :2] = 0
        may_skip = states[2:] != states[:-2]
        for t in range(1, len(logp)):
            last = table[t - 1] + logp[t - 1, states]
            table[t] = last
            table[t, 1:] = np.logaddexp(table[t, 1:], last[:-1])
            table[t, 2:] = np.logaddexp(table[t, 2:], np.where(may_skip, last[:-2], -np.inf))
        return table

    through = before_emission(logp, states) + logp[:, states]
    total = np.logaddexp.reduce(through[-1, -2:])
    if total == -np.inf:
        return np.inf, np.zeros_like(logits)
    through += before_emission(logp[::-1], states[::-1])[::-1, ::-1]
    gradient = np.exp(logp) if apply_softmax else np.zeros_like(logp)
    for column, state in zip(np.exp(through - total).T, states, strict=True):
        gradient[:, state] -= column
    return -total, gradient


def ctc_batch(logits, labels, frames, counts, **options):
    losses, gradient = [], np.zeros(logits.shape)
    for b, (t, n) in enumerate(zip(frames, counts, strict=True)):
        loss, gradient[b, :t] = ctc(logits[b, :t], labels[b][:n], **options)
        losses.append(loss)
    return np.array(losses), gradient


def collapse(path, blank=0):
    return [token for token, _ in itertools.groupby(path) if token != blank]


def alignments(logp, labels, blank=0):
    """Every path that spells `labels`, with its log-probability, by brute force."""
    paths = itertools.product(range(logp.shape[1]), repeat=len(logp))
    frames = np.arange(len(logp))
    return {p: logp[frames, p].sum() for p in paths if collapse(p, blank) == list(labels)}


ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))) / 2,
}


def conv(x, kernel, bias, stride=1, padding=(0, 0), dilation=1, groups=1, activation=None):
    """One example. An empty or too short one gives no steps."""
    taps, channels, outputs = kernel.shape
    padded = np.pad(np.asarray(x).astype(np.float64), (padding, (0, 0)))
    starts = range(0, len(padded) - (taps - 1) * dilation, stride) if len(x) else []
    weights = np.asarray(kernel).astype(np.float64).reshape(taps, channels, groups, -1)
    y = np.zeros((len(starts), outputs))
    for t, start in enumerate(starts):
        window = padded[start::dilation][:taps].reshape(taps, groups, channels)
        y[t] = np.einsum("kgi,kigo->go", window, weights).ravel()
    return ACTIVATIONS[activation](y + bias)


def conv_transpose(x, kernel, bias, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    taps, channels, _ = kernel.shape
    weights = np.asarray(kernel).astype(np.float64).reshape(taps, channels, groups, -1)
    steps = (len(x) - 1) * stride + (taps - 1) * dilation + 1 + output_padding if len(x) else 0
    y = np.zeros((steps, groups * channels))
    for t, k in itertools.product(range(len(x)), range(taps)):
        y[t * stride + k * dilation] += np.einsum(
            "gi,ogi->go", x[t].reshape(groups, -1), weights[k]
        ).ravel()
    return y[padding : max(steps - padding, 0)] + bias


def padded(rows, steps):
    return np.stack([np.pad(row, ((0, steps - len(row)), (0, 0))) for row in rows])
