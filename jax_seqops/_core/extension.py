"""Loads the compiled kernels and registers them with XLA."""

import functools
import importlib
from types import ModuleType

import jax


@functools.cache
def _load() -> ModuleType | ImportError:
    try:
        module = importlib.import_module("jax_seqops._kernels")
    except ImportError as error:
        return error
    for name, handler in module.handlers().items():
        jax.ffi.register_ffi_target(name, handler, platform="CUDA")
        jax.ffi.register_ffi_target_as_batch_partitionable(name)
    return module


def load_failure() -> str | None:
    """Why the kernels cannot be used, or `None` if they can."""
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
