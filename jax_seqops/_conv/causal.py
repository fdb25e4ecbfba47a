"""The causal convolutions, which can run in chunks. Their state is their last inputs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_seqops._conv.geometry import Window
from jax_seqops._conv.inputs import Activation, Inputs, check
from jax_seqops._core import checks, numerics


def _last_inputs(
    extended: jax.Array, size: int, ends: jax.Array | None, first: jax.Array | None
) -> jax.Array:
    """The `size` steps of `extended` before each row's end, with zeros before step `first`."""
    if ends is None:
        ends, last = (
            jnp.full(extended.shape[:1], extended.shape[1], jnp.int32),
            extended[:, extended.shape[1] - size :],
        )
    else:
        last = jax.vmap(lambda row, end: lax.dynamic_slice_in_dim(row, end - size, size))(
            extended, ends
        )
    if first is None:
        return last
    positions = ends[:, None] + jnp.arange(-size, 0, dtype=jnp.int32)[None]
    return jnp.where((positions >= first[:, None])[..., None], last, 0)


def _history(inputs: Inputs, state: ArrayLike | None, window: Window) -> jax.Array:
    """The state as `[B, steps, C]`. Each step beyond the usual ones is a step into a stride."""
    (rows, _, channels), size = inputs.x.shape, window.span - 1
    if state is None:
        return jnp.zeros_like(inputs.x, shape=(rows, size, channels))
    history = checks.floats("state", state)
    if history.ndim > 1 and size <= history.shape[-2] < size + window.stride:
        size = history.shape[-2]
    checks.shape("state", history, (*inputs.batch, size, channels), "the last inputs")
    return history.reshape(rows, size, channels)


def _last_resets(inputs: Inputs, resets: ArrayLike, offset: int) -> jax.Array:
    """`[B, T]`: the step of each step's last reset, plus `offset`, or else 0."""
    rows, steps, _ = inputs.x.shape
    cuts = checks.booleans(
        "resets", resets, (*inputs.batch, steps), "that of x without its channels"
    )
    cuts = cuts.reshape(rows, steps)
    if inputs.lengths is not None:
        cuts &= numerics.within(inputs.lengths, steps)
    return lax.cummax(jnp.where(cuts, jnp.arange(steps, dtype=jnp.int32)[None] + offset, 0), axis=1)


def causal_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    groups: int = 1,
    activation: Activation = None,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """`conv1d` with `padding="CAUSAL"`, in chunks of any size. Other arguments are that one's.

    Args:
      state: the last inputs, `[B, (K-1)*dilation, C_in]`. `None` means zeros. After a chunk that
        ends within a stride, it has as many more steps as that chunk went into the stride.
      lengths: `[B]`. A row that ends elsewhere within a stride than the chunk cannot go on, and
        gets a state of NaN.
      resets: `[B, T]` booleans, true at the first step of a new sequence. No tap crosses one.

    Returns:
      `y [B, T / stride, C_out]`, and the state for the next chunk, in the dtype that it came in.

    Example:
      >>> kernel = jnp.ones((4, 1, 16))
      >>> y, state = so.causal_conv1d(jnp.ones((2, 10, 16)), kernel, groups=16)
      >>> y, state = so.causal_conv1d(jnp.ones((2, 1, 16)), kernel, None, state, groups=16)
    """
    inputs = check(x, kernel, bias, groups, lengths)
    window = Window.checked(inputs.kernel.shape[0], stride, dilation)
    history, steps, stride = _history(inputs, state, window), inputs.x.shape[1], window.stride
    size, phase = history.shape[1], history.shape[1] - (window.span - 1)
    extended = jnp.concatenate([history, inputs.x.astype(history.dtype)], axis=1)
    ends = None if inputs.lengths is None else inputs.lengths + size
    # The first output lies at step `waiting` of x, and reads `extended` from step `skipped` on.
    waiting, skipped = -phase % stride, stride * (phase > 0)

    def outputs(steps: Any) -> Any:
        return (steps - waiting + stride - 1) // stride

    operands: dict[str, Any] = {"out_lengths": None if ends is None else outputs(inputs.lengths)}
    first = None
    if resets is not None:
        starts = _last_resets(inputs, resets, size)
        first = starts.max(1, initial=0)
        operands["starts"] = starts[:, waiting::stride] - (size if state is None else skipped)
    # Without a state, padding stands in for it, and x need not be copied.
    if state is not None:
        operands |= {
            "x": jnp.concatenate([history.astype(inputs.x.dtype), inputs.x], axis=1)[:, skipped:],
            "lengths": None if ends is None else jnp.maximum(ends - skipped, 0),
        }
    padding = size if state is None else 0
    y = inputs.convolve(
        window, padding, outputs(steps), activation, precision, implementation, **operands
    )

    kept = window.span - 1 + (phase + steps) % stride
    if inputs.lengths is None or stride == 1:
        return y, inputs.result(_last_inputs(extended, kept, ends, first))
    in_phase = (steps - inputs.lengths) % stride == 0
    return y, inputs.result(
        checks.poison_with_nan(in_phase, _last_inputs(extended, kept, ends, first))
    )


def causal_conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    state: ArrayLike | None = None,
    *,
    stride: int = 1,
    groups: int = 1,
    lengths: checks.Integers | None = None,
    resets: ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    implementation: checks.Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The first `T * stride` steps of `conv_transpose1d`, which need no later input, in chunks.

    Other arguments are those of `conv_transpose1d` and `causal_conv1d`.

    Args:
      state: the last inputs, `[B, (K-1) // stride, C_in]`. `None` means zeros.

    Returns:
      `y [B, T * stride, C_out]`, and the state for the next chunk, in the dtype that it came in.

    Example:
      >>> x, kernel = jnp.ones((2, 5, 64)), jnp.ones((8, 32, 64))
      >>> y, state = so.causal_conv_transpose1d(x, kernel, stride=4)
      >>> y, state = so.causal_conv_transpose1d(x, kernel, None, state, stride=4)
      >>> y.shape
      (2, 20, 32)
    """
    inputs = check(x, kernel, bias, groups, lengths, transposed=True)
    (taps, outputs, _), groups = inputs.kernel.shape, inputs.groups
    stride, steps = Window.checked(taps, stride, 1).stride, inputs.x.shape[1]
    checks.size_limit("the output's length", steps * stride)
    biases = None if inputs.bias is None else inputs.bias.reshape(groups, 1, outputs)

    def run(phases: range, count: int, state: Any) -> tuple[jax.Array, jax.Array]:
        """Output `t * stride + phase` is a causal convolution with every stride-th tap."""
        rows = inputs.kernel[np.arange(count)[::-1, None] * stride + phases]
        rows = rows.reshape(count, len(phases), outputs, groups, -1).transpose(0, 4, 3, 1, 2)
        y, state = causal_conv1d(
            x,
            lax.collapse(rows, 2),
            None if biases is None else biases.repeat(len(phases), 1).ravel(),
            state,
            groups=groups,
            lengths=lengths,
            resets=resets,
            precision=precision,
            implementation=implementation,
        )
        return y.reshape(*y.shape[:-1], groups, len(phases), outputs), state

    # The later phases may have one tap less. A zero in its place would spread a NaN.
    earlier, last = divmod(taps - 1, stride)
    y, new_state = run(range(last + 1), earlier + 1, state)
    if phases := range(last + 1, stride):
        if earlier:
            rest, _ = run(
                phases, earlier, None if state is None else jnp.asarray(state)[..., 1:, :]
            )
        else:
            shape = inputs.x.shape[0], steps, groups, len(phases), outputs
            rest = jnp.broadcast_to(0 if biases is None else biases, shape).astype(y.dtype)
            rest = inputs.result(numerics.zero_padding(rest, inputs.lengths))
        y = jnp.concatenate([y, rest], axis=-2)
    return y.swapaxes(-2, -3).reshape(*inputs.batch, steps * stride, groups * outputs), new_state
