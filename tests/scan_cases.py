"""Steps for `so.scan`: the benchmark's ten, and random ones."""

import functools
import itertools
import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import FORMATS, check_against_float64, normal, widen

import jax_seqops as so
from jax_seqops._core import extension
from jax_seqops._core.overrides import override

CELLS = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "benchmarks/cells.py"))["CELLS"]
H, X, W = normal(0, 3, 8), normal(1, 5, 3, 8), normal(2, 8, 8, scale=0.3)


def arrays(dtype, seed=0):
    seeds = itertools.count(100 * seed)
    return lambda *shape, scale=1.0: normal(next(seeds), *shape, dtype=dtype, scale=scale)


def as_reals(tree):
    """The leaves that have gradients, with a complex one as two."""
    leaves = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.inexact)]
    return [part for x in leaves for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]


def check_scan(implementation, format, problem, mapped=False, view=lambda d: d, **options):
    """Results and all gradients against `lax.scan` in float64. `mapped` runs it under `vmap`."""
    *given, step = problem
    leaves, tree = jax.tree.flatten(given)
    floats = {i: x for i, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}

    def function(floats, implementation):
        def leaf(i, x):
            is_widened = implementation == "xla" and jnp.iscomplexobj(x)
            return floats.get(i, x.astype(complex) if is_widened else x)

        weights, init, xs = tree.unflatten(itertools.starmap(leaf, enumerate(leaves)))
        scan = functools.partial(
            so.scan, functools.partial(step, weights), implementation=implementation, **options
        )
        with jax.default_matmul_precision(FORMATS[format][1]):
            results = (jax.vmap(scan, (0, 1)) if mapped else scan)(init, xs)
        others = [x for x in jax.tree.leaves(results) if not jnp.issubdtype(x.dtype, jnp.inexact)]
        return as_reals(results) + [x.astype(np.float32) for x in others]

    # One draw in a few hundred cancels a scalar's gradient down to float32's rounding errors.
    draws = 1 + (format == "highest" and any(x.size == 1 for x in floats.values()))
    return check_against_float64(
        function, (floats,), implementation, format, view=view, draws=draws
    )


def check(implementation, step, init=H, xs=X, weights=W, **options):
    check_scan(implementation, "highest", (weights, init, xs, step), **options)


def with_gates(gates, dtype, batch, units):
    def step(w, h, x):
        h = jnp.tanh(x + sum(map(jnp.sin, jnp.split(h @ w, gates, -1))) / gates)
        return h, h

    array = arrays(dtype)
    w = array(units, gates * units, scale=units**-0.5)
    return w, array(batch, units), array(5, batch, units), step


def check_cell(implementation, format, name, steps, batch, units, **options):
    problem = CELLS[name](arrays(FORMATS[format][0]), steps, batch, units)
    return check_scan(implementation, format, problem, **options)


@jax.custom_jvp
def bent(x):
    """Its derivative is not its own, so a wrong rule would show."""
    return jnp.sin(x)


bent.defjvps(lambda tangent, result, x: tangent / (2 + x * x))


@jax.custom_vjp
def damped(x, y):
    return jnp.tanh(x - y)


damped.defvjp(lambda x, y: (damped(x, y), x), lambda x, d: (jnp.tanh(d) / 2, d * jnp.cos(x) / 3))

# All are smooth, with slopes of at most about 1, so that rounding cannot grow from step to step.
UNARY = [
    jnp.tanh,
    jax.nn.sigmoid,
    jax.nn.softplus,
    jax.nn.silu,
    jax.nn.elu,
    jax.nn.soft_sign,
    jax.nn.log_sigmoid,
    jax.nn.gelu,
    jnp.arctan,
    jnp.cos,
    lax.erf,
    bent,
    lambda x: jnp.exp(-(x**2)),
    lambda x: jnp.sqrt(1 + jnp.square(x)),
    lambda x: jnp.log(2 + x * x),
    lambda x: (2 + x * x) ** -0.75,
    lambda x: (x + lax.stop_gradient(x)) / 2,
]
BINARY = [
    lambda a, b: (a + b) / 2,
    lambda a, b: (a - b) * 0.5,
    lambda a, b: a * jax.nn.sigmoid(b),
    lambda a, b: a / (2 + b**2),
    jnp.logaddexp,
    lambda a, b: jnp.stack([a, b]).mean(0),
]


class RandomStep:
    """A step of the kinds that must fuse. `draw` is stress.py's."""

    def __init__(self, draw, dtype, large):
        self.rng, self.array, self.weights = draw.rng, arrays(dtype, draw.seed), []
        layout = draw.one("layout", "rows", "rows", "rows", "heads", "mapped", "no units")
        self.mapped = layout == "mapped"
        kinds = ["product"] * draw.one("products", 0, 1, 1, 2) + ["norm"] * draw.one(
            "norms", 0, 0, 1, 2
        )
        kinds = [] if layout == "no units" else kinds
        self.exchanges = tuple(kinds)
        sizes = (2, 8, 16, 32, *[64, 128, 200, 384] * large)
        self.units = draw.around("units", *sizes[2 * ("norm" in kinds) :])
        self.batch = draw.around("batch", 4, 8, *[32, 150] * (large and self.units < 150))
        self.steps = draw.around("steps", 3, 6, *[34] * (not kinds))
        self.heads = (draw.one("heads", 2, 3),) * (layout == "heads")
        self.rows = (self.batch,) * (not self.mapped)
        self.shape = self.rows if layout == "no units" else (*self.rows, *self.heads, self.units)

        self.states = draw.one("states", 1, 2, 3)
        self.rotates = not kinds and draw.one("complex", False, True)
        self.counts = draw.one("counter", False, False, True)
        self.xs = [self.sequence(*self.shape)]
        kinds += ["unary", "binary", "mask", "scale", "custom"][: draw.one("others", 2, 3, 4, 5)]
        self.stages = [getattr(self, kind)() for kind in self.rng.permutation(kinds)]
        self.readout = self.weight(self.shape[-1], 3) if len(self.shape) > 1 else None

    def scope(self, draw):
        """The planner would not pick the wide kernel."""
        on_hopper = not draw.made.get("card") and extension.local_capabilities() == {"9.0"}
        fits = self.exchanges == ("product",) and self.units % 8 == 0
        return "wide" if on_hopper and fits and draw.made["format"] != "highest" else ""

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weight(self, *shape, scale=1.0):
        self.weights.append(self.array(*shape, scale=scale))
        return len(self.weights) - 1

    def sequence(self, *shape):
        return self.array(self.steps, *[self.batch] * self.mapped, *shape)

    def input(self, array):
        self.xs.append(array)
        return len(self.xs) - 1

    def some_axes(self):
        return [self.pick(size, 1) for size in self.shape]

    # A stage takes the weights, the step's inputs, the latest value and an earlier one.

    def unary(self):
        function = self.pick(*UNARY)
        return lambda w, x, a, b: function(a)

    def binary(self):
        function = self.pick(*BINARY)
        return lambda w, x, a, b: function(a, b)

    def custom(self):
        return lambda w, x, a, b: damped(a, b)

    def mask(self):
        at = self.input(self.sequence(*self.some_axes()).astype(np.float32) > -0.5)
        if self.pick(False, True):
            return lambda w, x, a, b: jnp.where(x[at], a, b)
        self.xs[at] = self.xs[at] * np.int32(70_001)
        return lambda w, x, a, b: jnp.where(x[at] % 2 == 1, a, 0)

    def scale(self):
        gain, at = self.weight(*self.some_axes()), self.input(self.sequence(*self.some_axes()))
        return lambda w, x, a, b: a * jnp.tanh(w[gain]) + b * jax.nn.sigmoid(x[at]) / 2

    def norm(self):
        centres = self.pick(False, True)

        def stage(w, x, a, b):
            both = jnp.concatenate([a, b + x[0]], -1)
            both -= both.mean(-1, keepdims=True) if centres else 0
            both *= lax.rsqrt(jnp.square(both).mean(-1, keepdims=True) + 1)
            return jnp.subtract(*jnp.split(both, 2, -1)) / 2

        return stage

    def product(self):
        gates, units, n = self.pick(1, 2, 3, 4), self.units, "n" * len(self.heads)
        form = self.pick("joined", "transposed", "per gate", "with input", "interleaved")
        inputs = units + 5 * (form == "with input")
        at = self.input(self.sequence(*self.shape[:-1], 5)) if form == "with input" else 0
        matrix = self.weight(*self.heads, inputs, gates * units, scale=inputs**-0.5)

        def times(a, w):
            return jnp.einsum(f"...{n}i,{n}ik->...{n}k", a, w)

        def stage(w, x, a, b):
            if form == "per gate":
                parts = [times(a, block) for block in jnp.split(w[matrix], gates, -1)]
            elif form == "transposed":
                whole = jnp.einsum(f"{n}ki,...{n}i->{n}k...", w[matrix].swapaxes(-1, -2), a)
                parts = jnp.split(jnp.moveaxis(whole, -1, 0) if self.rows else whole, gates, -1)
            elif form == "interleaved":
                parts = [times(a, w[matrix])[..., g::gates] for g in range(gates)]
            else:
                a = jnp.concatenate([x[at], a], -1) if form == "with input" else a
                parts = jnp.split(times(a, w[matrix]), gates, -1)
            return functools.reduce(lambda p, q: jax.nn.sigmoid(p) * q, parts) / 2 + b / 2

        return stage

    def problem(self):
        earlier = [self.rng.integers(self.states + 1 + i) for i in range(len(self.stages))]

        def step(w, carry, x):
            states, z, count = carry
            values = [x[0], *states]
            for stage, other in zip(self.stages, earlier, strict=True):
                values.append(stage(w, x, values[-1] / 2 + x[0] / 4, values[other]))
            latest = values[-1]
            if z is not None:
                z = z * (0.6 + 0.5j) + lax.complex(*[latest.astype(z.real.dtype)] * 2)
                latest = jnp.tanh(z.imag).astype(latest.dtype)
            if count is not None:
                count += 1
                latest = jnp.where(count % 3 == 0, -latest, latest)
            states = [s / 2 + jnp.tanh(latest + s * i / 2) / 2 for i, s in enumerate(states)]
            read = None if self.readout is None else states[0] @ w[self.readout]
            return (states, z, count), (states[-1], read)

        whole = (self.batch,) * self.mapped + self.shape
        states = [self.array(*whole, scale=0.5) for _ in range(self.states)]
        z = np.full(whole, 0.5j, np.complex64) if self.rotates else None
        count = np.full(whole[: self.mapped], 2**24, np.int32) if self.counts else None
        return self.weights, (states, z, count), self.xs, step


def _as_one_vector(tree):
    return np.concatenate([np.ravel(x) for x in jax.tree.leaves(widen(tree))])


def check_random_step(draw, implementation, large):
    format = draw.one("format", *FORMATS)
    step = RandomStep(draw, FORMATS[format][0], large)
    reverse = draw.one("reverse", False, True)
    # In a random step, one array's gradient can be a sum that nearly cancels, or can underflow. So
    # only true float32 holds each array to the tolerance, and the others all gradients as one.
    view = (lambda d: d) if format == "highest" else _as_one_vector
    # These sequences are too short for the gradient kernel, unless it is told otherwise.
    with override(rnn_scope=step.scope(draw), rnn_least_positions=draw.seed % 2 * 2**30):
        check_scan(implementation, format, step.problem(), step.mapped, view, reverse=reverse)
