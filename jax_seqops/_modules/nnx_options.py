"""Lets an NNX module's options be read and set as its attributes."""

import dataclasses
import inspect
from typing import Any, ClassVar

from flax import nnx


class WithOptions(nnx.Module):
    """Setting an argument of the constructor takes effect, or else raises."""

    options: Any
    """A frozen dataclass."""
    _own_attributes: ClassVar = {"deterministic", "mask", "promote_dtype", "rngs"}
    _weights_shape: ClassVar = {"feature_group_count", "kernel_size", "transpose_kernel"}

    def _checked(self, options: Any) -> Any:
        return options.checked()

    def _is_option(self, name: str) -> bool:
        is_field = name in getattr(vars(self).get("options"), "__dataclass_fields__", ())
        return is_field and self._is_argument(name)

    def _is_argument(self, name: str) -> bool:
        constructors = (vars(base).get("__init__") for base in type(self).__mro__)
        ours = next(f for f in constructors if f and f.__module__.startswith("jax_seqops."))
        return name in inspect.signature(ours).parameters

    def __getattr__(self, name: str) -> Any:
        if self._is_option(name):
            return getattr(self.options, name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_option(name) and name not in self._weights_shape:
            self.options = self._checked(dataclasses.replace(self.options, **{name: value}))
            return
        # A user's subclass may keep what it was built with.
        is_built = "options" in vars(self) and type(self).__module__.startswith("jax_seqops.")
        if is_built and name not in self._own_attributes and self._is_argument(name):
            raise AttributeError(f"{name} went into the weights; expected it in a new module")
        super().__setattr__(name, value)
