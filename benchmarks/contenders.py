"""A contender is one way to run a case: a library, a variant of it, a dtype and a mode."""

import dataclasses
import functools
import statistics
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp

OURS = "ours"
DTYPES = ("bfloat16", "float16", "float32")
MODES = ("forward", "train")


@dataclasses.dataclass(frozen=True)
class Label:
    library: str
    variant: str
    dtype: str
    mode: str
    """`"forward"`, or `"train"` for the output and all gradients."""


@dataclasses.dataclass(frozen=True)
class Data:
    """A case's float32 inputs, and the cotangent of its output."""

    x: jax.Array
    weights: Any
    cotangent: jax.Array


@dataclasses.dataclass
class Ready:
    """A contender with its inputs on the device."""

    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    results: Callable[[], list[Any]]
    """The output, then in training the gradients of x and any weights, in our layout."""
    peak_bytes: int | None
    """Of results and scratch space, without the inputs."""
    span_ms: Callable[[], float] | None = None
    """Stands in for the profiler, which may lose the CUDA context on one of PyTorch's graphs."""


class Contender(Protocol):
    label: Label

    def compile(self, data: Data) -> None:
        """Runs beside the other contenders' `compile`, and never beside a timing."""

    def ready(self, data: Data) -> Ready: ...


class Case(Protocol):
    @property
    def name(self) -> str: ...

    def data(self) -> Data: ...

    def reference(self) -> Callable[[jax.Array, Any], jax.Array] | None:
        """The true-float32 function of `(x, weights)`. `None` if results are random."""

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]: ...


def normal(seed: int, shape: Sequence[int], scale: float = 1.0) -> jax.Array:
    return jax.jit(lambda key: scale * jax.random.normal(key, shape))(jax.random.key(seed))


def _swap(x: jax.Array, axes: tuple[int, int] | None) -> jax.Array:
    return x if axes is None else x.swapaxes(*axes)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _inputs(
    dtype: str, swap: tuple[int, int] | None, x: jax.Array, weights: Any, cotangent: jax.Array
) -> tuple[Any, ...]:
    arrays = _swap(x, swap), weights, _swap(cotangent, swap)
    return jax.tree.map(lambda a: a if a.dtype == jnp.int32 else a.astype(dtype), arrays)


@dataclasses.dataclass
class Jitted:
    """`function(x, weights)` under `jit`. It takes and gives data with the axes `swap` swapped."""

    label: Label
    function: Callable[[jax.Array, Any], jax.Array]
    swap: tuple[int, int] | None = None
    compiler_options: dict[str, Any] | None = None

    def _arguments(self, data: Data) -> tuple[Any, ...]:
        return _inputs(self.label.dtype, self.swap, data.x, data.weights, data.cotangent)

    def _step(self, x: jax.Array, weights: Any, cotangent: jax.Array) -> list[jax.Array]:
        if self.label.mode == "forward":
            return [self.function(x, weights)]
        y, pull_back = jax.vjp(self.function, x, weights)
        return jax.tree.leaves((y, pull_back(cotangent.astype(y.dtype))))

    def _compile(self, arguments: tuple[Any, ...], name: str) -> Any:
        def step(*arguments: Any) -> list[jax.Array]:
            return self._step(*arguments)

        step.__name__ = name
        return jax.jit(step, compiler_options=self.compiler_options).lower(*arguments).compile()

    def compile(self, data: Data) -> None:
        """Leaves a failure for `ready` to raise, so that it costs only this contender's row."""
        try:
            self._compiled = self._compile(self._arguments(data), "step")
        except jax.errors.JaxRuntimeError as error:
            self._compiled = error
            # Now and then XLA tunes a peer's product into one that exceeds the shared memory.
            if self.label.library != OURS and not self.compiler_options:
                variant = f"{self.label.variant} without Triton".strip()
                self.label = dataclasses.replace(self.label, variant=variant)
                self.compiler_options = {"xla_gpu_enable_triton_gemm": False}
                self.compile(data)

    def compile_seconds(self, data: Data) -> float:
        """Compiles again under a new name, so only XLA's tuning of its products is remembered."""
        arguments, start = self._arguments(data), time.perf_counter()
        self._compile(arguments, f"step_{uuid.uuid4().hex}")
        return time.perf_counter() - start

    def ready(self, data: Data) -> Ready:
        if isinstance(self._compiled, Exception):
            raise self._compiled
        call = functools.partial(self._compiled, *self._arguments(data))

        def results() -> list[jax.Array]:
            found = call()
            return [_swap(array, self.swap) for array in found[:2]] + found[2:]

        memory: Any = self._compiled.memory_analysis()
        peak = memory.temp_size_in_bytes + memory.output_size_in_bytes
        return Ready(call, jax.block_until_ready, results, peak)


@functools.cache
def torch() -> Any:
    """PyTorch with its fastest settings, imported only if it is among the peers."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    # Or `flatten_parameters` skips bfloat16, and the weights are copied at every call.
    torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
    return torch


def release_torch_memory() -> None:
    """PyTorch would keep what earlier cases used, where JAX cannot have it."""
    if torch.cache_info().currsize:
        torch().cuda.empty_cache()


def to_torch(array: jax.Array, dtype: str) -> Any:
    return torch().from_dlpack(array).to(getattr(torch(), dtype), copy=True)


def captured(function: Callable[[], Any], stream: Any, pool: Any = None) -> tuple[Any, Any]:
    """`function` as a CUDA graph, and its results. It must have run on `stream` before."""
    graph = torch().cuda.CUDAGraph()
    with torch().cuda.stream(stream):
        # By default a CUDA call on one of JAX's threads would fail, and end the capture.
        graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            return graph, function()
        finally:
            graph.capture_end()


def _graph_span_ms(graph: Any) -> float:
    """By events. The GPU spins first, so that it has the whole graph before it starts on it."""
    cuda, spans = torch().cuda, []
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(5):
        cuda._sleep(2_000_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        spans.append(start.elapsed_time(end))
    return statistics.median(spans)


@dataclasses.dataclass
class Torch:
    """`build(weights)` gives a PyTorch function of x, and the tensors that it trains."""

    label: Label
    build: Callable[[Any], tuple[Callable[[Any], Any], list[Any]]]
    swap: tuple[int, int] | None = None
    graph: bool = True
    contiguous: bool = True
    """False keeps our order in memory under the swapped axes."""
    prepare: Callable[[], None] = lambda: None

    def compile(self, data: Data) -> None:
        self.prepare()

    def ready(self, data: Data) -> Ready:
        t, train = torch(), self.label.mode == "train"

        def swap(tensor: Any) -> Any:
            return tensor.transpose(*self.swap) if self.swap and tensor.ndim > 1 else tensor

        x, cotangent = (swap(to_torch(a, self.label.dtype)) for a in (data.x, data.cotangent))
        if self.contiguous:
            x, cotangent = x.contiguous(), cotangent.contiguous()
        function, weights = self.build(data.weights)
        trained = [tensor.requires_grad_(train) for tensor in (x, *weights)]

        def step() -> list[Any]:
            with t.set_grad_enabled(train):
                y = function(x)
            return [y, *t.autograd.grad(y, trained, cotangent.to(y.dtype))] if train else [y]

        stream = t.cuda.Stream()
        t.cuda.synchronize()
        with t.cuda.stream(stream if self.graph else None):
            step()
            t.cuda.reset_peak_memory_stats()
            before = t.cuda.memory_allocated()
            step()
        t.cuda.synchronize()
        peak, call, span = t.cuda.max_memory_allocated() - before, step, None
        if self.graph:
            t.cuda.empty_cache()  # or each contender's stream would keep what its warm-up used
            graph, outputs = captured(step, stream)
            span = functools.partial(_graph_span_ms, graph)

            def call(inputs: Any = step) -> list[Any]:  # `step` keeps the graph's inputs alive
                graph.replay()
                return outputs

        def results() -> list[jax.Array]:
            tensors = [swap(tensor.detach()).contiguous() for tensor in call()[:2]]
            t.cuda.synchronize()
            return [jnp.from_dlpack(tensor) for tensor in tensors]

        return Ready(call, lambda _: t.cuda.synchronize(), results, peak, span)
