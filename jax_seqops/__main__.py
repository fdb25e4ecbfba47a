"""`python -m jax_seqops`: reports on the installation, and checks each op."""

import ctypes
import importlib.metadata
import os
import pathlib
import platform
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_seqops as so
from jax_seqops._core import extension


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _driver() -> int | None:
    """The newest CUDA that the driver supports, as 1000 * major + 10 * minor."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value


def _fault(driver: int | None, plugin: int | None) -> str | None:
    """Why JAX has no CUDA device, and how to mend it, if this machine has a GPU."""
    if driver is None:
        return None
    major = min(driver // 1000, 13)
    if major < 12:
        return f"the NVIDIA driver has CUDA {major}: install driver 525 or later"
    if plugin is None:
        return f'JAX has no CUDA plugin: run pip install "jax[cuda{major}]"'
    if plugin > major:
        return (
            f"JAX's plugin is for CUDA {plugin}, and the driver has {major}: install driver 580 or "
            f'later, or uninstall jax-cuda{plugin}-plugin and run pip install "jax[cuda{major}]"'
        )
    return "JAX sees no GPU: check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"


def _nvrtc() -> str:
    try:
        found = extension.kernels().nvrtc()
    except RuntimeError:
        return "none"
    return f"{found.major}.{found.minor} at {found.path}"


def _cache() -> str:
    advice = "each process will compile its kernels again; set JAX_SEQOPS_CACHE_DIR"
    if not (name := extension.kernels().cache_folder()):
        return f"none, so {advice}"
    folder = pathlib.Path(os.fsdecode(name))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        sizes = [entry.stat().st_size for entry in folder.glob("*.kernel")]
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror}), so {advice}"
    return f"{folder}, {len(sizes)} kernels in {sum(sizes) / 1e6:.1f} MB"


def _ops() -> dict[str, Callable[[jax.Array, Any], jax.Array]]:
    key = jax.random.key(0)

    def recurrent(cell: Any) -> Callable[[jax.Array, Any], jax.Array]:
        return lambda x, i: getattr(so, cell)(so.init_rnn(key, cell, 16, 32), x, implementation=i)[
            0
        ]

    return {cell: recurrent(cell) for cell in ("lstm", "gru", "rnn")} | {
        "ctc_loss": lambda x, i: so.ctc_loss(x, [[1, 2, 2], [3, 4, 5]], implementation=i),
        "conv1d": lambda x, i: so.conv1d(x, jax.random.normal(key, (3, 16, 8)), implementation=i),
        "dropout": lambda x, i: so.dropout(x, 0.5, key, implementation=i),
    }


def _check(op: Callable[[jax.Array, Any], jax.Array], implementation: str | None) -> str:
    """Compares the op's gradient with that of its plain-JAX version."""
    x = np.random.default_rng(0).standard_normal((2, 10, 16), np.float32)
    try:
        found, expected = (
            np.asarray(jax.jit(jax.grad(lambda x, i=i: (op(x, i) ** 2).sum()))(x))
            for i in (implementation, "xla")
        )
    except (RuntimeError, ValueError) as error:
        return f"FAILED: {str(error).splitlines()[0]}"
    distance = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    return "ok" if distance < 1e-2 else f"FAILED: the relative error is {distance:.2g}"


def main() -> int:
    driver, plugin, loaded = _driver(), extension.plugin_major(), not extension.load_failure()
    cards = ", ".join(sorted(extension.local_capabilities()))
    fault = extension.failure() if cards else _fault(driver, plugin)
    uses_kernels = cards and not fault
    print(f"jax_seqops {_version('jax-seqops') or 'from source'}")
    print(f"jax {jax.__version__}, Python {platform.python_version()}")
    print(f"CUDA plugin: {f'CUDA {plugin}' if plugin else 'none'}")
    print(f"NVIDIA driver: {f'CUDA {driver // 1000}.{driver % 1000 // 10}' if driver else 'none'}")
    print(f"devices: {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"compute capability: {cards or 'none'}")
    print(f"kernels: {'loaded' if loaded else 'not loaded'}")
    if loaded:
        print(f"NVRTC: {_nvrtc()}")
        print(f"kernel cache: {_cache()}")
    print(f"ops run as: {'CUDA kernels' if uses_kernels else 'plain JAX'}")
    if fault:
        print(f"PROBLEM: {fault}")
        return 1
    verdicts = {name: _check(op, "cuda" if uses_kernels else None) for name, op in _ops().items()}
    for name, verdict in verdicts.items():
        print(f"{name}: {verdict}")
    return int(any(verdict != "ok" for verdict in verdicts.values()))


if __name__ == "__main__":
    raise SystemExit(main())
