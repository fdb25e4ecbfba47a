"""Finds a recurrent module in a PyTorch checkpoint, and works out its weights.

Pruning, weight norm and weight drop store a weight under other names, from which PyTorch computes
it at every call. A key that nothing here reads is refused, as the module would not be the same.
"""

import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks, numerics
from jax_seqops._interop import common

WEIGHT = re.compile(
    r"(?P<kind>weight_ih|weight_hh|weight_hr|bias_ih|bias_hh)(?:_l(?P<layer>\d+)(?P<reverse>_reverse)?)?"
)
_KEY = re.compile(
    rf"(?P<path>.*?)(?:parametrizations\.)?(?P<weight>{WEIGHT.pattern})"
    r"(?:_orig|_mask|_raw|_g|_v|\.original\d*)*"
)
_NESTS = ("state_dict", "model_state_dict")
# Weight drop may wrap the module, and keep the weights that it trains beside it.
_WRAPPED = "module."


def _unwrap(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    nests = [name for name in _NESTS if isinstance(checkpoint.get(name), Mapping)]
    if not nests or any(_KEY.fullmatch(str(key)) for key in checkpoint):
        return checkpoint
    if len(nests) > 1:
        raise ValueError(f"state_dict holds both of {nests}; expected one of them to be passed")
    return _unwrap(checkpoint[nests[0]])


def _inside_wrapper(key: str, paths: set[str]) -> str:
    match = _KEY.fullmatch(key)
    if match and key.endswith("_raw") and match["path"] + _WRAPPED in paths:
        return match["path"] + _WRAPPED + key.removeprefix(match["path"])
    return key


def _choose(paths: set[str], prefix: str) -> str:
    """The one path that is, or else ends with, `prefix`."""
    wanted = f"{prefix.removesuffix('.')}." if prefix else ""
    fitting = [path for path in paths if path in (prefix, wanted)]
    for end in (wanted, wanted + _WRAPPED):
        fitting = fitting or [p for p in paths if not prefix or f".{p}".endswith(f".{end}")]
    if len(fitting) != 1:
        raise ValueError(f"prefix is {prefix!r}; expected one of {sorted(fitting or paths)}")
    return fitting[0]


class Module:
    """The recurrent module that `prefix` names. `weights` are its weights' plain names."""

    def __init__(self, checkpoint: Mapping[str, Any], prefix: str) -> None:
        def paths(keys: Any) -> set[str]:
            return {match["path"] for match in map(_KEY.fullmatch, keys) if match}

        given = {str(key): value for key, value in _unwrap(checkpoint).items()}
        if not (found := paths(given)):
            nested = [key for key, value in given.items() if isinstance(value, Mapping)]
            raise ValueError(
                "state_dict has no recurrent weights; expected keys such as weight_ih_l0"
                + (f" (they may lie in one of its entries {nested})" if nested else "")
            )
        given = {_inside_wrapper(key, found): value for key, value in given.items()}
        self.path = _choose(paths(given), prefix)
        self._values = {
            key.removeprefix(self.path): value
            for key, value in given.items()
            if key.startswith(self.path)
        }
        self._unread = {key for key, value in self._values.items() if hasattr(value, "shape")}
        matches = filter(None, map(_KEY.fullmatch, self._values))
        self.weights = {match["weight"] for match in matches if not match["path"]}

    def read(self, name: str) -> jax.Array:
        """The weight as the module computes with it. A stored copy may be stale, and loses."""
        self._unread.discard(name)
        norm = f"parametrizations.{name}.original"
        if self._has(f"{name}_mask"):
            weight, mask = self.read(f"{name}_orig"), self.read(f"{name}_mask")
            checks.shape(f"{self.path}{name}_mask", mask, weight.shape, "that of its weight")
            return weight * mask.astype(weight.dtype)
        if self._has(f"{name}_g"):
            return self._weight_norm(f"{name}_g", f"{name}_v")
        if self._has(f"{norm}1"):
            return self._weight_norm(f"{norm}0", f"{norm}1")
        if self._has(f"{name}_raw"):
            return self.read(f"{name}_raw")
        if name not in self._values:
            others = sorted(self.path + key for key in self._unread if name in key)
            raise ValueError(
                f"state_dict has no {self.path + name!r}; expected it, as it is or under pruning, "
                "weight norm or weight drop" + (f", but found {others}" if others else "")
            )
        return common.as_array(self.path + name, self._values[name])

    def refuse_unread(self, is_cell: bool) -> None:
        # A cell of someone's own often has a norm as a submodule. But keys with a dot beside a
        # whole `nn.LSTM` without a path are more likely the rest of a model, merged into one dict.
        beside = {key for key in self._unread if "." in key and not (self.path or is_cell)}
        beside = {key for key in beside if not key.startswith("parametrizations.")}
        if unread := sorted(self.path + key for key in self._unread - beside):
            raise ValueError(
                f"state_dict has {unread} in the recurrent module; expected only PyTorch's own "
                "weights (remove any key that plays no part in the recurrence)"
            )
        if beside:
            warnings.warn(f"from_torch leaves out {sorted(beside)}", stacklevel=3)

    def _has(self, name: str) -> bool:
        return name in self._values or f"{name}_mask" in self._values

    def _weight_norm(self, length_name: str, direction_name: str) -> jax.Array:
        length, direction = self.read(length_name), self.read(direction_name)
        sizes = length.shape or (1,) * direction.ndim
        kept = [axis for axis, size in enumerate(sizes) if size != 1]
        if len(sizes) != direction.ndim or [sizes[a] for a in kept] != [
            direction.shape[a] for a in kept[:1]
        ]:
            raise ValueError(
                f"{self.path}{length_name} has shape {length.shape}; expected that of a weight "
                f"norm of {direction.shape}"
            )
        wide = direction.astype(numerics.sum_dtype(direction.dtype))
        others = [axis for axis in range(wide.ndim) if axis not in kept]
        norm = jnp.sqrt(jnp.sum(wide**2, others, keepdims=True))
        return (wide * length.astype(wide.dtype).reshape(sizes) / norm).astype(direction.dtype)
