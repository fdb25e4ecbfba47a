"""The public recurrent functions."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._core import checks
from jax_seqops._rnn import stack
from jax_seqops._rnn.weights import RNNWeights, check_params


def lstm(
    params: Sequence[RNNWeights],
    x: ArrayLike,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    cell_clip: float | None = None,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    dropout_rate: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Runs a stack of LSTM layers.

    Args:
      params: one `RNNWeights` per layer, as from `init_rnn`.
      x: `[B, T, I]`, or `[T, I]` for one example. Its dtype is the compute and output dtype.
        For one step of a batch, `[B, I]`, use `rnn_step`.
      state: the initial `(h, c)`, each `[layers*D, B, H]`. `None` means zeros.
      cell_clip: clamp the cell state to `[-cell_clip, cell_clip]` before the output gate.
      lengths: `[B]`. Each example runs as if alone at its length, and its padded outputs are 0.
      resets: `[B, T]` booleans, true at the first step of an episode. No state crosses one.
      reverse: run a one-direction stack backwards in time. `y` stays aligned with `x`.
      dropout_rate: of dropout between the layers.
      key: a `jax.random` key, needed for a `dropout_rate` above 0.
      time_major: `x`, `resets` and `y` are `[T, B, ...]`.
      precision: as in `jax.lax`. `"highest"` is true float32.
      implementation: `"cuda"`, `"xla"`, or `None` to choose by device.

    Returns:
      `y [B, T, D*H]`, forward direction first, and the final `(h, c)` in the dtype of `state`.

    Example:
      >>> params = so.init_rnn(jax.random.key(0), "lstm", 40, 128, bidirectional=True)
      >>> y, (h, c) = so.lstm(params, jnp.ones((2, 100, 40)), lengths=[100, 60])
    """
    y, final = stack.run(
        "lstm",
        params,
        x,
        state,
        cell_clip=cell_clip,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        dropout_rate=dropout_rate,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    return y, (final["h"], final["c"])


def gru(
    params: Sequence[RNNWeights],
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    dropout_rate: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a stack of GRU layers over `x [B, T, I]`.

    Returns `y [B, T, D*H]` and the final `h [layers*D, B, H]`. `state` is the initial `h`.
    The other arguments are those of `lstm`. A 2-D `x` is `[T, I]`: for `[B, I]`, use `rnn_step`.

    Example:
      >>> params = so.init_rnn(jax.random.key(0), "gru", 40, 128)
      >>> y, h = so.gru(params, jnp.ones((8, 100, 40)))
    """
    y, final = stack.run(
        "gru",
        params,
        x,
        state,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        dropout_rate=dropout_rate,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    return y, final["h"]


def rnn(
    params: Sequence[RNNWeights],
    x: ArrayLike,
    state: ArrayLike | None = None,
    *,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    dropout_rate: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    time_major: bool = False,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a stack of plain recurrent layers over `x [B, T, I]`.

    Returns `y [B, T, D*H]` and the final `h [layers*D, B, H]`. `state` is the initial `h`.
    The other arguments are those of `lstm`. The nonlinearity travels with `params`.

    Example:
      >>> params = so.init_rnn(jax.random.key(0), "rnn", 40, 128)
      >>> y, h = so.rnn(params, jnp.ones((8, 100, 40)))
    """
    y, final = stack.run(
        "rnn",
        params,
        x,
        state,
        lengths=lengths,
        resets=resets,
        reverse=reverse,
        dropout_rate=dropout_rate,
        key=key,
        time_major=time_major,
        precision=precision,
        implementation=implementation,
    )
    return y, final["h"]


def rnn_step(
    params: Sequence[RNNWeights],
    x: ArrayLike,
    state: Any = None,
    *,
    resets: ArrayLike | None = None,
    cell_clip: float | None = None,
    dropout_rate: float | jax.Array = 0.0,
    key: jax.Array | None = None,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, Any]:
    """One step of a stack of any cell, as when a policy acts. The arguments are those of `lstm`.

    Args:
      x: `[B, I]`, or `[I]` for one example. It has no axis for time.
      resets: `[B]` booleans, true where this step starts from a zero state.

    Returns:
      `y [B, H]` and the new state, which is that of `lstm`, `gru` or `rnn`.

    Example:
      >>> params = so.init_rnn(jax.random.key(0), "gru", 40, 128)
      >>> y, h = so.rnn_step(params, jnp.ones((8, 40)))
      >>> y, h = so.rnn_step(params, jnp.ones((8, 40)), h, resets=jnp.zeros(8, bool))
    """
    first, x = check_params(params)[0], checks.floats("x", x)
    if first.directions == 2:
        raise ValueError("params is bidirectional; expected one direction, for a single step")
    if x.ndim not in (1, 2) or x.shape[-1] != first.input_size:
        size = first.input_size
        raise ValueError(f"x has shape {x.shape}; expected [B, {size}] or [{size}], without time")
    if resets is not None:
        resets = checks.booleans("resets", resets, x.shape[:-1], "one per example")[..., None]
    y, final = stack.run(
        first.cell,
        params,
        x[..., None, :],
        state,
        cell_clip=cell_clip,
        lengths=None,
        resets=resets,
        reverse=False,
        dropout_rate=dropout_rate,
        key=key,
        time_major=False,
        precision=precision,
        implementation=implementation,
    )
    return y[..., 0, :], (final["h"], final["c"]) if "c" in final else final["h"]
