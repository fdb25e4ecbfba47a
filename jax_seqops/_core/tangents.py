"""Gives forward mode to a function that has a `custom_vjp`.

Its tangents come from a linear primitive. Reverse mode transposes that primitive, which runs the
custom gradient. Only forward mode ever evaluates it, and that runs plain JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

type _Linear = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
"""A function of some residuals, which is linear in its second argument."""


def jvp(
    function: Callable[[Any], Any], primals: Any, tangents: Any, push: Any, residuals: Any
) -> tuple[Any, Any]:
    """As `jax.jvp`. `push(residuals, tangents)` must give the tangents of `function`'s results."""
    results, pull_back = jax.vjp(function, primals)
    kept, kept_tree = jax.tree.flatten((residuals, pull_back))
    tangent_leaves, tangent_tree = jax.tree.flatten(tangents)
    result_leaves, result_tree = jax.tree.flatten(results)

    def forward(kept: Sequence[Any], tangents: Sequence[Any]) -> list[Any]:
        return jax.tree.leaves(
            push(jax.tree.unflatten(kept_tree, kept)[0], jax.tree.unflatten(tangent_tree, tangents))
        )

    def backward(kept: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        return jax.tree.leaves(
            jax.tree.unflatten(kept_tree, kept)[1](jax.tree.unflatten(result_tree, cotangents))
        )

    types = tuple(jax.typeof(result).to_tangent_aval() for result in result_leaves)
    found = _linear_p.bind(
        *kept, *tangent_leaves, forward=forward, backward=backward, kept=len(kept), types=types
    )
    return results, jax.tree.unflatten(result_tree, found)


def _evaluate(*operands: Any, forward: _Linear, kept: int, **_: Any) -> list[Any]:
    return forward(operands[:kept], operands[kept:])


def _transpose(cotangents: Any, *operands: Any, backward: _Linear, kept: int, **_: Any) -> Any:
    found = backward(operands[:kept], list(map(ad.instantiate_zeros, cotangents)))
    pairs = zip(operands[kept:], found, strict=True)
    return [None] * kept + [d if ad.is_undefined_primal(x) else None for x, d in pairs]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def function(*varied: Any) -> list[Any]:
        operands = dict(enumerate(primals)) | dict(zip(moving, varied, strict=True))
        return _evaluate(*operands.values(), **params)

    return jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])


def _batch(axis: Any, operands: Any, dims: Any, **params: Any) -> tuple[Any, Any]:
    """Maps both functions, so that `grad(vmap(jvp))` and the like can still be transposed."""
    kept = params["kept"]
    if all(dim is None for dim in dims):
        results = _linear_p.bind(*operands, **params)
        return results, [None] * len(results)

    def mapped(function: _Linear) -> _Linear:
        over_axis = jax.vmap(function, (list(dims[:kept]), 0), axis_size=axis.size)
        return lambda residuals, linear: over_axis(list(residuals), list(linear))

    pairs = zip(operands[kept:], dims[kept:], strict=True)
    tangents = [batching.bdim_at_front(x, d, axis.size, axis.explicit_mesh_axis) for x, d in pairs]
    results = _linear_p.bind(
        *operands[:kept],
        *tangents,
        forward=mapped(params["forward"]),
        backward=mapped(params["backward"]),
        kept=kept,
        types=tuple(
            core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis)
            for aval in params["types"]
        ),
    )
    return results, [0] * len(results)


_linear_p = core.Primitive("seqops_tangents")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *operands, types, **_: list(types))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _jvp
batching.fancy_primitive_batchers[_linear_p] = _batch
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
