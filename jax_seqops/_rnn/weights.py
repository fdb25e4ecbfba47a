"""The weights of recurrent layers: their container, its checks, and initialisation."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_seqops._core import checks

type Cell = Literal["lstm", "gru", "rnn"]
type Nonlinearity = Literal["tanh", "relu"]
type Params = tuple[RNNWeights, ...]
type State = jax.Array | tuple[jax.Array, jax.Array]

GATES = {"lstm": ("i", "f", "g", "o"), "gru": ("r", "z", "n"), "rnn": ("h",)}
ARRAY_FIELDS = ("w_ih", "w_hh", "b_ih", "b_hh", "w_proj", "peephole")


class GateWeights(NamedTuple):
    """One gate's share of a layer: `w_ih [D, I, H]`, `w_hh [D, H, H]` and biases `[D, H]`."""

    w_ih: jax.Array | None
    w_hh: jax.Array
    b_ih: jax.Array | None
    b_hh: jax.Array | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RNNWeights:
    """One layer's weights, a pytree. With D directions and n gates:

    Attributes:
      w_ih: `[D, I, n*H]`, or `None` to add the input, of width H, to every gate.
      w_hh: `[D, H, n*H]`, or `[D, P, n*H]` with a projection.
      b_ih: `[D, n*H]` or `None`.
      b_hh: `[D, n*H]` or `None`.
      w_proj: an LSTM's projection `[D, H, P]`, or `None`.
      peephole: an LSTM's peepholes `[D, 3, H]` for gates i, f and o, or `None`.
      cell: `"lstm"` (gates i, f, g, o), `"gru"` (r, z, n) or `"rnn"` (h).
      nonlinearity: a plain RNN's, `"tanh"` or `"relu"`.
      reset_after: whether a GRU applies its reset gate after the product, as cuDNN does.

    Example:
      >>> (layer,) = so.init_rnn(jax.random.key(0), "lstm", 8, 16)
      >>> layer.gate("f").w_hh.shape
      (1, 16, 16)
    """

    w_ih: jax.Array | None
    w_hh: jax.Array
    b_ih: jax.Array | None = None
    b_hh: jax.Array | None = None
    w_proj: jax.Array | None = None
    peephole: jax.Array | None = None
    _: dataclasses.KW_ONLY
    cell: Cell = dataclasses.field(metadata={"static": True})
    nonlinearity: Nonlinearity = dataclasses.field(default="tanh", metadata={"static": True})
    reset_after: bool = dataclasses.field(default=True, metadata={"static": True})

    @property
    def directions(self) -> int:
        return self.w_hh.shape[-3]

    @property
    def hidden_size(self) -> int:
        return self.w_hh.shape[-1] // len(GATES[self.cell])

    @property
    def input_size(self) -> int:
        return self.hidden_size if self.w_ih is None else self.w_ih.shape[-2]

    @property
    def output_size(self) -> int:
        """The width of `h`, and of one direction of `y`."""
        return self.w_hh.shape[-2]

    def arrays(self) -> dict[str, jax.Array]:
        """The arrays that the layer has, by their names."""
        return {name: x for name in ARRAY_FIELDS if (x := getattr(self, name)) is not None}

    def gate(self, name: str) -> GateWeights:
        """The matrices and biases of the gate called `name`."""
        checks.one_of("name", name, GATES[self.cell])
        start = GATES[self.cell].index(name) * self.hidden_size
        parts = GateWeights(self.w_ih, self.w_hh, self.b_ih, self.b_hh)
        return jax.tree.map(lambda w: w[..., start : start + self.hidden_size], parts)


def _check_equations(cell: Any, nonlinearity: Any, reset_after: Any, prefix: str = "") -> None:
    checks.one_of(f"{prefix}cell", cell, tuple(GATES))
    checks.one_of(f"{prefix}nonlinearity", nonlinearity, ("tanh", "relu"))
    if cell != "rnn" and nonlinearity != "tanh":
        raise ValueError(f'{prefix}nonlinearity is {nonlinearity!r}; expected "tanh" for {cell}')
    if not checks.flag(f"{prefix}reset_after", reset_after) and cell != "gru":
        raise ValueError(f"{prefix}reset_after is False; expected True for {cell}")


def _check_layer(name: str, layer: Any) -> RNNWeights:
    if not isinstance(layer, RNNWeights):
        raise TypeError(f"{name} is a {type(layer).__name__}; expected RNNWeights")
    _check_equations(layer.cell, layer.nonlinearity, layer.reset_after, f"{name}.")
    arrays: dict[str, Any] = {
        field: checks.floats(f"{name}.{field}", getattr(layer, field))
        for field in ARRAY_FIELDS
        if getattr(layer, field) is not None or field == "w_hh"
    }
    layer = dataclasses.replace(layer, **arrays)
    gates, found = len(GATES[layer.cell]), layer.w_hh.shape
    if len(found) != 3 or found[0] not in (1, 2) or found[2] % gates or 0 in found:
        raise ValueError(
            f"{name}.w_hh has shape {found}; expected [D, H, {gates}*H] with D of 1 or 2"
        )
    for field in ("w_proj", "peephole"):
        if field in arrays and layer.cell != "lstm":
            raise ValueError(f"{name}.{field} is set for {layer.cell}; expected it only for lstm")
    d, h = layer.directions, layer.hidden_size
    p = layer.output_size if layer.w_proj is not None else h
    i = layer.input_size if layer.w_ih is not None and layer.w_ih.ndim > 1 else h
    expected = {
        "w_ih": ((d, i, gates * h), f"[D, I, {gates}*H]"),
        "w_hh": ((d, p, gates * h), f"[D, H, {gates}*H]"),
        "b_ih": ((d, gates * h), f"[D, {gates}*H]"),
        "b_hh": ((d, gates * h), f"[D, {gates}*H]"),
        "w_proj": ((d, h, p), "[D, H, P]"),
        "peephole": ((d, 3, h), "[D, 3, H]"),
    }
    for field, array in arrays.items():
        checks.shape(f"{name}.{field}", array, *expected[field])
    return layer


def check_params(params: Any, cell: Cell | None = None) -> Params:
    """`params` as a tuple of layers that hold JAX arrays and fit each other."""
    if not isinstance(params, Sequence) or not params:
        raise TypeError(
            f"params is a {type(params).__name__} without layers; "
            "expected a tuple of RNNWeights, one per layer"
        )
    layers = tuple(_check_layer(f"params[{i}]", layer) for i, layer in enumerate(params))
    first = layers[0]
    for i, layer in enumerate(layers):
        if layer.cell != (cell or first.cell):
            raise ValueError(f"params[{i}].cell is {layer.cell!r}; expected {cell or first.cell!r}")
        if layer.w_hh.shape != first.w_hh.shape:
            raise ValueError(
                f"params[{i}].w_hh has shape {layer.w_hh.shape}; expected {first.w_hh.shape}, as "
                "the layers of one call share a state array (call the others separately)"
            )
        if i and layer.input_size != first.directions * first.output_size:
            raise ValueError(
                f"params[{i}] takes {layer.input_size} inputs; expected "
                f"{first.directions * first.output_size}, the width of the layer before"
            )
    return layers


def layer_shapes(
    cell: Cell,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    proj_size: int = 0,
    skip_input: bool = False,
    nonlinearity: Nonlinearity = "tanh",
    reset_after: bool = True,
) -> list[dict[str, tuple[int, ...]]]:
    """Checks the options of `init_rnn`, and gives the shape of each array of each layer."""
    _check_equations(cell, nonlinearity, reset_after)
    input_size = checks.integer("input_size", input_size, 1)
    h = checks.integer("hidden_size", hidden_size, 1)
    p = checks.integer("proj_size", proj_size, 0) or h
    d = 2 if checks.flag("bidirectional", bidirectional) else 1
    if proj_size and cell != "lstm":
        raise ValueError(f"proj_size is {proj_size}; expected 0 for {cell}")
    if checks.flag("skip_input", skip_input) and input_size != h:
        raise ValueError(f"input_size is {input_size}; expected hidden_size, {h}, with skip_input")
    width = len(GATES[cell]) * h
    layers = []
    for index in range(checks.integer("num_layers", num_layers, 1)):
        shapes: dict[str, tuple[int, ...]] = {}
        if index or not skip_input:
            shapes["w_ih"] = (d, d * p if index else input_size, width)
        shapes["w_hh"] = (d, p, width)
        if checks.flag("use_bias", use_bias):
            shapes |= {"b_ih": (d, width), "b_hh": (d, width)}
        if proj_size:
            shapes["w_proj"] = (d, h, p)
        layers.append(shapes)
    return layers


def with_forget_bias(layer: RNNWeights, value: float | None) -> RNNWeights:
    if value is None:
        return layer
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"forget_bias is {value!r}; expected a Python number or None")
    if layer.cell != "lstm" or layer.b_ih is None or layer.b_hh is None:
        raise ValueError(f"forget_bias is {value}; expected None, except for an LSTM with biases")
    gate = np.s_[:, layer.hidden_size : 2 * layer.hidden_size]
    b_ih, b_hh = layer.b_ih.at[gate].set(float(value)), layer.b_hh.at[gate].set(0)
    return dataclasses.replace(layer, b_ih=b_ih, b_hh=b_hh)


def init_rnn(
    key: jax.Array,
    cell: Cell,
    input_size: int,
    hidden_size: int,
    *,
    num_layers: int = 1,
    bidirectional: bool = False,
    use_bias: bool = True,
    proj_size: int = 0,
    skip_input: bool = False,
    nonlinearity: Nonlinearity = "tanh",
    reset_after: bool = True,
    forget_bias: float | None = None,
    dtype: DTypeLike = jnp.float32,
) -> Params:
    """Draws one `RNNWeights` per layer, uniform within `1 / sqrt(hidden_size)` as in PyTorch.

    Args:
      key: a `jax.random` key.
      cell: `"lstm"`, `"gru"` or `"rnn"`.
      input_size: the width of `x`.
      hidden_size: the number of units in each direction.
      num_layers: the depth of the stack.
      bidirectional: give each layer a second direction that runs backwards in time.
      use_bias: give each layer its two biases.
      proj_size: if not 0, project an LSTM's `h` to this width.
      skip_input: give the first layer no `w_ih`. It adds `x` to every gate.
      nonlinearity: a plain RNN's, `"tanh"` or `"relu"`.
      reset_after: false applies a GRU's reset gate to `h` before the product.
      forget_bias: where an LSTM's forget gate starts, as the sum of its two biases. 1 is usual.
      dtype: of the weights.

    Example:
      >>> params = so.init_rnn(jax.random.key(0), "gru", 40, 128, num_layers=2)
    """
    checks.float_dtype("dtype", dtype)
    layers = layer_shapes(
        cell,
        input_size,
        hidden_size,
        num_layers=num_layers,
        bidirectional=bidirectional,
        use_bias=use_bias,
        proj_size=proj_size,
        skip_input=skip_input,
        nonlinearity=nonlinearity,
        reset_after=reset_after,
    )
    bound = 1 / math.sqrt(hidden_size)
    # 16-bit draws would be coarse and biased, so draw in float32 and round.
    wide = jnp.float64 if jnp.dtype(dtype) == jnp.float64 else jnp.float32

    def draw(index: int, field: str, shape: tuple[int, ...]) -> jax.Array:
        own = jax.random.fold_in(key, index * len(ARRAY_FIELDS) + ARRAY_FIELDS.index(field))
        return jax.random.uniform(own, shape, wide, -bound, bound).astype(dtype)

    def layer(index: int, shapes: dict[str, tuple[int, ...]]) -> RNNWeights:
        arrays: dict[str, Any] = {"w_ih": None}
        arrays |= {field: draw(index, field, shape) for field, shape in shapes.items()}
        drawn = RNNWeights(**arrays, cell=cell, nonlinearity=nonlinearity, reset_after=reset_after)
        return with_forget_bias(drawn, forget_bias)

    return tuple(layer(index, shapes) for index, shapes in enumerate(layers))


def state_shapes(params: Params, batch: tuple[int, ...]) -> list[tuple[int, ...]]:
    """The shape of `h`, and for an LSTM of `c`."""
    first = params[0]
    widths = [first.output_size] + [first.hidden_size] * (first.cell == "lstm")
    return [(len(params) * first.directions, *batch, width) for width in widths]


def init_state(
    params: Sequence[RNNWeights], batch_size: int | None = None, dtype: DTypeLike = jnp.float32
) -> State:
    """A zero state: `h [layers*D, B, H]`, or `(h, c)` for an LSTM. `None` leaves out B.

    Example:
      >>> h, c = so.init_state(so.init_rnn(jax.random.key(0), "lstm", 40, 128), batch_size=8)
    """
    checks.float_dtype("dtype", dtype)
    if batch_size is not None and not jax.export.is_symbolic_dim(batch_size):
        checks.integer("batch_size", batch_size, 0)
    batch = () if batch_size is None else (batch_size,)
    h, *c = (jnp.zeros(shape, dtype) for shape in state_shapes(check_params(params), batch))
    return (h, c[0]) if c else h
