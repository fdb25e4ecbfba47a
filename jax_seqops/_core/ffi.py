"""Calls one of our FFI handlers.

A handler sees every buffer with two leading axes, `[G, P, ...]`, and treats them as `G * P`
independent problems. G is the group axis, which `vmap` adds to. P cuts the batch into parts, so
that XLA's partitioner can give each device its own without knowing the op.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_seqops._core import extension
from jax_seqops._core.layout import Result

type Attributes = Mapping[str, bool | int | float | str]


@dataclasses.dataclass(frozen=True)
class Shared:
    """Marks an operand that has no batch axis, such as a weight."""

    array: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Calls handlers on behalf of one lowering, for a single group."""

    devices: int
    overrides: tuple[tuple[str, bool | int | str], ...]
    required: bool
    """Whether the caller asked for our kernels even where XLA is faster."""

    def __call__(
        self,
        handler: str,
        operands: Sequence[jax.Array | Shared | None],
        results: Sequence[Result | None],
        attributes: Attributes,
        *,
        in_place: Mapping[int, int] | None = None,
        workspace: Callable[[int], int] | None = None,
    ) -> list[Any]:
        """Returns one array per entry of `results`.

        `None` stands for an absent buffer, which the handler sees as empty. The first operand has
        the batch axis. `in_place` maps an operand's position to the result that overwrites it.
        `workspace` gives the bytes of scratch space for a number of rows, and adds a last result.
        """
        first = operands[0]
        assert first is not None and not isinstance(first, Shared)
        batch = first.shape[0]
        static = isinstance(batch, int)
        parts = math.gcd(self.devices, batch) if static else 1
        rows = batch // parts

        def split(operand: jax.Array | Shared | None) -> jax.Array:
            array = operand.array if isinstance(operand, Shared) else operand
            if array is None:
                return jnp.zeros((1, parts, 0), jnp.uint8)
            if isinstance(operand, Shared):
                return jnp.broadcast_to(array, (1, parts, *array.shape))
            return array.reshape(1, parts, rows, *array.shape[1:])

        def buffer(result: Result | None) -> tuple[tuple[int, ...], np.dtype]:
            if result is None:
                return (0,), np.dtype(np.uint8)
            return (result.shape if result.shared else (rows, *result.shape)), result.dtype

        buffers = [buffer(result) for result in results]
        if workspace is not None:
            buffers.append(((workspace(rows),), np.dtype(np.uint8)))
        outputs = _call_p.bind(
            *map(split, operands),
            target=extension.kernels().target_name(handler),
            buffers=tuple(buffers),
            attributes=(*attributes.items(), *self.overrides),
            in_place=tuple((in_place or {}).items()),
            partition=static and self.devices > 1,
        )

        def join(result: Result | None, output: jax.Array) -> jax.Array | None:
            if result is None:
                return None
            if result.shared:
                return output.sum((0, 1), dtype=output.dtype)
            return output.reshape(batch, *result.shape)

        return [join(result, output) for result, output in zip(results, outputs, strict=False)]


def _abstract_eval(*operands: Any, buffers: Any, **_: Any) -> list[Any]:
    like = operands[0]
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=(*like.shape[:2], *shape), dtype=dtype, sharding=sharding)
        for shape, dtype in buffers
    ]


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[list[Any], list[Any]]:
    if all(dim is None for dim in dims):
        outputs = _call_p.bind(*operands, **params)
        return outputs, [None] * len(outputs)
    mapped = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(operands, dims, strict=True)]
    outer = mapped[0].shape[:2]
    outputs = _call_p.bind(*(jax.lax.collapse(x, 0, 2) for x in mapped), **params)
    return [y.reshape(*outer, *y.shape[1:]) for y in outputs], [0] * len(outputs)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any]) -> str:
    """Tells Shardy that all buffers share their first two axes, and no other."""
    sizes = list(operands[0].shape[:2])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def mapping(aval: Any) -> str:
        own = range(len(sizes), len(sizes) + aval.ndim - 2)
        sizes.extend(aval.shape[2:])
        return f"[{', '.join(map(factor, (0, 1, *own)))}]"

    inputs, outputs = (", ".join(map(mapping, avals)) for avals in (operands, results))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(2, len(sizes))))
    return (
        f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{factors}}} "
        f"need_replication={{{whole}}}, custom>"
    )


def _attribute(value: bool | int | float | str) -> Any:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def _lower(
    ctx: Any, *operands: Any, target: str, attributes: Any, in_place: Any, partition: bool, **_: Any
) -> Any:
    extra = {}
    if partition:
        extra["mhlo.frontend_attributes"] = mlir.ir_attribute({"num_batch_dims": "2"})
        if jax.config.jax_use_shardy_partitioner:
            rule = _sharding_rule(ctx.avals_in, ctx.avals_out)
            extra["sdy.sharding_rule"] = mlir.ir.Attribute.parse(rule)
    lowering = jax.ffi.ffi_lowering(
        target, operand_output_aliases=dict(in_place), extra_attributes=extra
    )
    return lowering(ctx, *operands, **{name: _attribute(value) for name, value in attributes})


_call_p = Primitive("seqops_ffi_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, _lower)
