"""What the converters share."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_seqops._core import checks
from jax_seqops._rnn.weights import GATES, Cell, Nonlinearity, Params, RNNWeights, check_params


def as_array(name: str, value: Any) -> jax.Array:
    """A float array, from an array or from a PyTorch tensor on any device."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":  # which NumPy lacks
            return jnp.asarray(value.float().numpy()).astype(jnp.bfloat16)
        # A copy, as JAX may keep the memory of a tensor that goes on training.
        value = value.numpy().copy()
    return checks.floats(name, value)


def matrix_shape(name: str, array: jax.Array, axes: Sequence[str]) -> tuple[int, ...]:
    if array.ndim != len(axes) or 0 in array.shape:
        raise ValueError(f"{name} has shape {array.shape}; expected [{', '.join(axes)}]")
    return array.shape


def required_nonlinearity(cell: Cell, nonlinearity: Nonlinearity | None) -> Nonlinearity:
    checks.one_of("cell", cell, tuple(GATES))
    if cell == "rnn" and nonlinearity is None:
        raise ValueError(
            'nonlinearity is None; expected "tanh" or "relu", which a plain RNN\'s arrays '
            "cannot tell"
        )
    checks.one_of(
        "nonlinearity", nonlinearity, ("tanh", "relu") if cell == "rnn" else (None, "tanh")
    )
    return nonlinearity or "tanh"


def require(name: str, value: Any, supported: Sequence[Any], advice: str = "") -> None:
    """Refuses a framework's setting that the converted weights would not follow."""
    if value not in supported:
        expected = " or ".join(map(repr, supported))
        raise ValueError(f"{name} is {value!r}; expected {expected}{advice and f' ({advice})'}")


def refuse_unknown(names: Iterable[str], meaning: str) -> None:
    for name in names:
        raise TypeError(f"{name} is not known, and may change the equations; expected {meaning}")


def agreed(name: str, found: Any, given_name: str, given: Any) -> Any:
    """What the setting `name` says, which the argument `given_name` may only repeat."""
    if given not in (None, found):
        raise ValueError(f"{given_name} is {given!r}; expected {found!r}, as {name} says")
    return found


def reorder(array: jax.Array, order: Sequence[int]) -> jax.Array:
    """Puts part `order[i]` of the last axis in place i."""
    parts = jnp.split(array, len(order), axis=-1)
    return jnp.concatenate([parts[index] for index in order], axis=-1)


def join_directions(directions: Sequence[dict[str, jax.Array]], **static: Any) -> RNNWeights:
    """One layer from each direction's arrays, named as the fields of `RNNWeights`."""
    shapes = [{name: w.shape for name, w in arrays.items()} for arrays in directions]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"the second direction has shapes {shapes[-1]}; expected {shapes[0]}")
    fields: dict[str, Any] = {"w_ih": None}
    fields |= {name: jnp.stack([arrays[name] for arrays in directions]) for name in directions[0]}
    return check_params([RNNWeights(**fields, **static)])[0]


def exportable(params: Any, target: str) -> Params:
    """Refuses what neither PyTorch nor cuDNN can hold."""
    layers = check_params(params)
    for index, layer in enumerate(layers):
        refused = {
            "peepholes": layer.peephole is not None,
            "reset_after=False": not layer.reset_after,
            "its own nonlinearity": layer.nonlinearity != layers[0].nonlinearity,
            "its own projection": (layer.w_proj is None) != (layers[0].w_proj is None),
        }
        for feature in filter(refused.__getitem__, refused):
            raise ValueError(f"params[{index}] has {feature}, which {target} cannot hold")
    return layers


def both_biases(params: Params) -> list[tuple[jax.Array, ...]]:
    """Each layer's two biases, with zeros for a missing one; or none, if no layer has any."""
    biased = any(layer.b_ih is not None or layer.b_hh is not None for layer in params)
    return [
        tuple(jnp.zeros_like(w.w_hh[:, 0]) if b is None else b for b in (w.b_ih, w.b_hh) if biased)
        for w in params
    ]
