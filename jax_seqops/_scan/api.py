"""`so.scan` and `so.explain_scan`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_seqops._core import checks, extension, overrides
from jax_seqops._scan import fusion
from jax_seqops._scan.graph import Unfusable


def _as_weak_as(x: jax.Array, wanted: Any) -> jax.Array:
    """What `lax.scan` makes of Python's numbers takes the dtype of whatever it meets later."""
    if not wanted.weak_type:
        return x
    return lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)


class _Problem:
    """A scan's arguments, which `lax.scan` has checked, with the types that it gives them."""

    def __init__(
        self, f: Callable[..., Any], init: Any, xs: Any, length: Any, *options: Any
    ) -> None:
        self._f = f
        self.types = jax.eval_shape(lambda: lax.scan(f, init, xs, length, *options))
        self._init, self.xs = init, jax.tree.map(jnp.asarray, xs)
        leaves = jax.tree.leaves(self.xs)
        self.steps = leaves[0].shape[0] if leaves else length
        if hasattr(self.steps, "__index__"):
            self.steps = int(self.steps)

    @functools.cached_property
    def carry(self) -> Any:
        def promoted(x: Any, wanted: Any) -> Any:
            return jnp.asarray(x) if jax.typeof(x).dtype == wanted.dtype else jnp.asarray(x, wanted)

        return jax.tree.map(promoted, self._init, self.types[0])

    def is_empty(self) -> bool:
        arrays = jax.tree.leaves((self.types, self.xs))
        return self.steps == 0 or any(0 in x.shape for x in arrays)

    def fuse(self) -> fusion.Fusion:
        first = jax.eval_shape(lambda xs: jax.tree.map(lambda x: x[0], xs), self.xs)
        jaxpr = jax.make_jaxpr(self._f)(self.carry, first)
        return fusion.fuse(jaxpr, len(jax.tree.leaves(self._init)), self.steps)

    def run(self, fused: fusion.Fusion, reverse: bool, how: checks.Implementation) -> Any:
        found = fused(jax.tree.leaves(self.carry), jax.tree.leaves(self.xs), reverse, how)
        types, tree = jax.tree.flatten(self.types)
        return jax.tree.unflatten(tree, map(_as_weak_as, jax.tree.leaves(found), types))


def _fuses_everywhere() -> bool:
    """Off CUDA, `lax.scan` is faster than a cell's reference. But keeping it as a second branch
    slows tracing, and an eager gradient would allocate the residuals of both."""
    return bool(extension.local_capabilities() or dict(overrides.current()).get("scan_fuses"))


def _scan(
    f: Any, init: Any, xs: Any, options: tuple[Any, Any, Any], implementation: checks.Implementation
) -> tuple[Any, str]:
    """The results, and why the step was not fused if it should have been."""
    checks.one_of("implementation", implementation, (None, "cuda", "xla"))
    reason, plain = "", functools.partial(lax.scan, f, init, xs, *options)
    if implementation != "xla":
        problem = _Problem(f, init, xs, *options)
        # A single step would not repay loading the weights on chip.
        if not problem.is_empty() and (implementation or problem.steps != 1):
            try:
                fused = functools.partial(
                    problem.run, problem.fuse(), bool(options[1]), implementation
                )
                if implementation or _fuses_everywhere():
                    return fused(), ""
                return lax.platform_dependent(cuda=fused, default=plain), ""
            except Unfusable as error:
                reason = str(error)
    if reason and implementation:
        raise ValueError(f'implementation="cuda" cannot fuse this step: {reason}')
    return plain(), reason


def scan[Carry, X, Y](
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    implementation: checks.Implementation = None,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, with the step compiled into one persistent CUDA kernel for each pass.

    Args:
      f: the step, from `(carry, x)` to `(carry, y)`. Its weights are whatever it closes over.
      init: the first carry.
      xs: the inputs, with time as their first axis.
      length: the number of steps, if `xs` does not give it.
      reverse: whether to run from the last step to the first.
      unroll: goes to `lax.scan`, where that runs.
      implementation: `None` fuses the step if it can. If not it runs `lax.scan`, and on a machine
        with a CUDA GPU warns why. `"cuda"` raises a `ValueError` instead. `"xla"` is `lax.scan`.

    Returns:
      The last carry, and each step's `y`, stacked along a new first axis.

    Example:
      >>> w, xs = jnp.eye(8) / 2, jnp.ones((30, 4, 8))
      >>> h, ys = so.scan(lambda h, x: (jnp.tanh(h @ w + x), h), xs[0], xs)
    """
    results, reason = _scan(f, init, xs, (length, reverse, unroll), implementation)
    if reason and extension.local_capabilities():
        warnings.warn(f"Running slow lax.scan: {reason}", RuntimeWarning, stacklevel=2)
    return results


def quiet_scan(
    f: Any, init: Any, xs: Any, *, reverse: bool, implementation: checks.Implementation
) -> Any:
    """For our own steps, where the user could do nothing about a warning."""
    return _scan(f, init, xs, (None, reverse, 1), implementation)[0]


def explain_scan(
    f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any = None, length: int | None = None
) -> str:
    """Says what `scan` would fuse and what it would hoist out of the loop, or why it cannot.

    Example:
      >>> so.explain_scan(lambda h, x: (h / 2 + x, h), jnp.ones((4, 8)), jnp.ones((30, 4, 8)))[:32]
      'Fused: 4 rows, 1 head, 8 units.\\n'
    """
    problem = _Problem(f, init, xs, length)
    if problem.is_empty():
        return "Not fused: the scan has an empty array."
    try:
        fused = problem.fuse()
        jax.eval_shape(lambda: problem.run(fused, False, None))
        return fusion.summary(fused)
    except Unfusable as reason:
        return f"Not fused: {reason}."
