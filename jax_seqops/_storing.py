"""What `jax.export` and `flax.serialization` need to store our programs and weights."""

import dataclasses
import importlib.abc
import importlib.util
import json
import sys
from types import ModuleType
from typing import Any

import jax
import numpy as np

from jax_seqops._core import extension
from jax_seqops._decode.api import Hypotheses
from jax_seqops._decode.model import LanguageModel
from jax_seqops._decode.tables import Tables
from jax_seqops._rnn.weights import RNNWeights

_FLAX = "flax.serialization"


def export_checks() -> tuple[jax.export.DisabledSafetyCheck, ...]:
    """The `disabled_checks` with which `jax.export.export` allows all our custom calls.

    Example:
      >>> function = jax.jit(lambda x: so.conv1d(x, jnp.ones((3, 4, 8))))
      >>> allowed = so.export_checks()
      >>> export = jax.export.export(function, platforms=["cuda"], disabled_checks=allowed)
      >>> stored = export(jnp.ones((2, 10, 4))).serialize()
    """
    names = () if extension.load_failure() else extension.kernels().handlers()
    return tuple(map(jax.export.DisabledSafetyCheck.custom_call, names))


def _to_state_dict(layer: RNNWeights) -> dict[str, Any]:
    """Other equations show as an empty entry, so that the weights load under no others."""
    marks = {"relu": layer.nonlinearity == "relu", "reset_before": not layer.reset_after}
    to_state_dict = sys.modules[_FLAX].to_state_dict
    arrays = {name: to_state_dict(array) for name, array in layer.arrays().items()}
    return arrays | {name: {} for name, is_set in marks.items() if is_set}


def _from_state_dict(layer: RNNWeights, state: dict[str, Any]) -> RNNWeights:
    found, expected = (
        jax.tree.map(np.shape, entries) for entries in (state, _to_state_dict(layer))
    )
    if found != expected:
        raise ValueError(f"the stored layer has {found}; expected {expected}, as the target has")
    restore = sys.modules[_FLAX].from_state_dict
    arrays = {name: restore(array, state[name], name) for name, array in layer.arrays().items()}
    return dataclasses.replace(layer, **arrays)


def _register_with_flax(serialization: ModuleType) -> None:
    serialization.register_serialization_state(RNNWeights, _to_state_dict, _from_state_dict)


class _WhenFlaxLoads(importlib.abc.MetaPathFinder):
    """Flax is optional and slow to import, so this waits for the program to import it."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != _FLAX:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            _register_with_flax(module)

        spec.loader.exec_module = execute_and_register
        return spec


for _node in (RNNWeights, LanguageModel):
    jax.export.register_pytree_node_serialization(
        _node,
        serialized_name=f"jax_seqops.{_node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda text: tuple(json.loads(bytes(text))),
    )
jax.export.register_namedtuple_serialization(Hypotheses, serialized_name="jax_seqops.Hypotheses")
jax.export.register_namedtuple_serialization(Tables, serialized_name="jax_seqops.Tables")
if _FLAX in sys.modules:
    _register_with_flax(sys.modules[_FLAX])
else:
    sys.meta_path.insert(0, _WhenFlaxLoads())
