"""Joins primitives into a differentiable op.

An op is three primitives. The outer one is what a user's trace sees, and alone it is inference.
Its derivative is a `custom_vjp` over the forward primitive, which also saves activations, and the
backward primitive. With the `custom_vjp` inside, `grad(vmap(f))` folds the batch before it is
differentiated, and so builds one weight gradient rather than one per example.
Forward mode takes its results from the kernels too, and its tangents from the reference.

Saved activations are a cache that only the kernels read. The backward primitive also receives
the op's operands, and its reference works from those alone. Higher derivatives go through the
references, so they cannot depend on how a kernel lays out what it saves. The cache is typed as
integers: its padding is never written, and `jax_debug_nans` would raise on what was there before.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import checks, extension, layout, mapping, overrides, tangents
from jax_seqops._core.ffi import Launcher
from jax_seqops._core.layout import Arrays, Result
from jax_seqops._core.primitive import Call, Primitive, Results, Shapes

_SAVED, _GRADIENT = "saved:", "gradient:"


class Forward(Protocol):
    def __call__(
        self, config: Any, launch: Launcher, operands: Arrays, save: bool, /
    ) -> tuple[Arrays, Arrays]:
        """Returns the results, and the activations if `save` is set."""


class Backward(Protocol):
    def __call__(
        self, config: Any, launch: Launcher, operands: Arrays, saved: Arrays, gradients: Arrays, /
    ) -> Arrays:
        """Returns the operands' gradients, in any float dtype. XLA drops the unused ones."""


class ForSharedX(Protocol):
    def __call__(
        self, config: Any, shapes: Shapes, run: Callable[[Any, Arrays], Arrays], /
    ) -> mapping.Function | None:
        """May return the op as another function, which can call `run(config, operands)`."""


def _bits(dtype: Any) -> str:
    return f"uint{8 * dtype.itemsize}"


def _tag(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {prefix + name: value for name, value in named.items()}


def _untag(prefix: str, named: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in named.items() if name.startswith(prefix)}


def _untagged(named: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in named.items() if not name.startswith((_SAVED, _GRADIENT))}


class Op:
    """An op with a plain-JAX reference and a CUDA path. Its functions see no mapped axes.

    Args:
      name: shown in jaxprs and profiles.
      shared: the names of the operands that have no batch axis.
      results: `(config, shapes)` to the results, which all have a batch axis.
      reference: `(config, **operands)` to the results, in differentiable plain JAX.
      forward: the CUDA path.
      backward: its gradient. Without one the op has a zero derivative, unless `self_adjoint`.
      saved: `(config, shapes)` to the activations that `forward` saves for `backward`.
      for_gradients: `(config, names)` to the config for the gradients of just those operands.
      self_adjoint: the name of an operand that the op maps linearly and symmetrically to its
        single result. The gradient is then the op itself, and that operand is not kept.
      too_small: given the shape of `x`, whether the reference is faster on a CUDA device too.
      instances_copy_x: as in `mapping.Mapper`.
      for_shared_x: for a `vmap` that does not map `x`, which would be copied for every slice.
    """

    def __init__(
        self,
        name: str,
        *,
        shared: Collection[str],
        results: Callable[[Any, Shapes], Results],
        reference: Callable[..., Arrays],
        forward: Forward,
        backward: Backward | None = None,
        saved: Callable[[Any, Shapes], Results] = lambda config, shapes: {},
        for_gradients: Callable[[Any, tuple[str, ...]], Any] = lambda config, names: config,
        self_adjoint: str | None = None,
        too_small: Callable[[tuple[int, ...]], bool] = lambda shape: False,
        instances_copy_x: bool = True,
        for_shared_x: ForSharedX = lambda config, shapes, run: None,
    ) -> None:
        self._name, self._shared, self._reference = name, shared, reference
        self._forward, self._saved, self._self_adjoint = forward, saved, self_adjoint
        self._too_small, self._for_gradients = too_small, for_gradients
        primitive = functools.partial(Primitive, shared=shared, instances_copy_x=instances_copy_x)
        self._outer: Primitive = primitive(
            name,
            results=lambda call, shapes: results(call.config, shapes),
            reference=lambda call, arrays: reference(call.config, **arrays),
            cuda=lambda call, launch, arrays: forward(call.config, launch, arrays, False)[0],
            for_shared_x=lambda call, shapes: for_shared_x(
                call.config,
                shapes,
                lambda config, arrays: self._outer(
                    dataclasses.replace(call, config=config), arrays
                ),
            ),
        )
        if backward is None and self_adjoint is None:
            self._outer.differentiate_as(lambda call, varied, fixed: {})
            return
        self._forward_p = primitive(
            f"{name}_forward",
            results=lambda call, shapes: results(call.config, shapes) | self._cache(call, shapes),
            reference=self._forward_reference,
            cuda=self._forward_cuda,
        )
        self._forward_p.differentiate_as(
            lambda call, varied, fixed: self._outer.reference(call, varied | fixed)
        )
        if backward is not None:
            self._backward = backward
            self._backward_p = primitive(
                f"{name}_backward",
                results=self._backward_results,
                reference=self._backward_reference,
                cuda=self._backward_cuda,
            )
            self._backward_p.differentiate_as(
                lambda call, varied, fixed: self._backward_p.reference(call, varied | fixed)
            )
        self._with_vjp = jax.custom_vjp(
            lambda call, varied, fixed: self._outer(call, varied | fixed), nondiff_argnums=(0,)
        )
        self._with_vjp.defvjp(self._vjp_forward, self._vjp_backward)
        self._outer.differentiate_by(self._jvp)

    def __call__(
        self,
        config: Any,
        implementation: checks.Implementation,
        *,
        no_kernel_for: str | None = None,
        **operands: jax.Array | None,
    ) -> Arrays:
        """Runs the op on `operands`. `None` leaves an operand out.

        `no_kernel_for` names a feature of this call that only the reference has.
        """
        checks.one_of("implementation", implementation, (None, "cuda", "xla"))
        arrays = {name: x for name, x in operands.items() if x is not None}
        if arrays["x"].dtype == jnp.float64:
            no_kernel_for = "float64"
        if no_kernel_for and implementation == "cuda":
            raise ValueError(
                f'implementation="cuda" has no kernel for {no_kernel_for}; expected None or "xla"'
            )
        call = Call(config, implementation == "cuda", overrides.current())
        if implementation is None and self._too_small(arrays["x"].shape):
            call = dataclasses.replace(call, use_reference=True)
        plain = implementation == "xla" or no_kernel_for or arrays["x"].size == 0
        with jax.named_scope(self._name):
            return (self._outer.reference if plain else self._outer)(call, arrays)

    def _jvp(
        self, call: Call, varied: Arrays, fixed: Arrays, moving: Arrays
    ) -> tuple[Arrays, Arrays]:
        def push(operands: tuple[Arrays, Arrays], moving: Arrays) -> Arrays:
            varied, fixed = operands
            if self._self_adjoint:
                return self._outer(call, moving | fixed)
            _, found = jax.jvp(
                lambda v: self._outer.reference(call, v | fixed), (varied,), (moving,)
            )
            return found

        config = self._for_gradients(call.config, tuple(varied))
        trained = dataclasses.replace(call, config=config, wrt=tuple(varied))
        return tangents.jvp(
            lambda varied: self._with_vjp(trained, varied, fixed),
            varied,
            moving,
            push,
            ({} if self._self_adjoint else varied, fixed),
        )

    def _vjp_forward(self, call: Call, varied: Arrays, fixed: Arrays) -> tuple[Arrays, Arrays]:
        operands = varied | fixed
        if self._self_adjoint:
            # An empty slice tells the backward pass along which axes the operand is mapped.
            x = operands[self._self_adjoint]
            marker = jnp.zeros((*x.shape[: call.mapped_axes], 0), x.dtype)
            return self._forward_p(call, operands), fixed | {self._self_adjoint: marker}
        outputs = self._forward_p(call, operands)
        return _untagged(outputs), operands | _tag(_SAVED, _untag(_SAVED, outputs))

    def _vjp_backward(self, call: Call, kept: Arrays, gradients: Arrays) -> tuple[Arrays, None]:
        if self._self_adjoint:
            (gradient,) = gradients.values()
            (output,) = self._forward_p(call, kept | {self._self_adjoint: gradient}).values()
            sizes = kept[self._self_adjoint].shape[:-1]
            unmapped = [axis for axis, size in enumerate(sizes) if size != output.shape[axis]]
            return {self._self_adjoint: output.sum(unmapped, keepdims=True)}, None
        call = dataclasses.replace(call, summed_axes=call.mapped_axes)
        return self._backward_p(call, kept | _tag(_GRADIENT, gradients)), None

    def _cache(self, call: Call, operands: dict[str, Any]) -> Results:
        # Only the kernels use it, and some of its sizes are theirs to say.
        saved = {} if extension.load_failure() else self._saved(call.config, operands)
        return {_SAVED + name: Result(r.shape, _bits(r.dtype)) for name, r in saved.items()}

    def _forward_reference(self, call: Call, arrays: Arrays) -> Arrays:
        unread = {
            name: jnp.zeros((arrays["x"].shape[0], *result.shape), result.dtype)
            for name, result in self._cache(call, arrays).items()
        }
        return self._reference(call.config, **arrays) | unread

    def _forward_cuda(self, call: Call, launch: Launcher, arrays: Arrays) -> Arrays:
        outputs, saved = self._forward(call.config, launch, arrays, True)
        cache = {name: lax.bitcast_convert_type(x, _bits(x.dtype)) for name, x in saved.items()}
        return outputs | _tag(_SAVED, cache)

    def _backward_results(self, call: Call, shapes: Shapes) -> Results:
        def like(name: str) -> Result:
            shared = name in self._shared
            return Result(shapes[name].shape[0 if shared else 1 :], shapes[name].dtype, shared)

        return {name: like(name) for name in call.wrt}

    def _backward_reference(self, call: Call, arrays: Arrays) -> Arrays:
        operands = _untagged(arrays)
        reference = functools.partial(self._reference, call.config)

        def function(varied: Arrays) -> Arrays:
            outputs = reference(**operands | varied)
            return {name: layout.vary_like(y, arrays["x"]) for name, y in outputs.items()}

        _, pull_back = jax.vjp(function, {name: operands[name] for name in call.wrt})
        return pull_back(_untag(_GRADIENT, arrays))[0]

    def _backward_cuda(self, call: Call, launch: Launcher, arrays: Arrays) -> Arrays:
        operands, gradients = _untagged(arrays), _untag(_GRADIENT, arrays)
        saved = {
            name: lax.bitcast_convert_type(arrays[_SAVED + name], result.dtype)
            for name, result in self._saved(call.config, operands).items()
        }
        found = self._backward(call.config, launch, operands, saved, gradients)
        return {name: found[name].astype(arrays[name].dtype) for name in call.wrt}
