"""The cache of compiled kernels, and first calls. Each test starts with an empty folder."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernel_lists import compile_in_a_process, dropout, kernels_of
from processes import run

from jax_seqops._core import extension

MODEL = """
import jax, jax.numpy as jnp, numpy as np, jax_seqops as so

weights = np.random.default_rng(0).uniform(-0.3, 0.3, (2, 1, 16, 48)).astype(np.float32)
params = (so.RNNWeights(w_ih=weights[0], w_hh=weights[1], cell="gru"),)

def gradient(x, implementation="cuda", rows=3):
    def loss(x):
        x = so.dropout(x[:rows], 0.25, jax.random.key(0), implementation=implementation)
        return (so.gru(params, x, precision="highest", implementation=implementation)[0] ** 2).sum()
    return jax.grad(loss)(x)

def check(function, steps=7):
    x = np.sin(np.arange(9 * steps * 16, dtype=np.float32)).reshape(9, steps, 16)
    found, expected = (np.asarray(jax.jit(lambda x: function(x, i))(x)) for i in ("cuda", "xla"))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    return found.tobytes().hex()
"""


def train(folder, code="print(check(gradient))", **environment):
    return run("-c", MODEL + code, JAX_SEQOPS_CACHE_DIR=folder, **environment)


def compile_only(folder, **environment):
    compiled = compile_in_a_process(
        some_kernels(), "h100", JAX_SEQOPS_CACHE_DIR=folder, **environment
    )
    return [digest for digest, _ in compiled]


@functools.cache
def some_kernels():
    return sorted(kernels_of(*dropout()) | kernels_of(*dropout("float32")))


@pytest.fixture(params=[compile_only, pytest.param(train, marks=pytest.mark.gpu)])
def job(request):
    """Uses a cache folder in a fresh process, and returns what it got."""
    some_kernels()
    return request.param


def entries(folder):
    return {path: path.stat().st_ino for path in sorted(folder.iterdir())}


def test_eight_processes_fill_one_cache(job, tmp_path):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(job, [tmp_path] * 8))
    filled = entries(tmp_path)
    assert filled and all(path.suffix == ".kernel" for path in filled)
    assert results == [job(tmp_path)] * 8 and entries(tmp_path) == filled


def test_damaged_entries_are_compiled_again(job, tmp_path):
    expected = job(tmp_path)
    whole = {path: path.read_bytes() for path in entries(tmp_path)}
    damages = [
        lambda entry: next(other for other in whole.values() if other != entry),
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry[:-2000] + bytes([entry[-2000] ^ 1]) + entry[-1999:],
    ]
    assert len(whole) >= len(damages)
    for index, (path, entry) in enumerate(whole.items()):
        path.write_bytes(damages[index % len(damages)](entry))
    damaged = entries(tmp_path)
    assert job(tmp_path) == expected
    assert all(entries(tmp_path)[path] != inode for path, inode in damaged.items())


def test_a_folder_that_cannot_be_written(job, tmp_path):
    # Permissions would not stop root.
    (tmp_path / "file").touch()
    assert job(tmp_path / "file/cache") == job(tmp_path / "cache")


def test_the_folder_is_the_users_own(tmp_path):
    compile_only("", XDG_CACHE_HOME=tmp_path / "xdg", HOME=tmp_path)
    compile_only("", XDG_CACHE_HOME="", HOME=tmp_path)
    assert entries(tmp_path / "xdg/jax_seqops") and entries(tmp_path / ".cache/jax_seqops")


def test_each_nvrtc_has_its_own_entries(tmp_path):
    if not all(libraries := [extension.pip_nvrtc(major) for major in (12, 13)]):
        pytest.skip("needs NVRTC 12 and 13, from the `test` extra")
    for library, *_ in libraries:
        compile_only(tmp_path, JAX_SEQOPS_NVRTC=library)
    assert len(entries(tmp_path)) == 2 * len(some_kernels())


@pytest.mark.gpu
def test_a_first_call_inside_a_captured_loop(tmp_path):
    code = """
check(lambda x, i: jax.lax.while_loop(
    lambda carry: carry[0] < 3 + (x[0, 0, 0] > 5),
    lambda carry: (carry[0] + 1, carry[1] - 0.1 * gradient(carry[1], i)),
    (0, x),
)[1])
"""
    flags = [
        "--xla_gpu_enable_command_buffer=FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE",
        "--xla_gpu_graph_min_graph_size=1",
        os.environ["XLA_FLAGS"],
    ]
    train(tmp_path, code, XLA_FLAGS=" ".join(flags))
    assert entries(tmp_path)


@pytest.mark.gpu
def test_kernels_are_loaded_before_anything_runs(tmp_path):
    code = "check(lambda x, i: jax.lax.cond(x[0, 0, 0] > 5, lambda: gradient(x, i), lambda: x))"
    train(tmp_path, code)
    without_running = entries(tmp_path)
    train(tmp_path, "check(gradient); check(gradient, steps=300)")
    assert entries(tmp_path) == without_running


@pytest.mark.gpu
def test_first_calls_from_several_threads(tmp_path):
    code = """
import threading
from concurrent.futures import ThreadPoolExecutor
x, rows = np.cos(np.arange(9 * 7 * 16, dtype=np.float32)).reshape(9, 7, 16), [3, 3, 3, 9, 9, 1]
steps = [jax.jit(lambda x, n=n: gradient(x, rows=n)).lower(x).compile() for n in rows]
start = threading.Barrier(len(steps))
with ThreadPoolExecutor(len(steps)) as pool:
    results = list(pool.map(lambda step: (start.wait(), np.asarray(step(x)))[1], steps))
expected = jax.jit(lambda x: {n: gradient(x, "xla", n) for n in set(rows)})(x)
for n, found in zip(rows, results):
    np.testing.assert_allclose(found, expected[n], atol=1e-4)
"""
    train(tmp_path, code)
    assert entries(tmp_path)


def test_jaxs_persistent_cache_serves_a_second_process(tmp_path):
    code = f"""
import jax, jax_seqops as so
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
jax.monitoring.register_event_listener(lambda event, **_: print(event))

def loss(x):
    x = so.dropout(so.conv1d(x, jax.numpy.ones((2, 4, 4))), 0.5, jax.random.key(0))
    return so.ctc_loss(so.gru(so.init_rnn(jax.random.key(0), "gru", 4, 8), x)[0], [1, 2])

print(jax.jit(jax.grad(loss))(jax.numpy.ones((6, 4))).sum())
"""
    first, second = run("-c", code), run("-c", code)
    assert "cache_misses" in first and "cache_misses" not in second and "cache_hits" in second
    assert first.split()[-1] == second.split()[-1]
