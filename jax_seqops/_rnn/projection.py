"""Runs an LSTM with a projection on the kernels for one without.

With `h = m @ w_proj`, the next step's product `h @ w_hh` is `m @ (w_proj @ w_hh)`. So a plain LSTM
can carry `m`, and the projection becomes one large product afterwards, in place of a second
exchange between blocks at every step. Only the initial `h` has no `m`: its share of the first
step's gates is added to that step's input.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import checks, numerics
from jax_seqops._core.layout import Arrays
from jax_seqops._rnn.primitives import layer_op
from jax_seqops._rnn.reference import Config


def projected_layer(
    config: Config, implementation: checks.Implementation, operands: Arrays
) -> Arrays:
    """Takes and returns what `layer_op` does."""
    operands = dict(operands)
    dtype, lengths, resets = operands["x"].dtype, operands.get("lengths"), operands.get("resets")
    w_proj, w_hh = (numerics.as_operand(operands.pop(name), dtype) for name in ("w_proj", "w_hh"))
    h0 = operands.pop("h0", None)

    def product(rows: jax.Array, w: jax.Array) -> jax.Array:
        precision = numerics.lax_precision(config.exact)
        return jnp.einsum("...di,dio->...do", rows.astype(w.dtype), w, precision=precision)

    backwards = (jnp.arange(w_hh.shape[0])[None] == 1) | config.reverse
    if h0 is not None:
        h_prev = h0 if resets is None else jnp.where((resets[:, :1] & ~backwards)[..., None], 0, h0)
        operands["first_input"] = product(h_prev, w_hh)
    folded = jnp.matmul(w_proj, w_hh, precision=lax.Precision.HIGHEST)
    out = layer_op(config, implementation, no_kernel_for=None, w_hh=folded, **operands)
    # Zeros are selected again after each product, or their cotangents would reach `w_proj`.
    y, h = numerics.zero_padding(product(out["y"], w_proj), lengths), product(out["h"], w_proj)
    if resets is not None:
        h = jnp.where((resets[:, :1] & backwards)[..., None], 0, h)
    if lengths is not None:
        h = jnp.where(lengths[:, None, None] > 0, h, 0 if h0 is None else h0)
    return {"y": y.astype(dtype), "h": h, "c": out["c"]}
