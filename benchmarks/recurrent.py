"""The recurrent cases. The peers get time-major data, which is their own layout."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_seqops as so
from benchmarks import cudnn
from benchmarks.contenders import DTYPES, MODES, OURS, Contender, Data, Jitted, Label, Torch, normal
from jax_seqops._core.overrides import override


def _scan_direction(w: so.RNNWeights, x: jax.Array, reverse: bool, unroll: int) -> jax.Array:
    """A hand-written scan over `x [T, B, I]`, with the input's product hoisted out of it."""

    def step(state: tuple, gates: jax.Array) -> tuple[tuple, jax.Array]:
        h, c = state
        hidden = h @ w.w_hh
        if w.cell == "lstm":
            i, f, g, o = jnp.split(gates + hidden, 4, axis=-1)
            c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
            h = jax.nn.sigmoid(o) * jnp.tanh(c)
            h = h if w.w_proj is None else h @ w.w_proj
        elif w.cell == "gru":
            (xr, xz, xn), (hr, hz, hn) = jnp.split(gates, 3, -1), jnp.split(hidden + w.b_hh, 3, -1)
            n = jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn)
            h = n + jax.nn.sigmoid(xz + hz) * (h - n)
        else:
            h = jnp.tanh(gates + hidden)
        return (h, c), h

    assert w.w_ih is not None and w.b_ih is not None and w.b_hh is not None
    gates = x @ w.w_ih + (w.b_ih if w.cell == "gru" else w.b_ih + w.b_hh)
    h, c = (jnp.zeros((x.shape[1], size), x.dtype) for size in (w.output_size, w.hidden_size))
    state = h, c if w.cell == "lstm" else None
    return lax.scan(step, state, gates, reverse=reverse, unroll=unroll)[1]


def _scan(x: jax.Array, params: Any, unroll: int) -> jax.Array:
    for layer in params:
        ways = [jax.tree.map(lambda w, d=d: w[d], layer) for d in range(layer.directions)]
        runs = [_scan_direction(w, x, d == 1, unroll) for d, w in enumerate(ways)]
        x = jnp.concatenate(runs, axis=-1)
    return x


def flax_cell(layer: so.RNNWeights, direction: int = 0) -> dict[str, Any]:
    """An LSTM's weights as the parameters of a Linen cell."""
    weights = {}
    for name in "ifgo":
        gate = jax.tree.map(lambda w: w[direction], layer.gate(name))
        weights[f"i{name}"] = {"kernel": gate.w_ih}
        weights[f"h{name}"] = {"kernel": gate.w_hh, "bias": gate.b_ih + gate.b_hh}
    return weights


def _flax_step(x: jax.Array, params: Any) -> jax.Array:
    """One step of Flax's LSTM cell. The state is the input, so that XLA cannot fold it away."""
    from flax import linen

    (layer,) = params
    cell = linen.OptimizedLSTMCell(layer.hidden_size)
    outputs: Any = cell.apply({"params": flax_cell(layer)}, (x[:, 0], x[:, 0]), x[:, 0])
    return outputs[1][:, None]


@dataclasses.dataclass(frozen=True)
class Recurrent:
    name: str
    cell: Any
    layers: int
    steps: int
    batch: int
    inputs: int
    hidden: int
    bidirectional: bool = False
    projection: int = 0
    ragged: bool = False
    resets: bool = False
    members: int = 0
    """Of an ensemble, which runs under `vmap`."""
    time_major: bool = False
    clusters: bool = True
    precision: str = "default"
    peers: tuple[str, ...] = ("cudnn", "scan")
    dtypes: tuple[str, ...] = DTYPES
    """Of the JAX contenders, which are slow to compile. cuDNN runs in all."""
    modes: tuple[str, ...] = MODES

    def describe(self) -> str:
        kind = f"{self.layers} x {'Bi' * self.bidirectional}{self.cell.upper()}"
        return f"{kind}, T={self.steps}, B={self.batch}, I={self.inputs}, H={self.hidden}"

    def _shape(self, width: int) -> tuple[int, ...]:
        return (self.batch, self.steps, *[self.members] * bool(self.members), width)

    def data(self) -> Data:
        init = functools.partial(
            so.init_rnn,
            cell=self.cell,
            input_size=self.inputs,
            hidden_size=self.hidden,
            num_layers=self.layers,
            bidirectional=self.bidirectional,
            proj_size=self.projection,
        )
        keys = jax.random.split(jax.random.key(0), self.members or ())
        params = jax.jit(jax.vmap(init) if self.members else init)(keys)
        width = (1 + self.bidirectional) * (self.projection or self.hidden)
        x, cotangent = normal(1, self._shape(self.inputs)), normal(2, self._shape(width))
        if self.members:
            x, cotangent = (jnp.moveaxis(array, 2, 0) for array in (x, cotangent))
        return Data(x, params, cotangent)

    def _wrap(self, function: Callable, precision: str) -> Callable:
        def run(x: jax.Array, params: Any) -> jax.Array:
            with jax.default_matmul_precision(precision):
                return (jax.vmap(function) if self.members else function)(x, params)

        return run

    def _ours(self, x: jax.Array, params: Any, **options: Any) -> jax.Array:
        rng = np.random.default_rng(0)
        if self.ragged:
            lengths = np.linspace(self.steps // 4, self.steps, self.batch).astype(np.int32)
            options["lengths"] = rng.permutation(lengths)
        if self.resets:
            options["resets"] = rng.random((self.batch, self.steps)) < 0.02
        if "flax" in self.peers:
            options["state"] = x.swapaxes(0, 1), x.swapaxes(0, 1)
        with override(rnn_scope="" if self.clusters else "grid"):
            return getattr(so, self.cell)(params, x, **options)[0]

    def reference(self) -> Callable:
        return self._wrap(functools.partial(self._ours, implementation="xla"), "highest")

    def _cudnn(self, label: Label) -> Torch:
        sizes = self.layers, self.steps, self.batch, self.inputs, self.hidden
        stack = cudnn.Stack(
            label.variant, label.dtype, self.cell, *sizes, 1 + self.bidirectional, self.projection
        )

        def build(params: Any) -> tuple[Callable, list[Any]]:
            function, weights = stack.function(), stack.pack(params)
            return lambda x: function(x, weights), [weights]

        return Torch(label, build, (0, 1), prepare=stack.compile)

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if mode not in self.modes:
            return
        swap = (-3, -2)
        if "cudnn" in self.peers:
            for algorithm in cudnn.ALGORITHMS:
                yield self._cudnn(Label("cudnn", algorithm, dtype, mode))
        if dtype not in self.dtypes:
            return
        ours = self._wrap(functools.partial(self._ours, time_major=self.time_major), self.precision)
        yield Jitted(Label(OURS, "", dtype, mode), ours, swap if self.time_major else None)
        if "scan" in self.peers:
            for unroll in (1, 8):
                scan = self._wrap(functools.partial(_scan, unroll=unroll), self.precision)
                yield Jitted(Label("scan", f"unroll {unroll}", dtype, mode), scan, swap)
        if "flax" in self.peers:
            yield Jitted(Label("flax", "cell", dtype, mode), _flax_step)


MAIN = [
    Recurrent("small", "lstm", 2, 32, 8, 128, 256, bidirectional=True),
    Recurrent("forecast", "lstm", 2, 336, 128, 32, 64),
    Recurrent("rl", "gru", 1, 128, 256, 128, 128),
    Recurrent("stream", "gru", 1, 1000, 1, 256, 256),
    Recurrent("long", "lstm", 1, 2000, 16, 256, 256),
    Recurrent("tanh", "rnn", 1, 500, 32, 512, 512),
    Recurrent("speech", "lstm", 3, 500, 32, 512, 512, bidirectional=True),
    Recurrent("basecall", "lstm", 1, 800, 256, 384, 384),
    Recurrent("wide", "lstm", 1, 1024, 16, 768, 768),
    Recurrent("lm", "lstm", 2, 128, 64, 1024, 1024),
    Recurrent("huge", "lstm", 1, 128, 256, 2048, 2048),
    Recurrent("embed", "lstm", 3, 100, 512, 80, 256),
    Recurrent("separate", "lstm", 1, 200, 800, 128, 128, bidirectional=True),
    Recurrent("agents", "gru", 1, 32, 8192, 64, 128),
    Recurrent("audio", "lstm", 1, 4096, 32, 1, 40),
    Recurrent("words", "lstm", 3, 80, 64, 512, 1200),
]


def _like(name: str, change: str, **changes: Any) -> Recurrent:
    case = next(case for case in MAIN if case.name == name)
    return dataclasses.replace(case, name=f"{name}-{change}", **{"dtypes": DTYPES[:1]} | changes)


def _size(hidden: int, batch: int, steps: int = 256, **options: Any) -> Recurrent:
    sizes = 1, steps, batch, hidden, hidden
    return Recurrent(f"h{hidden}-b{batch}", "lstm", *sizes, dtypes=DTYPES[:1], **options)


OPTIONS = [
    _like("speech", "lengths", ragged=True, peers=()),
    _like("rl", "resets", resets=True, peers=()),
    _like("long", "time-major", time_major=True, peers=("cudnn",)),
    _like("long", "projection", projection=128, peers=("cudnn",)),
    _like("long", "no-clusters", clusters=False, peers=("cudnn",)),
    _like("long", "ten-times", steps=20_000, peers=()),
    *(
        _like(n, "highest", precision="highest", peers=("scan",), dtypes=("float32",))
        for n in ("rl", "long", "speech")
    ),
    Recurrent("ensemble", "gru", 1, 128, 8, 128, 128, members=32, peers=("scan",)),
    Recurrent("one-step", "lstm", 1, 1, 256, 128, 128, peers=("flax",)),
]
SIZES = [
    *(_size(hidden, 16) for hidden in (40, 64, 200, 256, 320, 384, 650, 768)),
    *(_size(256, batch) for batch in (3, 8, 50, 64)),
]
GRID_UNITS = 384, 640, 896, 1024, 1200, 1536, 2048, 3072
GRID_ROWS = 8, 32, 64, 128, 256, 1024
GRID = [
    _size(hidden, batch, 64, peers=("cudnn",), modes=("train",))
    for hidden in GRID_UNITS
    for batch in GRID_ROWS
]
