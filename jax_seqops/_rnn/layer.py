"""A recurrent layer's operands, in the form that the kernels take.

The kernels take only some sizes of H, so the others are padded with units that nothing reads. The
weights into them repeat the last real unit's, since zeros would make NaN of an infinite input.

In their sequences a unit's gates lie together, so `w_ih`'s columns are reordered to match.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import extension, numerics
from jax_seqops._core.ffi import Attributes, Launcher, Shared, Workspace
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._rnn import reference
from jax_seqops._rnn.barriers import own_buffers
from jax_seqops._rnn.products import Products
from jax_seqops._rnn.weights import GATES

# `cpp/rnn/kernels/cells.cuh` says what these hold.
SAVED = ("gates", "h_prev", "extra")


def workspace_for(gates: int, units: int, directions: int, dtype: Any, backward: bool) -> Workspace:
    """Enough for any plan of the recurrent planner, on any card."""
    size = dtype.itemsize
    terms = extension.kernels().rnn_workspace_terms(gates, units, directions, size, backward)
    return Workspace(
        lambda rows: sum(each * jax.core.min_dim(rows, most) for each, most in terms),
        least_bytes=directions * gates * units**2 * size,
    )


class Layer:
    """The sizes of one call, and its operands in the form that the kernels take."""

    def __init__(self, config: reference.Config, operands: dict[str, Any]) -> None:
        self.config, self.operands = config, operands
        self.batch, self.steps, _ = operands["x"].shape
        self.dtype = operands["x"].dtype
        self.gates = len(GATES[config.cell])
        self.directions, self.outputs, width = operands["w_hh"].shape
        self.hidden = width // self.gates

    @functools.cached_property
    def units(self) -> int:
        return extension.kernels().rnn_padded_units(self.hidden)

    @property
    def vector_inputs(self) -> int:
        """The width of x, rounded up to whole vectors."""
        vector = extension.kernels().vector_bytes // self.dtype.itemsize
        return numerics.round_up(self.operands["x"].shape[2], vector)

    def pad(self, x: jax.Array, mode: str = "constant") -> jax.Array:
        """Pads the last axis, which holds H units for each of some gates."""
        count = x.shape[-1] // self.hidden
        x = numerics.pad_axis(x.reshape(*x.shape[:-1], count, self.hidden), -1, self.units, mode)
        return x.reshape(*x.shape[:-2], count * self.units)

    def trim(self, x: jax.Array) -> jax.Array:
        """Undoes `pad`."""
        count = x.shape[-1] // self.units
        x = x.reshape(*x.shape[:-1], count, self.units)[..., : self.hidden]
        return x.reshape(*x.shape[:-2], count * self.hidden)

    def padded(self, name: str, named: Arrays | None = None) -> jax.Array | None:
        array = (self.operands if named is None else named).get(name)
        return None if array is None else self.pad(array)

    def products(self, launch: Launcher) -> Products:
        depth = max(self.operands["x"].shape[2], self.units)
        largest = self.batch * self.steps * depth * self.directions * self.gates * self.units
        return Products(self.dtype, self.config.exact, launch.devices > 1, self.steps, largest)

    def by_unit(self, x: jax.Array) -> jax.Array:
        """Pads the last axis, and reorders it from `[n, H]` to `[H, n]`."""
        x = self.pad(x, "edge").reshape(*x.shape[:-1], self.gates, self.units)
        return jax.lax.collapse(x.swapaxes(-1, -2), x.ndim - 2)

    def by_gate(self, x: jax.Array) -> jax.Array:
        """Reorders the last axis from `[H, n]` to `[n, H]`."""
        x = x.reshape(*x.shape[:-1], self.units, self.gates)
        return jax.lax.collapse(x.swapaxes(-1, -2), x.ndim - 2)

    def w_ih(self) -> jax.Array:
        """`[I, D*H*n]`, so that one product serves both directions."""
        w = self.by_unit(self.operands["w_ih"].astype(self.dtype)).swapaxes(0, 1)
        # Fused into the product, the reordering would slow its loads.
        return jax.lax.optimization_barrier(jax.lax.collapse(w, 1))

    def square(self, name: str) -> jax.Array:
        """A matrix from H units to the gates of as many, padded on both sides."""
        w = self.pad(self.operands[name], "edge")
        return numerics.pad_axis(w, 1, self.units).astype(self.dtype)

    def bias(self) -> jax.Array | None:
        """The two biases summed. A GRU keeps its candidate's hidden bias apart, as a fourth."""
        b_ih, b_hh = self.padded("b_ih"), self.padded("b_hh")
        if b_ih is None and b_hh is None:
            return None
        zeros = jnp.zeros((self.directions, self.gates * self.units), jnp.float32)
        b_ih, b_hh = (zeros if b is None else b.astype(jnp.float32) for b in (b_ih, b_hh))
        if self.config.cell != "gru":
            return b_ih + b_hh
        at = 2 * self.units
        return jnp.concatenate([b_ih[:, :at] + b_hh[:, :at], b_ih[:, at:], b_hh[:, at:]], axis=1)

    def first_steps(self) -> tuple[jax.Array, ...]:
        """Indices `[B, D]` into `[B, T, D]` of the first step that each row takes."""
        lengths = self.operands.get("lengths", jnp.full(self.batch, self.steps, jnp.int32))
        directions = jnp.arange(self.directions)[None]
        backwards = (directions == 1) | self.config.reverse
        steps = jnp.where(backwards, jnp.maximum(lengths[:, None] - 1, 0), 0)
        return jnp.arange(self.batch)[:, None], steps, directions

    def common_operands(self) -> list[Any]:
        lengths, resets = self.operands.get("lengths"), self.operands.get("resets")
        return [Shared(self.square("w_hh")), Shared(self.bias()), lengths, resets]

    def attributes(self) -> Attributes:
        config = self.config
        return {
            "cell": config.cell,
            "relu": config.relu,
            "cell_clip": float(config.cell_clip or "inf"),
            "reverse": config.reverse,
            "exact": config.exact,
            "padding_units": self.units - self.hidden,
        }

    def workspace(self, backward: bool) -> Workspace:
        return workspace_for(self.gates, self.units, self.directions, self.dtype, backward)

    def may_pass_x(self, launch: Launcher) -> bool:
        """To the kernels that multiply it, on Hopper.

        Instances that share x would each get a copy, which may be no larger than their gates.
        """
        if not launch.on_hopper or "w_ih" not in self.operands:
            return False
        return launch.instances == 1 or self.vector_inputs <= self.gates * self.units

    def sequence(self, count: int = 1) -> Result:
        return Result((self.steps, self.directions, count * self.units), self.dtype)

    def states(self) -> list[Result | None]:
        state = Result((self.directions, self.units), jnp.dtype(jnp.float32))
        return [state, state if self.config.cell == "lstm" else None]

    def results_and_saved(self, outputs: list[Any]) -> tuple[Arrays, Arrays]:
        """Names what a forward handler returns."""
        names = "y", "h", "c", *SAVED
        named = {name: x for name, x in zip(names, outputs, strict=True) if x is not None}
        saved = {name: named.pop(name) for name in SAVED if name in named}
        return {name: self.trim(x) for name, x in named.items()}, saved

    def input_side(self, products: Products) -> jax.Array:
        """Of the gates at every step, `[B, T, D, H*n]`."""
        x = self.operands["x"]
        if "w_ih" in self.operands:
            inputs = products.einsum("bti,ik->btk", own_buffers(x), self.w_ih(), self.dtype)
        else:
            inputs = jnp.tile(jnp.repeat(self.pad(x), self.gates, axis=2), self.directions)
        return inputs.reshape(self.batch, *self.sequence(self.gates).shape)

    def zero_padded_x(self) -> jax.Array:
        x, lengths = self.operands["x"], self.operands.get("lengths")
        return x if self.config.zero_padded else numerics.zero_padding(x, lengths)

    def _flat(self, d_gates: jax.Array) -> jax.Array:
        # XLA would copy `x` and `h_prev` side by side, to join the two weights' products. That pays
        # only while one alone cannot fill the card.
        is_large = self.operands["w_ih"].size >= 2**21
        return jax.lax.collapse(own_buffers(d_gates) if is_large else d_gates, 2)

    def x_gradient(self, products: Products, d_gates: jax.Array) -> jax.Array:
        """From that of `input_side`."""
        if "w_ih" not in self.operands:
            d_gates = d_gates.reshape(*d_gates.shape[:3], self.units, self.gates)
            return self.trim(d_gates.sum((2, 4), dtype=jnp.float32))
        d_x = products.einsum("btk,ik->bti", self._flat(d_gates), self.w_ih(), self.dtype)
        return own_buffers(d_x)

    def w_ih_gradient(self, products: Products, d_gates: jax.Array) -> jax.Array:
        x, flat = own_buffers(self.zero_padded_x()), self._flat(d_gates)
        d_w = products.weight_gradient(x[:, :, None], flat[:, :, None], self.operands["w_ih"].dtype)
        d_w = d_w.reshape(x.shape[2], *d_gates.shape[2:]).swapaxes(0, 1)
        return self.trim(self.by_gate(d_w))
