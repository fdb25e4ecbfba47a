"""Wall time, and the span of a call's kernels from the profiler."""

import bisect
import collections
import functools
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
from jaxlib import _profiler

from benchmarks.contenders import Ready, normal

# A run is long enough that the wait at its end, up to a millisecond, counts for little.
_REPEATS, _REPEAT_SECONDS, _PROFILED_CALLS = 3, 0.03, 5


def _seconds_per_call(ready: Ready, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        result = ready.call()
    ready.wait(result)
    return (time.perf_counter() - start) / calls


def wall_ms(ready: Ready) -> float:
    """The median over several runs of back-to-back calls, or one call if that is as long."""
    _seconds_per_call(ready, 1)
    if (once := _seconds_per_call(ready, 1)) > _REPEATS * _REPEAT_SECONDS:
        return 1e3 * once
    calls = max(1, round(_REPEAT_SECONDS / once))
    return 1e3 * statistics.median(_seconds_per_call(ready, calls) for _ in range(_REPEATS))


@functools.cache
def ceilings() -> dict[str, float]:
    """The card's bandwidth in a large copy, and its rate in a large bfloat16 product."""
    size = 8192
    x = normal(0, (4, size, size))
    matrix = x[0].astype("bfloat16")

    def per_second(function: Any, array: jax.Array) -> float:
        call = functools.partial(jax.jit(function), array)
        return 1e3 / wall_ms(Ready(call, jax.block_until_ready, list, None))

    return {
        "bytes_per_second": 2 * x.nbytes * per_second(lambda x: -x, x),
        "flops_per_second": 2 * size**3 * per_second(lambda x: x @ x, matrix),
    }


def _span_ms(events: Sequence[Any]) -> float:
    """From the first start to the last end, of `events` that are sorted by their start."""
    return (max(event.end_ns for event in events) - events[0].start_ns) / 1e6


def profile(contenders: Sequence[Ready]) -> list[tuple[float, dict[str, float]]]:
    """Each contender's median span on the GPU, and the mean time of each of its kernels.

    JAX's profiler records all the kernels of the process, PyTorch's too.
    """
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.host_tracer_level = 0, 1
    options.enable_hlo_proto = False
    # `jax.profiler.trace` would spend seconds on writing files.
    session = _profiler.ProfilerSession(options)
    try:
        for index, ready in enumerate(contenders):
            ready.wait(ready.call())
            for _ in range(_PROFILED_CALLS):
                time.sleep(5e-4)
                with jax.profiler.TraceAnnotation(f"contender {index}"):
                    time.sleep(5e-4)  # margins for the offset between the two clocks
                    ready.wait(ready.call())
                    time.sleep(5e-4)
    finally:
        recorded = session.stop_and_get_profile_data()

    kernels, windows = [], collections.defaultdict(list)
    for plane in recorded.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                kernels += line.events
            elif plane.name.startswith("/host"):
                for event in line.events:
                    windows[event.name].append((event.start_ns, event.end_ns))
    kernels.sort(key=lambda event: event.start_ns)
    starts = [event.start_ns for event in kernels]

    def summary(index: int) -> tuple[float, dict[str, float]]:
        calls = [
            kernels[bisect.bisect(starts, start) : bisect.bisect(starts, end)]
            for start, end in windows[f"contender {index}"]
        ]
        if not all(calls):
            raise RuntimeError("the profiler saw no kernel during a call")
        by_name: dict[str, float] = collections.defaultdict(float)
        for event in (event for call in calls for event in call):
            by_name[event.name] += event.duration_ns / 1e6 / len(calls)
        return statistics.median(map(_span_ms, calls)), by_name

    return [summary(index) for index in range(len(contenders))]
