"""Drop-in replacements for `optax.ctc_loss` and `jax.experimental.rnn.lstm`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._core import checks
from jax_seqops._ctc import api as ctc_api
from jax_seqops._interop.cudnn import cudnn_param_count, from_cudnn
from jax_seqops._rnn import api as rnn_api

__all__ = ["ctc_loss", "init_lstm_weight", "lstm"]


def _real_first(name: str, paddings: Any, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """The order `[B, N]` that moves a row's padding to its end, and the real entries' counts."""
    xp: Any = np if checks.is_readable(paddings) else jnp
    padded = xp.asarray(paddings) != 0
    checks.shape(name, padded, shape, "one flag per position")
    return xp.argsort(padded, axis=1, stable=True), (~padded).sum(1, dtype=np.int32)


def _whole_numbers(labels: Any) -> Any:
    """Floats become integers, and -1 where they are none, which only padding may hold."""
    if any(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in jax.tree.leaves(labels)):
        xp: Any = np if checks.is_readable(labels) else jnp
        array = xp.asarray(labels).astype(np.float32)
        is_whole = (array == xp.floor(array)) & (abs(array) <= 2**24)
        labels = xp.where(is_whole, array, -1).astype(np.int32)
    return checks.integers("labels", labels)


def _permute(logits: jax.Array, order: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, at: row.at[at].get(unique_indices=True, mode="promise_in_bounds"))(
        logits, order
    )


def ctc_loss(
    logits: ArrayLike,
    logit_paddings: ArrayLike,
    labels: checks.Integers,
    label_paddings: ArrayLike,
    *,
    blank_id: int = 0,
    log_epsilon: float = -1e5,
) -> jax.Array:
    """`optax.ctc_loss` on our kernels.

    Args:
      logits: `[B, T, V]`.
      logit_paddings: `[B, T]`, 1 at a padded frame and 0 at a real one, in any order.
      labels: `[B, L]`, integers or floats that hold them.
      label_paddings: `[B, L]`, likewise.
      blank_id: the blank's class.
      log_epsilon: labels that cannot fit cost `-log_epsilon`, and have a zero gradient.

    Returns:
      The losses `[B]`.

    Example:
      >>> logits, paddings = jnp.zeros((1, 9, 5)), jnp.zeros((1, 9))
      >>> loss = so.compat.ctc_loss(logits, paddings, [[3, 1, 0]], [[0, 0, 1]])
    """
    logits, labels = checks.floats("logits", logits), _whole_numbers(labels)
    if logits.ndim != 3 or labels.ndim != 2:
        raise ValueError(
            f"logits and labels have shapes {logits.shape} and {labels.shape}; "
            "expected [B, T, V] and [B, L]"
        )
    frame_order, frames = _real_first("logit_paddings", logit_paddings, logits.shape[:2])
    label_order, counts = _real_first("label_paddings", label_paddings, labels.shape)
    xp: Any = jnp if checks.is_traced((labels, label_order)) else np
    labels = xp.take_along_axis(labels, label_order, axis=1)
    if checks.is_traced(frame_order) or (np.diff(frame_order) < 0).any():
        logits = _permute(logits, frame_order)
    loss = ctc_api.ctc_loss(logits, labels, frames, counts, blank=blank_id)
    return jnp.where(loss == jnp.inf, -log_epsilon, loss)


def init_lstm_weight(
    rng: jax.Array, input_size: int, hidden_size: int, num_layers: int, bidirectional: bool
) -> jax.Array:
    """Packed weights `[count]` for `lstm`, uniform within `1 / sqrt(hidden_size)`.

    Example:
      >>> weights = so.compat.init_lstm_weight(jax.random.key(0), 4, 8, 1, False)
    """
    count = cudnn_param_count(
        "lstm", input_size, hidden_size, num_layers=num_layers, bidirectional=bidirectional
    )
    bound = math.sqrt(1 / hidden_size)
    return jax.random.uniform(rng, (count,), jnp.float32, -bound, bound)


def lstm(
    x: ArrayLike,
    h_0: ArrayLike,
    c_0: ArrayLike,
    weights: ArrayLike,
    seq_lengths: checks.Integers,
    input_size: int,
    hidden_size: int,
    num_layers: int,
    dropout: float,
    bidirectional: bool,
    precision: lax.PrecisionLike = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`jax.experimental.rnn.lstm` on our kernels, and on any device.

    Takes `x [B, T, I]`, states `[layers*D, B, H]`, cuDNN's packed `weights` and `seq_lengths [B]`.
    Returns `y [B, T, D*H]` and the final `h` and `c`. `dropout` must be 0, as there is no key.

    Example:
      >>> weights = so.compat.init_lstm_weight(jax.random.key(0), 4, 8, 1, False)
      >>> x, state = jnp.ones((2, 5, 4)), jnp.zeros((1, 2, 8))
      >>> y, h, c = so.compat.lstm(x, state, state, weights, [5, 3], 4, 8, 1, 0.0, False)
    """
    if dropout != 0:
        raise ValueError(
            f"dropout is {dropout}; expected 0 (jax_seqops.lstm takes a rate and a key)"
        )
    params = from_cudnn(
        weights, "lstm", input_size, hidden_size, num_layers=num_layers, bidirectional=bidirectional
    )
    y, (h, c) = rnn_api.lstm(params, x, (h_0, c_0), lengths=seq_lengths, precision=precision)
    return y, h, c
