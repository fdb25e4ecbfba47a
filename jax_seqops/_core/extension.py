"""Loads the compiled extension, registers its handlers with XLA, and says when they cannot run."""

import functools
import importlib
import importlib.util
import pathlib
from types import ModuleType

import jax

# The first that has PTX's 128-bit atomic loads and stores.
_LEAST_NVRTC = (12, 3)
_NVRTC_FOLDERS = {13: "cu13", 12: "cuda_nvrtc"}


def plugin_major() -> int | None:
    """The CUDA version of JAX's plugin. Like JAX, it takes the newer if both are installed."""
    found = (n for n in _NVRTC_FOLDERS if importlib.util.find_spec(f"jax_cuda{n}_plugin"))
    return next(found, None)


def pip_nvrtc(major: int) -> list[str]:
    """The paths at which pip has installed that version of NVRTC."""
    nvidia = importlib.util.find_spec("nvidia")
    roots = (nvidia and nvidia.submodule_search_locations) or ()
    below = f"{_NVRTC_FOLDERS[major]}/lib/libnvrtc.so.{major}"
    return [str(path) for root in roots if (path := pathlib.Path(root, below)).exists()]


@functools.cache
def _load() -> ModuleType | ImportError:
    try:
        module = importlib.import_module("jax_seqops._kernels")
    except ImportError as error:
        return error
    # The plugin runs only on a driver of its own major version or later, and so does a cubin.
    majors = [major] if (major := plugin_major()) else _NVRTC_FOLDERS
    module.look_for_nvrtc_in([name for n in majors for name in (*pip_nvrtc(n), f"libnvrtc.so.{n}")])
    for name, stages in module.handlers().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return module


def load_failure() -> str | None:
    """Why the extension did not load, or `None` if it did."""
    loaded = _load()
    if isinstance(loaded, ImportError):
        return (
            f"the CUDA kernels of jax_seqops did not load ({loaded}); reinstall the package on "
            "Linux without JAX_SEQOPS_CUDA=OFF, and check that no source checkout shadows it"
        )
    return None


def kernels() -> ModuleType:
    """The extension module. Raises `RuntimeError` if it did not load."""
    loaded = _load()
    if isinstance(loaded, ImportError):
        raise RuntimeError(load_failure()) from loaded
    return loaded


def local_capabilities() -> set[str]:
    """The compute capabilities of this process's CUDA devices, such as "9.0"."""
    try:
        return {device.compute_capability for device in jax.local_devices(backend="cuda")}
    except RuntimeError:
        return set()


def _card_failure(capability: str) -> str | None:
    architecture, least = int(capability.replace(".", "")), kernels().least_architecture
    if architecture < least:
        return (
            f"the kernels need compute capability {least / 10} (Ampere) or later, and a card here "
            f'has {capability}; use a newer card, or pass implementation="xla" to accept plain JAX'
        )
    package = "nvidia-cuda-nvrtc-cu12" if plugin_major() == 12 else "nvidia-cuda-nvrtc"
    advice = f"run pip install -U {package}, or set JAX_SEQOPS_NVRTC to the path of a libnvrtc.so"
    try:
        nvrtc = kernels().nvrtc()
    except RuntimeError as error:
        return f"{error}; {advice}"
    if (nvrtc.major, nvrtc.minor) < _LEAST_NVRTC or architecture not in nvrtc.architectures:
        return (
            f"NVRTC {nvrtc.major}.{nvrtc.minor} is too old for the kernels on a card of compute "
            f"capability {capability}; {advice}"
        )
    return None


@functools.cache
def failure() -> str | None:
    """Why a program for CUDA cannot use the kernels and what to do about it, or `None` if it can.

    Without a CUDA device the program is for another machine, which needs no NVRTC here.
    """
    cards = map(_card_failure, sorted(local_capabilities()))
    return load_failure() or next(filter(None, cards), None)
