"""`python -m jax_seqops`: reports on the installation, and checks each op."""

import ctypes
import importlib.metadata
import platform
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_seqops as so
from jax_seqops._core import extension

_LEAST_DRIVER, _LEAST_CAPABILITY = 13_000, 8.0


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


def _fault(
    driver: int | None, plugin: str | None, capability: float | None, failure: str | None
) -> str | None:
    """What keeps this machine's GPU from running the kernels, and how to mend it."""
    if driver is None:
        return None
    if driver < _LEAST_DRIVER:
        return f"the NVIDIA driver has CUDA {driver // 1000}, not 13: install driver 580 or later"
    if capability is None and plugin is None:
        return 'JAX has no CUDA plugin: run pip install "jax[cuda13]"'
    if capability is None:
        return "JAX sees no GPU: check nvidia-smi, CUDA_VISIBLE_DEVICES and JAX_PLATFORMS"
    if capability < _LEAST_CAPABILITY:
        return (
            f"the card has compute capability {capability}, and the kernels need 8.0: "
            'pass implementation="xla", or reinstall with JAX_SEQOPS_CUDA=OFF'
        )
    return failure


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
    driver, plugin, failure = _driver(), _version("jax-cuda13-plugin"), extension.load_failure()
    device = jax.devices()[0]
    on_cuda = "cuda" in device.client.platform_version.lower()
    fault = _fault(driver, plugin, float(device.compute_capability) if on_cuda else None, failure)
    uses_kernels = on_cuda and not fault
    print(f"jax_seqops {_version('jax-seqops') or 'from source'}")
    print(f"jax {jax.__version__}, Python {platform.python_version()}")
    print(f"CUDA plugin: {plugin or 'none'}")
    print(f"NVIDIA driver: {f'CUDA {driver // 1000}.{driver % 1000 // 10}' if driver else 'none'}")
    print(f"devices: {jax.device_count()} x {device.device_kind}")
    print(f"kernels: {'not loaded' if failure else 'loaded'}")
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
