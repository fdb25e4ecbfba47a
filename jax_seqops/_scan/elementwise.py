"""Runs a step's elementwise equations on the values of single units.

A value here is float32, int32 or bool, or a `Complex` of two floats. It may be a scalar, or an
array with an element for every unit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_seqops._scan import graph
from jax_seqops._scan.graph import Atom, Eqn, Unfusable

FUNCTIONS = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp cos cosh div eq erf erfc
    exp exp2 expm1 floor ge gt integer_pow is_finite le log log1p logistic lt max min mul ne neg not
    or pow rem round rsqrt select_n sign sin sinh sqrt square sub tan tanh xor""".split()  # noqa: SIM905
)
"""The primitives that `cpp/scan/kernels/functions.cuh` has, under the same names."""
IDENTITIES = frozenset(
    {"copy", "name", "optimization_barrier", "pvary", "reshard", "sharding_constraint"}
)
"""These return their operands."""
_COMPOSED: dict[str, Callable[..., Any]] = {
    "add_any": lax.add,
    "conj": lambda x: x,
    "log2": lambda x: lax.log(x) * np.float32(1 / np.log(2)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "polynomial": lambda x, *terms: functools.reduce(lambda y, term: y * x + term, terms[::-1]),
}
"""These are written in terms of `FUNCTIONS`, for real operands."""
_OTHERS = {*_COMPOSED, "complex", "convert_element_type", "imag", "real", "stop_gradient"}
_DTYPES = ("float32", "bfloat16", "float16", "complex64", "int32", "bool")

type Value = Any
type Function = Callable[..., list[Value]]


class Complex(NamedTuple):
    real: Value
    imag: Value


def is_elementwise(eqn: Eqn) -> bool:
    name = eqn.primitive.name
    if name == "bitcast_convert_type":  # the kernels widen 16-bit values, which changes their bits
        return all(a.aval.dtype in (np.float32, np.int32) for a in (*eqn.invars, *eqn.outvars))
    return name in FUNCTIONS or name in _OTHERS or name in graph.CUSTOM_CALLS


def has_dtype(atom: Atom) -> bool:
    """Whether the kernels can hold it."""
    return str(atom.aval.dtype) in _DTYPES


def _held_as(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return np.float32
    return np.bool_ if dtype == np.bool_ else np.int32


def constant(value: Any, dtype: Any) -> Value:
    value = np.asarray(value).astype(dtype).reshape(())
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return Complex(np.float32(value.real), np.float32(value.imag))
    return _held_as(dtype)(value)


def _convert(x: Value, dtype: Any) -> Value:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return x if isinstance(x, Complex) else Complex(_convert(x, np.float32), np.float32(0))
    if isinstance(x, Complex):
        x = lax.max(abs(x.real), abs(x.imag)) if dtype == np.bool_ else x.real
    return lax.convert_element_type(x, _held_as(dtype))


def _times(a: Complex, b: Complex) -> Complex:
    return Complex(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def _modulus(z: Complex) -> Value:
    """With a zero slope at zero, as `jnp.abs` has, and safe from overflow."""
    scale = lax.stop_gradient(lax.max(abs(z.real), abs(z.imag)))
    usual = (scale > 0) & lax.is_finite(scale)
    x, y = (jnp.where(usual, part / jnp.where(usual, scale, 1.0), 1.0) for part in z)
    return jnp.where(usual, scale * lax.sqrt(x * x + y * y), scale)


def _over(a: Complex, b: Complex) -> Complex:
    size = _modulus(b)
    return Complex(*(part / size for part in _times(a, Complex(b.real / size, -b.imag / size))))


_OF_COMPLEX: dict[str, Callable[..., Value]] = {
    "abs": _modulus,
    "conj": lambda z: Complex(z.real, -z.imag),
    "div": _over,
    "exp": lambda z: Complex(lax.exp(z.real) * lax.cos(z.imag), lax.exp(z.real) * lax.sin(z.imag)),
    "imag": lambda z: z.imag,
    "mul": _times,
    "real": lambda z: z.real,
    "square": lambda z: _times(z, z),
}
_PART_BY_PART = ("add", "add_any", "neg", "select_n", "stop_gradient", "sub")


def _of_reals(eqn: Eqn, operands: Sequence[Value]) -> Value:
    name = eqn.primitive.name
    if name == "select_n":
        operands = jnp.broadcast_arrays(*operands)
    if name in _COMPOSED:
        return _COMPOSED[name](*operands)
    if name == "bitcast_convert_type":
        return lax.bitcast_convert_type(operands[0], eqn.params["new_dtype"])
    if name == "integer_pow":
        return lax.integer_pow(operands[0], eqn.params["y"])
    if name == "round":
        return lax.round(operands[0], eqn.params["rounding_method"])
    if name in ("and", "or", "not", "xor"):
        name = f"bitwise_{name}"
    return getattr(lax, name)(*operands)


def _apply(eqn: Eqn, *operands: Value) -> list[Value]:
    name = eqn.primitive.name
    if name == "convert_element_type":
        return [_convert(operands[0], eqn.params["new_dtype"])]
    if name == "complex":
        return [Complex(*operands)]
    if not any(isinstance(x, Complex) for x in operands):
        return [_of_reals(eqn, operands)]
    if name in _PART_BY_PART:
        parts = ([x[i] if isinstance(x, Complex) else x for x in operands] for i in range(2))
        return [Complex(*(_of_reals(eqn, part) for part in parts))]
    if name == "integer_pow" and 0 < eqn.params["y"] <= 8:
        return [functools.reduce(_times, operands * eqn.params["y"])]
    if name not in _OF_COMPLEX:
        raise Unfusable("has no kernel for complex numbers", eqn)
    return [_OF_COMPLEX[name](*operands)]


def _is_float(atom: Atom) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def _keeps_elements_in_place(eqn: Eqn) -> bool:
    if eqn.primitive.name != "broadcast_in_dim":
        return eqn.primitive.name in IDENTITIES
    given, rank = eqn.params["broadcast_dimensions"], len(eqn.params["shape"])
    return tuple(given) == tuple(range(rank - len(given), rank))


def _body(jaxpr: Any, call: Eqn) -> Function:
    """The body of a function with a custom derivative, or that derivative."""
    flat = graph.Graph()
    results = flat.inline(jaxpr, jaxpr.invars, call.source_info)
    eqns = graph.needed_for(results, flat.eqns)
    known = {}
    for var in set(graph.inputs_of(eqns, results)) & flat.constants.keys():
        if var.aval.size != 1 or isinstance(flat.constants[var], jax.core.Tracer):
            raise Unfusable("closes over an array, where it should take an argument", call)
        known[var] = constant(flat.constants[var], var.aval.dtype)
    functions: list[Function] = []
    for eqn in eqns:
        if _keeps_elements_in_place(eqn):
            functions.append(lambda *operands: list(operands))
        elif is_elementwise(eqn) and all(has_dtype(v) or v.aval.weak_type for v in eqn.outvars):
            functions.append(function_for(eqn))
        else:
            raise Unfusable(f"has a custom derivative, and uses `{eqn.primitive.name}`", call)

    def run(*operands: Value) -> list[Value]:
        values = known | dict(zip(jaxpr.invars, operands, strict=True))

        def read(atoms: Sequence[Atom]) -> list[Value]:
            return [
                constant(a.val, a.aval.dtype) if graph.is_literal(a) else values[a] for a in atoms
            ]

        for eqn, function in zip(eqns, functions, strict=True):
            values.update(zip(eqn.outvars, function(*read(eqn.invars)), strict=True))
        return read(results)

    return run


def _with_custom_derivative(eqn: Eqn) -> Function:
    """The same function with the same rule, for values of any one shape."""
    if not all(_is_float(var) for var in eqn.outvars) or any(
        jnp.issubdtype(atom.aval.dtype, jnp.complexfloating) for atom in eqn.invars
    ):
        raise Unfusable("has a custom derivative, and is complex or returns no float", eqn)
    inputs = [core.Var(atom.aval) for atom in eqn.invars]
    whole = graph.as_function(inputs, [eqn.replace(invars=inputs)], eqn.outvars)
    types, closed_over = [var.aval for var in inputs], eqn.params["num_consts"]
    varied = [i for i, var in enumerate(inputs) if i >= closed_over and _is_float(var)]
    if any(_is_float(var) for var in inputs[:closed_over]):
        raise Unfusable("closes over an array, where it should take an argument", eqn)

    def of_varied(operands: Sequence[Any]) -> Callable[..., list[Any]]:
        return lambda *floats: whole(*(dict(enumerate(operands)) | pairs(floats)).values())

    def pairs(floats: Sequence[Any]) -> dict[int, Any]:
        return dict(zip(varied, floats, strict=True))

    def pick(operands: Sequence[Any]) -> list[Any]:
        return [operands[i] for i in varied]

    @functools.cache
    def rule() -> Function:
        def push(operands: list[Any], tangents: list[Any]) -> Any:
            return jax.jvp(of_varied(operands), pick(operands), tangents)

        def pull(operands: list[Any], cotangents: list[Any]) -> Any:
            results, pull_back = jax.vjp(of_varied(operands), *pick(operands))
            return results, pull_back(cotangents)

        try:
            if eqn.primitive.name == "custom_jvp_call":
                jaxpr = jax.make_jaxpr(push)(types, pick(types))
            else:
                jaxpr = jax.make_jaxpr(pull)(types, [var.aval for var in eqn.outvars])
        except Exception as error:  # `lax.scan` would run the rule only for a derivative
            raise Unfusable(f"has a derivative rule that raises {error!r}", eqn) from error
        return _body(jaxpr, eqn)

    count, primal = len(eqn.outvars), _body(eqn.params["call_jaxpr"], eqn)

    def spread(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return list(jnp.broadcast_arrays(*values, *like))[: len(values)]

    def jvp(operands: Sequence[Value], tangents: Sequence[Value]) -> Any:
        found = spread(rule()(*operands, *pick(tangents)), operands)
        return found[:count], found[count:]

    def forward(*operands: Value) -> Any:
        return spread(rule()(*operands, *[np.float32(0)] * count)[:count], operands), operands

    def backward(operands: Sequence[Value], cotangents: Sequence[Value]) -> Any:
        found = pairs(spread(rule()(*operands, *cotangents)[count:], operands))
        return tuple(found.get(i) for i in range(len(operands)))

    function: Any
    if eqn.primitive.name == "custom_jvp_call":
        function = jax.custom_jvp(lambda *operands: spread(primal(*operands), operands))
        function.defjvp(jvp)
    else:
        function = jax.custom_vjp(lambda *operands: spread(primal(*operands), operands))
        function.defvjp(forward, backward)
    return lambda *operands: function(*jnp.broadcast_arrays(*operands))


def function_for(eqn: Eqn) -> Function:
    """From one value for each of the equation's operands to one for each of its results."""
    if eqn.primitive.name in graph.CUSTOM_CALLS:
        return _with_custom_derivative(eqn)
    return functools.partial(_apply, eqn)


# The kernels read and write only floats. Any other value travels as one or two of them.


def float_count(dtype: Any) -> int:
    return 2 if dtype in (np.int32, np.complex64) else 1


def storage_dtype(dtype: Any) -> np.dtype:
    if dtype == np.bool_:
        return np.dtype(jnp.bfloat16)
    return np.dtype(np.float32 if float_count(dtype) == 2 else dtype)


def to_floats(x: Value) -> list[Value]:
    """Also takes an array of any dtype that the kernels can hold."""
    if isinstance(x, Complex) or x.dtype == np.complex64:
        return [x.real, x.imag]
    if x.dtype == np.int32:
        low = lax.rem(x, np.int32(1 << 16))
        return [_convert(part, np.float32) for part in (lax.sub(x, low), low)]
    return [_convert(x, np.float32) if x.dtype == np.bool_ else x]


def from_floats(floats: Sequence[Value], dtype: Any) -> Value:
    if dtype == np.complex64:
        return Complex(*floats)
    if dtype == np.int32:
        return lax.add(*(_convert(part, dtype) for part in floats))
    return floats[0] != 0 if dtype == np.bool_ else floats[0]
