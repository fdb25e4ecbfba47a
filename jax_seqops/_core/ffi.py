"""Calls one of our FFI handlers.

On one device, a handler sees every buffer as `[G, 1, ...]`: G instances, which `vmap` adds to.

XLA's partitioner can shard a custom call along leading axes that all its buffers have. So where it
may spread the call over devices, buffers are `[*instances, *parts, ...]`, and the parts cut up the
batch. How many of them a device gets is not known here, and the handler joins those that it does.
`cpp/host/buffers.h` is the other side.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import batching, mlir

from jax_seqops._core import extension, mapping, pieces
from jax_seqops._core.layout import Result

type Attributes = Mapping[str, bool | int | float | str]


@dataclasses.dataclass(frozen=True)
class Shared:
    """Marks an operand that has no batch axis, such as a weight."""

    array: jax.Array | None


@dataclasses.dataclass(frozen=True)
class TimeMajor:
    """Marks an operand or a result `[B, T, ...]` that lies in memory with T before all other axes.

    XLA then needs no copy to make it of an array `[T, B, ...]`.
    """

    item: Any


def _unmarked(item: Any) -> Any:
    return item.item if isinstance(item, TimeMajor) else item


@dataclasses.dataclass(frozen=True)
class Workspace:
    """Scratch space for a handler that takes instances in turn if it cannot hold them all."""

    bytes_for: Callable[[int], int]
    """For one instance of that many rows."""
    least_bytes: int
    """What each instance keeps, however many there are."""


@dataclasses.dataclass(frozen=True)
class _Axes:
    """How many instance and part axes the buffers start with."""

    instances: int
    parts: int


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Calls handlers on behalf of one lowering, for one of `instances` instances."""

    devices: int
    instances: int
    overrides: tuple[tuple[str, bool | int | str], ...]
    required: bool
    """Whether the caller asked for our kernels even where XLA is faster."""
    on_hopper: bool
    """Whether the program will run on no other card, and so may call handlers that need one."""

    def __call__(
        self,
        handler: str,
        given: Sequence[jax.Array | Shared | TimeMajor | None],
        wanted: Sequence[Result | TimeMajor | None],
        attributes: Attributes,
        *,
        in_place: Mapping[int, int] | None = None,
        workspace: Workspace | None = None,
    ) -> list[Any]:
        """Returns one array per entry of `wanted`.

        `None` stands for an absent buffer, which the handler sees as empty. The first operand has
        the batch axis. `in_place` maps an operand's position to the result that overwrites it.
        `workspace` adds a last result.
        """
        operands, results = list(map(_unmarked, given)), list(map(_unmarked, wanted))
        first = operands[0]
        assert first is not None and not isinstance(first, Shared)
        batch = first.shape[0]
        parts = mapping.part_count(batch, self.devices)
        rows, partition = batch // parts, self.devices > 1 and isinstance(batch, int)
        # Each part has its own share of a shared result, and so must stay a problem of its own.
        joins = partition and not any(result and result.shared for result in results)

        def split(operand: jax.Array | Shared | None) -> jax.Array:
            array = operand.array if isinstance(operand, Shared) else operand
            if array is None:
                return jnp.zeros((1, parts, 0), jnp.uint8)
            if isinstance(operand, Shared):
                # The partitioner gives every device the whole of a buffer that has too few axes.
                return array.ravel() if joins else jnp.broadcast_to(array, (1, parts, *array.shape))
            return array.reshape(1, parts, rows, *array.shape[1:])

        def buffer(result: Result | None) -> tuple[tuple[int, ...], np.dtype]:
            if result is None:
                return (0,), np.dtype(np.uint8)
            return (result.shape if result.shared else (rows, *result.shape)), result.dtype

        buffers = [buffer(result) for result in results]
        if workspace is not None:
            buffers.append(((self._share(workspace, rows),), np.dtype(np.uint8)))
        outputs = _call_p.bind(
            *map(split, operands),
            target=extension.kernels().target_name(handler),
            buffers=tuple(buffers),
            attributes=(*attributes.items(), *self.overrides),
            in_place=tuple((in_place or {}).items()),
            shared=tuple(joins and isinstance(x, Shared) and x.array is not None for x in operands),
            time_major=tuple(
                index for index, x in enumerate((*given, *wanted)) if isinstance(x, TimeMajor)
            ),
            axes=(_Axes(1, 1) if joins else _Axes(2, 0)) if partition else None,
        )

        def join(result: Result | None, output: jax.Array) -> jax.Array | None:
            if result is None:
                return None
            if result.shared:
                return output.sum((0, 1), dtype=output.dtype)
            return output.reshape(batch, *result.shape)

        return [join(result, output) for result, output in zip(results, outputs, strict=False)]

    def _share(self, workspace: Workspace, rows: int) -> int:
        """The bytes for one part of one instance."""
        full = workspace.bytes_for(rows)
        if not (isinstance(full, int) and isinstance(self.instances, int)):
            return full
        on_a_device = max(self.instances // self.devices, 1)
        spare = max(full, pieces.SCRATCH_BYTES // 2)
        return min(full, workspace.least_bytes + -(-spare // on_a_device))


def _leading(axes: _Axes | None) -> int:
    return axes.instances + axes.parts if axes else 2


def _abstract_eval(*operands: Any, buffers: Any, axes: _Axes | None, **_: Any) -> list[Any]:
    like = operands[0]
    sharding = like.sharding.update(spec=jax.P())
    return [
        like.update(shape=(*like.shape[: _leading(axes)], *shape), dtype=dtype, sharding=sharding)
        for shape, dtype in buffers
    ]


def _batch(
    axis: Any, operands: Any, dims: Any, *, axes: _Axes | None, shared: Any, **params: Any
) -> tuple[list[Any], list[Any]]:
    """`mapping.Mapper` adds all part axes before any instance axis."""

    def bind(arrays: Any, axes: _Axes | None) -> list[Any]:
        return _call_p.bind(*arrays, axes=axes, shared=shared, **params)

    if all(dim is None for dim in dims):
        outputs = bind(operands, axes)
        return outputs, [None] * len(outputs)
    mapped = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(operands, dims, strict=True)]
    if axes is None:
        outer = mapped[0].shape[:2]
        outputs = bind((jax.lax.collapse(x, 0, 2) for x in mapped), None)
        return [y.reshape(*outer, *y.shape[1:]) for y in outputs], [0] * len(outputs)
    if axes.parts and axis.name == mapping.PART_AXIS:
        triples = zip(shared, operands, mapped, strict=True)
        arrays = (given if is_shared else x.swapaxes(0, 1) for is_shared, given, x in triples)
        outputs = bind(arrays, _Axes(1, axes.parts + 1))
        return outputs, [1] * len(outputs)

    def in_every_part(weights: jax.Array) -> jax.Array:
        """Weights that may be sharded by instance need all the leading axes."""
        leading = mapped[0].shape[: 1 + _leading(axes)]
        weights = jnp.expand_dims(weights, range(1, len(leading) + 2 - weights.ndim))
        return jnp.broadcast_to(weights, (*leading, weights.shape[-1]))

    arrays = (in_every_part(x) if s else x for s, x in zip(shared, mapped, strict=True))
    outputs = bind(arrays, _Axes(axes.instances + 1, axes.parts))
    return outputs, [0] * len(outputs)


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], leading: int) -> str:
    """Tells Shardy that the buffers share their leading axes, if they have them, and no other."""
    sizes = list(operands[0].shape[:leading])

    def factor(index: int) -> str:
        return chr(ord("i") + index) if index < 18 else f"z_{index - 17}"

    def factors_of(aval: Any) -> str:
        common = leading if aval.ndim >= leading else 0
        own = range(len(sizes), len(sizes) + aval.ndim - common)
        sizes.extend(aval.shape[common:])
        return f"[{', '.join(map(factor, (*range(common), *own)))}]"

    inputs, outputs = (", ".join(map(factors_of, avals)) for avals in (operands, results))
    factors = ", ".join(f"{factor(index)}={size}" for index, size in enumerate(sizes))
    whole = ", ".join(map(factor, range(leading, len(sizes))))
    return (
        f"#sdy.op_sharding_rule<({inputs})->({outputs}) {{{factors}}} "
        f"need_replication={{{whole}}}, custom>"
    )


def _layout(aval: Any, shared: bool, time_major: bool, axes: _Axes | None) -> Sequence[int]:
    """From minor to major. The weights of all instances lie together, in each part's copy."""
    order = list(range(aval.ndim))
    if axes and shared and aval.ndim > 1:
        order[: _leading(axes)] = order[axes.instances : _leading(axes)] + order[: axes.instances]
    if time_major:
        order.insert(0, order.pop(_leading(axes) + 1))
    return order[::-1]


def _own_buffer(value: Any, aval: Any, leading: int) -> Any:
    """Keeps XLA from passing a slice as a pointer into its parent, which may not be aligned.

    The kernels read integers and scalars one at a time.
    """
    in_vectors = jnp.issubdtype(aval.dtype, jnp.floating) and aval.ndim != leading
    return stablehlo.OptimizationBarrierOp([value]).result if in_vectors else value


def _attribute(value: bool | int | float | str) -> Any:
    if isinstance(value, str):
        return value
    return np.float32(value) if isinstance(value, float) else np.int64(value)


def _lower(
    ctx: Any,
    *operands: Any,
    target: str,
    attributes: Any,
    in_place: Any,
    shared: Any,
    time_major: Any,
    axes: _Axes | None,
    **_: Any,
) -> Any:
    extra, leading, count = {}, _leading(axes), len(operands)
    layouts = [
        _layout(aval, index < count and shared[index], index in time_major, axes)
        for index, aval in enumerate((*ctx.avals_in, *ctx.avals_out))
    ]
    if axes:
        extra = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(leading)}),
            "sdy.sharding_rule": mlir.ir.Attribute.parse(
                _sharding_rule(ctx.avals_in, ctx.avals_out, leading)
            ),
        }
        # The first keeps the name that released programs gave it.
        attributes += ("group_axes", axes.instances), ("part_axes", axes.parts)
    lowering = jax.ffi.ffi_lowering(
        target,
        operand_layouts=layouts[:count],
        result_layouts=layouts[count:],
        operand_output_aliases=dict(in_place),
        extra_attributes=extra,
    )
    outputs = lowering(
        ctx,
        *(_own_buffer(*pair, leading) for pair in zip(operands, ctx.avals_in, strict=True)),
        **{name: _attribute(value) for name, value in attributes},
    )
    return [_own_buffer(*pair, leading) for pair in zip(outputs, ctx.avals_out, strict=True)]


_call_p = Primitive("seqops_ffi_call")
_call_p.multiple_results = True
_call_p.def_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[_call_p] = _batch
mlir.register_lowering(_call_p, _lower)
