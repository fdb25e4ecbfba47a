import contextlib
import gc
import os
import pathlib

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault(
    "JAX_SEQOPS_CACHE_DIR", str(pathlib.Path(__file__).parents[1] / "build/kernels")
)
# Compiling and tuning XLA's own products would take most of the suite's time on a GPU.
os.environ["XLA_FLAGS"] = (
    f"--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false {os.getenv('XLA_FLAGS', '')}"
)

import jax
import pytest

# Tracing makes many short-lived objects, and collecting them often would slow the suite.
gc.set_threshold(200_000)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

from scan_on_host import on_host  # noqa: E402

from jax_seqops._core import extension, overrides  # noqa: E402


def has_gpu():
    return jax.default_backend() == "gpu"


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--exhaustive", action="store_true", help="add the cases that CI leaves out")


def pytest_configure(config):
    # On a CPU, optimising takes longer than the small programs of the tests run.
    jax.config.update("jax_disable_most_optimizations", not has_gpu())
    config.addinivalue_line("markers", "gpu: runs the CUDA kernels")
    config.addinivalue_line("markers", "exhaustive: a slow near-repeat of another case")


def pytest_generate_tests(metafunc):
    if "implementation" in metafunc.fixturenames:
        # Off a GPU, None takes the kernels' route through the primitives, with references inside.
        others = ["xla"] if has_gpu() else ["xla", None]
        metafunc.parametrize(
            "implementation", [*others, pytest.param("cuda", marks=pytest.mark.gpu)]
        )
    if "primitives" in metafunc.fixturenames:
        metafunc.parametrize(
            "primitives", [None, pytest.param("cuda", marks=pytest.mark.gpu)][has_gpu() :]
        )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu, but JAX sees no GPU")
        pytest.skip("needs a GPU")
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")


@pytest.fixture(autouse=True)
def poisoned_results():
    """Results and workspaces start as NaN, so that an unwritten element fails its test."""
    with overrides.override(
        poison=True, scan_fuses=True, delays=bool(os.getenv("JAX_SEQOPS_DELAYS"))
    ):
        yield


@pytest.fixture(autouse=True, scope="session")
def programs_compile_once(tmp_path_factory):
    """Compiling takes most of the time on a CPU, and many tests share a program."""
    if not has_gpu():
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


@pytest.fixture(autouse=True, scope="module")
def bounded_caches():
    yield
    jax.clear_caches()


@pytest.fixture
def other_frameworks_settings():
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision("highest"),
    ):
        yield


@pytest.fixture
def generated():
    """Makes "cuda" run `so.scan`'s generated code on any machine."""
    with contextlib.nullcontext() if has_gpu() else on_host():
        yield "cuda"


@pytest.fixture
def hopper():
    if extension.local_capabilities() != {"9.0"}:
        pytest.skip("needs a Hopper card")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")
