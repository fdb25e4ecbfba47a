"""Builds a JAX primitive, with abstract eval, batching and lowering, for arrays laid out as
`layout.py` describes."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla

from jax_seqops._core import extension, layout, mapping
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Placement, Result, Signature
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
    mapped_axes: int = 0
    summed_axes: int = 0
    """Both as in `layout.Signature`."""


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


def _is_on_hopper(ctx: Any, call: Call) -> bool:
    """An exported program may run on any card."""
    if card := dict(call.overrides).get("as_card"):
        return card == "h100"
    exported = ctx.module_context.lowering_parameters.for_export
    return not exported and extension.local_capabilities() == {"9.0"}


def _shapes(call: Call, arrays: dict[str, Any]) -> Shapes:
    """Without the mapped axes."""
    return {
        name: jax.ShapeDtypeStruct(x.shape[call.mapped_axes :], x.dtype)
        for name, x in arrays.items()
    }


class Primitive:
    """A primitive over named arrays. Its functions all see a single call, with no mapped axes.

    Args:
      name: shown in jaxprs.
      shared: the names of the operands that have no batch axis.
      results: the results for given operand shapes.
      reference: the plain-JAX version.
      cuda: the version on a CUDA device, which calls kernels through a `Launcher`.
      instances_copy_x: as in `mapping.Mapper`.
      for_shared_x: may give a better function for a `vmap` that does not map `x`.
    """

    def __init__(
        self,
        name: str,
        shared: Collection[str],
        results: Callable[[Call, Shapes], Results],
        reference: Callable[[Call, Arrays], Arrays],
        cuda: Callable[[Call, Launcher, Arrays], Arrays],
        instances_copy_x: bool,
        for_shared_x: Callable[[Call, Shapes], mapping.Function | None] = lambda call, shapes: None,
    ) -> None:
        self._instances_copy_x, self._for_shared_x = instances_copy_x, for_shared_x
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
        signature = self._signature(call, arrays)
        outputs = self._p.bind(
            *layout.align(arrays, signature).values(), names=tuple(arrays), call=call
        )
        return dict(zip(signature.results, outputs, strict=True))

    def reference(self, call: Call, arrays: Arrays) -> Arrays:
        """Computes the results in plain JAX, without binding the primitive."""
        return self._run(lambda arrays, instances: self._reference(call, arrays), call, arrays, 1)

    def differentiate_as(self, function: Callable[[Call, Arrays, Arrays], Arrays]) -> None:
        """Makes the primitive's derivative that of `function(call, varied, fixed)`."""
        self.differentiate_by(
            lambda call, varied, fixed, tangents: jax.jvp(
                lambda varied: function(call, varied, fixed), (varied,), (tangents,)
            )
        )

    def differentiate_by(
        self, jvp: Callable[[Call, Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]
    ) -> None:
        """`jvp(call, varied, fixed, tangents)` gives the results, and their tangents.

        It gives a result no derivative by leaving it out, or by leaving out them all.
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
            outputs, derivatives = jvp(call, varied, fixed, moving)
            order = self._signature(call, arrays).results
            if len(outputs) < len(order):
                outputs = self(call, arrays)
            return [outputs[name] for name in order], [
                derivatives.get(name, ad.Zero(jax.typeof(outputs[name]).to_tangent_aval()))
                for name in order
            ]

        ad.primitive_jvps[self._p] = rule

    def _signature(self, call: Call, arrays: dict[str, Any]) -> Signature:
        results = dict(sorted(self._results(call, _shapes(call, arrays)).items()))
        return Signature(self._shared, results, call.mapped_axes, call.summed_axes)

    def _run(
        self, function: Callable[[Arrays, int], Arrays], call: Call, arrays: Arrays, devices: int
    ) -> Arrays:
        signature = self._signature(call, arrays)
        mapper = mapping.Mapper(function, signature, devices, self._instances_copy_x)
        return layout.per_device(mapper, layout.align(arrays, signature), signature)

    def _abstract_eval(self, *avals: Any, names: Any, call: Call) -> list[Any]:
        named = dict(zip(names, avals, strict=True))
        signature = self._signature(call, named)
        placement = Placement.of(named, signature)

        def aval(name: str, result: Result) -> Any:
            shape = signature.result_shape(name, named)
            sharding = placement.sharding(shape, result.shared)
            return avals[0].update(
                shape=shape, dtype=result.dtype, weak_type=False, sharding=sharding
            )

        return [aval(*item) for item in signature.results.items()]

    def _batch(self, axis: Any, args: Any, dims: Any, *, names: Any, call: Call) -> tuple[Any, Any]:
        """Adds a mapped axis."""
        if all(dim is None for dim in dims):
            outputs = self._p.bind(*args, names=names, call=call)
            return outputs, [None] * len(outputs)
        arrays = {
            name: x[None]
            if dim is None
            else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
            for name, x, dim in zip(names, args, dims, strict=True)
        }
        mapped = dataclasses.replace(call, mapped_axes=call.mapped_axes + 1)
        function = None
        if dims[names.index("x")] is None and not layout.is_explicitly_sharded(arrays.values()):
            one = dataclasses.replace(call, mapped_axes=0)
            function = self._for_shared_x(one, _shapes(mapped, arrays))
        if function is None:
            found = self(mapped, arrays)
        else:
            for _ in range(mapped.mapped_axes):
                function = mapping.vmap_over(function, 0)
            found = function(arrays)
        return [found[name] for name in sorted(found)], [0] * len(found)

    def _lower(self, ctx: Any, *args: Any, names: Any, call: Call, on_cuda: bool) -> Any:
        on_cuda |= bool(dict(call.overrides).get("handlers_on_any_platform"))
        failure = extension.failure() if on_cuda else None
        if call.require_cuda and (failure or not on_cuda):
            platforms = ", ".join(ctx.platforms or ctx.module_context.platforms)
            reason = failure or f"this call is being compiled for {platforms}, not for CUDA"
            raise ValueError(f'implementation="cuda" cannot run: {reason}')
        if failure:
            _warn_once(failure)
        explicit = any(any(aval.sharding.spec) for aval in ctx.avals_in)
        devices = int(dict(call.overrides).get("as_devices", 1 if explicit else _device_count(ctx)))

        def one_instance(arrays: Arrays, instances: int) -> Arrays:
            if on_cuda and not failure and not call.use_reference:
                on_hopper = _is_on_hopper(ctx, call)
                launcher = Launcher(
                    devices, instances, call.overrides, call.require_cuda, on_hopper
                )
                return self._cuda(call, launcher, arrays)
            return self._reference(call, arrays)

        def function(*args: jax.Array) -> list[jax.Array]:
            outputs = self._run(one_instance, call, dict(zip(names, args, strict=True)), devices)
            return [outputs[name] for name in sorted(outputs)]

        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
