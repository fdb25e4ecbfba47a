"""Builds a JAX primitive, with abstract eval, batching and lowering, for arrays laid out as
`layout.py` describes."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from jax_seqops._core import extension, layout
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Placement, Result
from jax_seqops._core.overrides import Overrides

type Shapes = dict[str, jax.ShapeDtypeStruct]
type Results = dict[str, Result]


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of one call of an op."""

    config: Any
    """The op's own options, hashable."""
    require_cuda: bool
    overrides: Overrides
    use_reference: bool = False
    """Even on a CUDA device."""
    wrt: tuple[str, ...] = ()
    """The operands whose gradients are wanted."""


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(f"Running slow plain JAX: {failure}", RuntimeWarning, stacklevel=1)


def _device_count(ctx: Any) -> int:
    """How many devices XLA's partitioner may spread this call over."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.ShardingContext):
        return context.num_devices
    mesh = ctx.avals_in[0].sharding.mesh
    automatic = set(context.mesh.axis_names) - set(context.manual_axes) - set(mesh.manual_axes)
    return functools.reduce(lambda n, axis: n * context.mesh.shape[axis], automatic, 1)


class Primitive:
    """A primitive over named arrays. Its three functions all see a single group.

    Args:
      name: shown in jaxprs.
      shared: the names of the operands that have no batch axis.
      results: the results for given operand shapes.
      reference: the plain-JAX version.
      cuda: the version on a CUDA device, which calls kernels through a `Launcher`.
    """

    def __init__(
        self,
        name: str,
        shared: Collection[str],
        results: Callable[[Call, Shapes], Results],
        reference: Callable[[Call, Arrays], Arrays],
        cuda: Callable[[Call, Launcher, Arrays], Arrays],
    ) -> None:
        self._shared, self._results = shared, results
        self._reference, self._cuda = reference, cuda
        self._p = core.Primitive(f"seqops_{name}")
        self._p.multiple_results = True
        self._p.def_impl(functools.partial(xla.apply_primitive, self._p))
        self._p.def_abstract_eval(self._abstract_eval)
        batching.fancy_primitive_batchers[self._p] = self._batch
        mlir.register_lowering(self._p, functools.partial(self._lower, on_cuda=False))
        mlir.register_lowering(self._p, functools.partial(self._lower, on_cuda=True), "cuda")

    def __call__(self, call: Call, arrays: Arrays) -> Arrays:
        arrays = layout.align(arrays, self._shared)
        outputs = self._p.bind(*arrays.values(), names=tuple(arrays), call=call)
        return dict(zip(self.results(call, arrays), outputs, strict=True))

    def results(self, call: Call, arrays: dict[str, Any]) -> Results:
        shapes = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in arrays.items()}
        return dict(sorted(self._results(call, shapes).items()))

    def reference(self, call: Call, arrays: Arrays) -> Arrays:
        """Computes the results in plain JAX, without binding the primitive."""
        return self._run(functools.partial(self._reference, call), call, arrays)

    def differentiate_as(self, function: Callable[[Call, Arrays, Arrays], Arrays]) -> None:
        """Makes the primitive's derivative that of `function(call, varied, fixed)`.

        `function` gives a result no derivative by leaving it out, or by leaving out them all.
        """

        def rule(primals: Any, tangents: Any, *, names: Any, call: Call) -> tuple[Any, Any]:
            arrays = dict(zip(names, primals, strict=True))
            moving = {
                name: tangent
                for name, tangent in zip(names, tangents, strict=True)
                if not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0
            }
            fixed = {name: x for name, x in arrays.items() if name not in moving}
            varied = {name: arrays[name] for name in moving}
            outputs, slopes = jax.jvp(lambda v: function(call, v, fixed), (varied,), (moving,))
            order = self.results(call, arrays)
            if len(outputs) < len(order):
                outputs = self(call, arrays)
            return [outputs[name] for name in order], [
                slopes.get(name, ad.Zero(jax.typeof(outputs[name]).to_tangent_aval()))
                for name in order
            ]

        ad.primitive_jvps[self._p] = rule

    def _run(self, function: Callable[[Arrays], Arrays], call: Call, arrays: Arrays) -> Arrays:
        arrays = layout.align(arrays, self._shared)
        return layout.per_device(function, arrays, self._shared, self.results(call, arrays))

    def _batch_size(self, arrays: dict[str, Any]) -> int:
        return next(x.shape[1] for name, x in arrays.items() if name not in self._shared)

    def _abstract_eval(self, *avals: Any, names: Any, call: Call) -> list[Any]:
        named = dict(zip(names, avals, strict=True))
        placement = Placement.of(named, self._shared)
        leading = (avals[0].shape[0], self._batch_size(named))
        return [
            avals[0].update(
                shape=(*leading[: 1 if result.shared else 2], *result.shape),
                dtype=result.dtype,
                weak_type=False,
                sharding=placement.sharding(result.shared),
            )
            for result in self.results(call, named).values()
        ]

    def _batch(self, axis: Any, args: Any, dims: Any, *, names: Any, call: Call) -> tuple[Any, Any]:
        """Folds the mapped axis into the batch if all rows can share weights, else into groups."""
        if all(dim is None for dim in dims):
            outputs = self._p.bind(*args, names=names, call=call)
            return outputs, [None] * len(outputs)
        arrays, mapped = dict(zip(names, args, strict=True)), dict(zip(names, dims, strict=True))
        front = {
            name: batching.bdim_at_front(x, mapped[name], axis.size, axis.explicit_mesh_axis)
            for name, x in arrays.items()
        }
        slices = {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in front.items()}
        into_rows = not any(r.shared for r in self.results(call, slices).values()) and all(
            mapped[name] is None for name in names if name in self._shared
        )
        if into_rows:
            rows = {n: jnp.swapaxes(x, 0, 1) for n, x in front.items() if n not in self._shared}
            at, arrays = 1, arrays | rows
        else:
            at, rows, arrays = 0, front, front
        fold = layout.Fold(rows, at)
        outputs = self(call, arrays | {name: fold.merge(x) for name, x in rows.items()})
        return [fold.split(y) for y in outputs.values()], [at] * len(outputs)

    def _lower(self, ctx: Any, *args: Any, names: Any, call: Call, on_cuda: bool) -> Any:
        on_cuda |= bool(dict(call.overrides).get("handlers_on_any_platform"))
        failure = extension.load_failure() if on_cuda else None
        if call.require_cuda and (failure or not on_cuda):
            platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
            reason = failure or f"this call is being compiled for {platforms}, not for CUDA"
            raise ValueError(f'implementation="cuda" cannot run: {reason}')
        if failure:
            _warn_once(failure)
        explicit = any(any(aval.sharding.spec) for aval in ctx.avals_in)
        launcher = Launcher(
            1 if explicit else _device_count(ctx), call.overrides, call.require_cuda
        )

        def one_group(arrays: Arrays) -> Arrays:
            if on_cuda and not failure and not call.use_reference:
                return self._cuda(call, launcher, arrays)
            return self._reference(call, arrays)

        def function(*args: jax.Array) -> list[jax.Array]:
            arrays = dict(zip(names, args, strict=True))
            outputs = self._run(one_group, call, arrays)
            return [outputs[name] for name in self.results(call, arrays)]

        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
