"""Flat lists of a jaxpr's equations: inlining, pruning, and running them."""

import os
import pathlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

type Atom = Any
"""A variable or a literal."""
type Eqn = Any
"""A `JaxprEqn`, whose variables here are all arrays."""

CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
"""Primitives that only call a jaxpr, and the parameter that holds it."""
CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
NO_EFFECT_ON_SCALARS = ("broadcast_in_dim", "reduce_sum", "reshape", "stop_gradient")

# No line of this package is the user's.
source_info_util.register_exclusion(str(pathlib.Path(__file__).parents[1]) + os.sep)


class Unfusable(Exception):
    """Says why a step cannot run on the kernels."""

    def __init__(self, reason: str, eqn: Eqn | None = None) -> None:
        super().__init__(f"{describe(eqn)} {reason}" if eqn else reason)


def name_of(eqn: Eqn) -> str:
    if eqn.primitive.name in CUSTOM_CALLS:
        return eqn.params["call_jaxpr"].debug_info.func_name
    return eqn.primitive.name


def describe(eqn: Eqn) -> str:
    """Names the operation and the user's line."""
    name, line = name_of(eqn), source_info_util.summarize(eqn.source_info)
    return f"`{name}` at {line}" if line else f"`{name}`"


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    """In order, and each once."""
    return list(dict.fromkeys(atom for atom in atoms if not is_literal(atom)))


def identity(atom: Atom) -> Any:
    """A hashable value that equal atoms share."""
    return (atom.aval, np.asarray(atom.val).tobytes()) if is_literal(atom) else atom


def mesh_axes(x: jax.Array) -> Any:
    """Those of an explicit mesh over which the first sharded axis of `x` is cut, or `None`."""
    return next(filter(None, jax.typeof(x).sharding.spec), None)


def typed_as(x: jax.Array, aval: Any, leading: int = 0) -> jax.Array:
    """With the sharding that the step's equations were traced for."""
    spec = jax.P(*[None] * leading, *aval.sharding.spec)
    if not any(spec) and not mesh_axes(x):
        return x
    return jax.reshard(x, jax.NamedSharding(aval.sharding.mesh, spec))


def free_axes(product: Eqn, side: int) -> list[int]:
    """Those of a `dot_general`'s operand that are neither contracted nor batch axes."""
    taken = [axis for role in product.params["dimension_numbers"] for axis in role[side]]
    return [axis for axis in range(product.invars[side].aval.ndim) if axis not in taken]


class Graph:
    """Equations in order, with calls inlined, and none of them twice."""

    def __init__(self, calls: Mapping[str, str] = CALLS) -> None:
        self.eqns: list[Eqn] = []
        self.constants: dict[Atom, Any] = {}
        self.producers: dict[Atom, Eqn] = {}
        self._calls = calls
        self._known: dict[Any, list[Atom]] = {}

    def inline(self, jaxpr: Any, arguments: Sequence[Atom], source: Any = None) -> list[Atom]:
        """Adds the equations of `jaxpr`, and returns its results.

        JAX traces a jitted function once for all its callers, so only the outermost call's `source`
        is sure to be the user's line.
        """
        renamed = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            renamed[var], self.constants[var] = var, value

        def read(atoms: Iterable[Atom]) -> list[Atom]:
            return [atom if is_literal(atom) else renamed[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            operands, line = read(eqn.invars), source or eqn.source_info
            if body := self._calls.get(eqn.primitive.name):
                # `checkpoint` is traced anew for each call, and often wraps a whole step.
                inner = source if eqn.primitive.name == "remat2" else line
                results = self.inline(eqn.params[body], operands, inner)
            else:
                results = self.add(eqn.replace(invars=operands, source_info=line))
            renamed.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def add(self, eqn: Eqn) -> list[Atom]:
        """Returns the equation's results, as new variables unless it is here already."""
        key: Any = eqn.primitive, tuple(eqn.params.items()), *map(identity, eqn.invars)
        try:
            hash(key)
        except TypeError:
            key = object()
        if key not in self._known:
            eqn = eqn.replace(outvars=[core.Var(var.aval) for var in eqn.outvars])
            self.eqns.append(eqn)
            self.producers.update(dict.fromkeys(eqn.outvars, eqn))
            self._known[key] = eqn.outvars
        return self._known[key]


def needed_for(
    results: Iterable[Atom], eqns: Sequence[Eqn], given: Collection[Atom] = ()
) -> list[Eqn]:
    """Those of `eqns` that lead from the `given` variables to the `results`."""
    wanted, kept = set(variables(results)), []
    for eqn in reversed(eqns):
        if any(var in wanted and var not in given for var in eqn.outvars):
            kept.append(eqn)
            wanted.update(variables(eqn.invars))
    return kept[::-1]


def inputs_of(eqns: Sequence[Eqn], results: Iterable[Atom]) -> list[Atom]:
    """The variables that `eqns` and `results` read, and `eqns` do not define."""
    defined = {var for eqn in eqns for var in eqn.outvars}
    read = variables([*(atom for eqn in eqns for atom in eqn.invars), *results])
    return [var for var in read if var not in defined]


def as_function(
    inputs: Sequence[Atom], eqns: Sequence[Eqn], results: Sequence[Atom]
) -> Callable[..., list[Any]]:
    info = core.DebugInfo("scan", "a part of the step", None, None)
    return core.jaxpr_as_fun(core.Jaxpr((), inputs, results, eqns, debug_info=info))
