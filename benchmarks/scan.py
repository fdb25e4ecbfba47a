"""`so.scan` on the cells of `cells.py`, against `lax.scan` on the same step."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_seqops as so
from benchmarks import cells
from benchmarks.contenders import OURS, Contender, Data, Jitted, Label
from benchmarks.tables import ASIDE
from jax_seqops._scan import graph, split
from jax_seqops._scan.step import Reads, Step


def _hoisted_scan(f: Any, init: Any, xs: Any, unroll: int) -> tuple[None, jax.Array]:
    """`lax.scan` with all that one could hoist by hand taken out of its loop."""
    init_leaves = jax.tree.leaves(init)
    jaxpr = jax.make_jaxpr(f)(init, jax.tree.map(lambda x: x[0], xs))
    step = Step(jaxpr, len(init_leaves))
    loop, outside = split.loop_of(step, False), split.Outside(step, jax.tree.leaves(xs))
    results = [*step.new_carry, *loop.outputs]
    fixed = [v for v in graph.inputs_of(loop.eqns, results) if step.reads(v) < Reads.INPUTS]
    function = graph.as_function([*fixed, *step.carry, *loop.inputs], loop.eqns, results)
    function = functools.partial(function, *outside.compute(fixed))

    def body(carry: list[Any], x: list[Any]) -> Any:
        found = function(*carry, *x)
        return found[: len(carry)], found[len(carry) :]

    _, outputs = lax.scan(body, init_leaves, outside.compute(loop.inputs), unroll=unroll)
    outside.values.update(zip(loop.outputs, outputs, strict=True))
    return None, outside.compute(step.ys)[0]


@dataclasses.dataclass(frozen=True)
class Scan:
    """`x` is the cell's first sequence. All its other floats count as weights, and are trained."""

    cell: Callable[..., cells.Problem]
    steps: int
    batch: int
    units: int
    terms: Any = None
    """For a linear cell: `a` and `b` in `a * h + b`."""
    has_thresholds: bool = False
    """Rounding then flips whole elements, and no tolerance could tell right from wrong."""

    @property
    def name(self) -> str:
        return self.cell.__name__

    def describe(self) -> str:
        return f"T={self.steps}, B={self.batch}, H={self.units}"

    @functools.cached_property
    def _problem(self) -> cells.Problem:
        """In float32, with values that bfloat16 holds exactly."""
        seeds = itertools.count()

        def array(*shape: int, scale: float = 1.0) -> jax.Array:
            found = scale * jax.random.normal(jax.random.key(next(seeds)), shape)
            return lax.reduce_precision(found, 8, 7)

        sizes = self.steps, self.batch, self.units
        arrays = jax.jit(lambda: self.cell(array, *sizes)[:3])()
        step = self.cell(lambda *shape, scale=1.0: np.zeros(()), *sizes)[3]
        return *arrays, step

    def data(self) -> Data:
        weights, init, xs, step = self._problem
        x, *others = (a for a in jax.tree.leaves((xs, init, weights)) if a.dtype == jnp.float32)
        y = jax.eval_shape(lambda: lax.scan(functools.partial(step, weights), init, xs)[1])
        return Data(x, others, jax.random.normal(jax.random.key(99), y.shape))

    def _arguments(self, x: jax.Array, others: Any) -> Any:
        (weights, init, xs, _), given = self._problem, iter([x, *others])
        return jax.tree.map(
            lambda a: next(given) if a.dtype == jnp.float32 else a, (xs, init, weights)
        )

    def _run(self, scan: Any, x: jax.Array, others: Any, **options: Any) -> jax.Array:
        xs, init, weights = self._arguments(x, others)
        return scan(functools.partial(self._problem[3], weights), init, xs, **options)[1]

    def _associative(self, x: jax.Array, others: Any) -> jax.Array:
        xs, init, weights = self._arguments(x, others)
        a, b = self.terms(weights, xs)
        a = a if a.ndim == b.ndim else lax.broadcast(a, (self.steps,))
        a, b = lax.associative_scan(lambda u, v: (u[0] * v[0], v[0] * u[1] + v[1]), (a, b))
        return (a * init + b).real.astype(x.dtype)

    def reference(self) -> Callable | None:
        def exact(x: jax.Array, others: Any) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                return self._run(lax.scan, x, others)

        return None if self.has_thresholds else exact

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) != ("bfloat16", "train"):
            return

        def contender(library: str, variant: str, scan: Any, **options: Any) -> Jitted:
            function = functools.partial(self._run, scan, **options)
            return Jitted(Label(library, variant, dtype, mode), function)

        yield contender(OURS, "", so.scan, implementation="cuda")
        for unroll in (1, 8):
            yield contender("scan", f"unroll {unroll}", lax.scan, unroll=unroll)
        yield contender(ASIDE, "unroll 8", _hoisted_scan, unroll=8)
        if self.terms:
            yield Jitted(Label("scan", "associative", dtype, mode), self._associative)


@dataclasses.dataclass(frozen=True)
class WrittenLstm:
    """An LSTM that is written in Python, against `so.lstm` on the same time-major data."""

    steps: int
    batch: int
    units: int

    @property
    def name(self) -> str:
        return f"lstm-h{self.units}"

    def describe(self) -> str:
        return f"T={self.steps}, B={self.batch}, H={self.units}"

    def data(self) -> Data:
        def make(key: jax.Array) -> Any:
            x, cotangent = jax.random.normal(key, (2, self.steps, self.batch, self.units))
            return x, so.init_rnn(key, "lstm", self.units, self.units), cotangent

        return Data(*jax.jit(make)(jax.random.key(0)))

    def _written(self, x: jax.Array, params: Any) -> jax.Array:
        w = jax.tree.map(lambda array: array[0], params[0])

        def step(carry: Any, x: jax.Array) -> Any:
            i, f, g, o = jnp.split(x @ w.w_ih + carry[0] @ w.w_hh + (w.b_ih + w.b_hh), 4, -1)
            c = jax.nn.sigmoid(f) * carry[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            return (h, c), h

        return so.scan(step, (jnp.zeros_like(x[0]),) * 2, x, implementation="cuda")[1]

    def reference(self) -> Callable:
        options: Any = {"time_major": True, "precision": "highest", "implementation": "xla"}
        return lambda x, params: so.lstm(params, x, **options)[0]

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) == ("bfloat16", "train"):
            yield Jitted(Label(OURS, "", dtype, mode), self._written)
            label = Label("built-in", "", dtype, mode)
            yield Jitted(label, lambda x, params: so.lstm(params, x, time_major=True)[0])


@dataclasses.dataclass(frozen=True)
class Variant:
    """A built-in layer whose cell is generated, against its plain-JAX version."""

    name: str
    cell: Any
    steps: int = 500
    batch: int = 32
    units: int = 256

    def describe(self) -> str:
        return f"{self.cell.upper()}, T={self.steps}, B={self.batch}, H={self.units}"

    def data(self) -> Data:
        def make(key: jax.Array) -> Any:
            x, cotangent = jax.random.normal(key, (2, self.batch, self.steps, self.units))
            is_lstm = self.cell == "lstm"
            (layer,) = so.init_rnn(key, self.cell, self.units, self.units, reset_after=is_lstm)
            peephole = jnp.full((1, 3, self.units), 0.1) if is_lstm else None
            return x, (dataclasses.replace(layer, peephole=peephole),), cotangent

        return Data(*jax.jit(make)(jax.random.key(0)))

    def _run(self, x: jax.Array, params: Any, **options: Any) -> jax.Array:
        return getattr(so, self.cell)(params, x, **options)[0]

    def reference(self) -> Callable:
        return functools.partial(self._run, precision="highest", implementation="xla")

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) == ("bfloat16", "train"):
            for library, how in ((OURS, "cuda"), ("xla", "xla")):
                function = functools.partial(self._run, implementation=how)
                yield Jitted(Label(library, "", dtype, mode), function)


CASES = [
    Scan(cells.policy_gru, 128, 256, 128),
    Scan(cells.leaky, 1000, 64, 256),
    Scan(cells.spiking, 256, 128, 256, has_thresholds=True),
    Scan(cells.norm_lstm, 256, 32, 512),
    Scan(cells.norm_gru, 64, 16, 1024),
    Scan(cells.slstm, 1024, 16, 768),
    Scan(cells.two_products, 500, 32, 256),
    Scan(cells.min_gru, 4096, 16, 1024, cells.min_gru_terms),
    Scan(cells.rotating, 16384, 4, 256, cells.rotating_terms),
    Scan(cells.independent, 1000, 64, 512, has_thresholds=True),
]
LAYERS = [
    WrittenLstm(336, 128, 64),
    WrittenLstm(2000, 16, 256),
    WrittenLstm(128, 64, 1024),
    Variant("peepholes", "lstm"),
    Variant("reset-before", "gru"),
]
