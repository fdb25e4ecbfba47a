"""cuDNN's recurrent layers as a PyTorch function, under any of cuDNN's algorithms.

`torch.nn.LSTM` picks a persistent algorithm for few shapes, and so is often not cuDNN at its best.
"""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax_seqops as so
from benchmarks.contenders import to_torch, torch
from jax_seqops._rnn.weights import GATES

# In the order of cuDNN's enums.
ALGORITHMS = ("standard", "persistent static", "persistent dynamic", "persistent small")
_CELLS = ("relu", "rnn", "lstm", "gru")
_BIAS_MODES = ("none", "single_input", "double", "single_recurrent")
_TYPES = {"float32": 0, "float16": 2, "bfloat16": 9}
_PACKED_TIME_MAJOR, _PROJECTION_MATRIX = 1, 8


@functools.cache
def _library() -> ctypes.CDLL:
    torch().backends.cudnn.version()  # loads the copy that PyTorch uses
    library = ctypes.CDLL("libcudnn.so.9")
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    given = (ctypes.c_void_p(a.data_ptr()) if torch().is_tensor(a) else a for a in arguments)
    if status := getattr(_library(), f"cudnn{name}")(*given):
        raise RuntimeError(f"cudnn{name}: {_library().cudnnGetErrorString(status).decode()}")


def _create(kind: str = "") -> ctypes.c_void_p:
    created = ctypes.c_void_p()
    _call(f"Create{kind}", ctypes.byref(created))
    return created


_shared_handle = functools.cache(_create)
_described: dict["Stack", tuple[ctypes.c_void_p, ctypes.c_void_p] | str] = {}


def _ints(*values: int) -> Any:
    return (ctypes.c_int * len(values))(*values)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers over time-major data `[T, B, I]`, with no initial state."""

    algorithm: str
    dtype: str
    cell: str
    layers: int
    steps: int
    batch: int
    inputs: int
    hidden: int
    directions: int
    projection: int = 0
    bias_mode: str = "double"

    @property
    def _outputs(self) -> int:
        return self.projection or self.hidden

    def compile(self) -> None:
        """Compiles the dynamic algorithm's kernels. A failure is raised at the first use."""
        with contextlib.suppress(RuntimeError):
            self._describe()

    def _describe(self) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        """A handle, and the layers' descriptor."""
        if self not in _described:
            try:
                _described[self] = self._new_descriptor()
            except RuntimeError as error:
                _described[self] = str(error)
        if isinstance(found := _described[self], str):
            raise RuntimeError(found)
        return found

    def _new_descriptor(self) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
        dynamic = self.algorithm == "persistent dynamic"
        handle = _create() if dynamic else _shared_handle()  # so that threads can compile at once
        dropout, rnn = _create("DropoutDescriptor"), _create("RNNDescriptor")
        zero = ctypes.c_size_t(0)
        _call("SetDropoutDescriptor", dropout, handle, ctypes.c_float(0), None, zero, zero)
        modes = (
            ALGORITHMS.index(self.algorithm),
            _CELLS.index(self.cell),
            _BIAS_MODES.index(self.bias_mode),
            self.directions - 1,
            0,  # the input has weights
        )
        # Float32 sums on tensor cores. For float32 data, the default means TF32.
        types = _TYPES[self.dtype], _TYPES["float32"], int(self.dtype != "float32")
        sizes = self.inputs, self.hidden, self._outputs, self.layers
        _call("SetRNNDescriptor_v8", rnn, *modes, *types, *sizes, dropout, 0)
        if dynamic:
            _call("BuildRNNDynamic", handle, rnn, self.batch)
        return handle, rnn

    def pack(self, params: Sequence[so.RNNWeights]) -> Any:
        """Puts each matrix and bias where cuDNN says that it belongs."""
        t, size = torch(), ctypes.c_size_t()
        _call("GetRNNWeightSpaceSize", *self._describe(), ctypes.byref(size))
        dtype = getattr(t, self.dtype)
        flat = t.zeros(size.value // dtype.itemsize, dtype=dtype, device="cuda")
        unread = _create("TensorDescriptor"), _create("TensorDescriptor")

        def place(pseudo_layer: int, number: int, *arrays: Any) -> None:
            matrix, bias = ctypes.c_void_p(), ctypes.c_void_p()
            found = unread[0], ctypes.byref(matrix), unread[1], ctypes.byref(bias)
            _call("GetRNNWeightParams", *self._describe(), pseudo_layer, size, flat, number, *found)
            for address, array in zip((matrix.value, bias.value), arrays, strict=False):
                if address:
                    start = (address - flat.data_ptr()) // dtype.itemsize
                    flat[start : start + array.numel()] = array.t().flatten()

        gates = len(GATES[self.cell])
        for index, layer in enumerate(params):
            own = {
                n: to_torch(w, self.dtype) for n, w in vars(layer).items() if hasattr(w, "shape")
            }
            for d, (side, name), gate in itertools.product(
                range(self.directions), enumerate(("ih", "hh")), range(gates)
            ):
                arrays = (
                    own[n][d].chunk(gates, -1)[gate] for n in (f"w_{name}", f"b_{name}") if n in own
                )
                place(index * self.directions + d, side * gates + gate, *arrays)
            for d in range(self.directions * bool(self.projection)):
                place(index * self.directions + d, _PROJECTION_MATRIX, own["w_proj"][d])
        return flat

    def _sequence(self, width: int) -> ctypes.c_void_p:
        data, lengths = _create("RNNDataDescriptor"), _ints(*[self.steps] * self.batch)
        layout = _TYPES[self.dtype], _PACKED_TIME_MAJOR, self.steps, self.batch, width
        _call("SetRNNDataDescriptor", data, *layout, lengths, None)
        return data

    def _state(self, width: int) -> ctypes.c_void_p:
        state, shape = (
            _create("TensorDescriptor"),
            (self.layers * self.directions, self.batch, width),
        )
        strides = _ints(self.batch * width, width, 1)
        _call("SetTensorNdDescriptor", state, _TYPES[self.dtype], 3, _ints(*shape), strides)
        return state

    def function(self) -> Callable[[Any, Any], Any]:
        """From `x` and the packed weights to `y`, with gradients."""
        t, (handle, rnn) = torch(), self._describe()
        width = self.directions * self._outputs
        xs, ys = self._sequence(self.inputs), self._sequence(width)
        h, c = self._state(self._outputs), self._state(self.hidden)
        lengths = t.full((self.batch,), self.steps, dtype=t.int32, device="cuda")

        def run(name: str, *arguments: Any) -> None:
            _call("SetStream", handle, ctypes.c_void_p(t.cuda.current_stream().cuda_stream))
            _call(name, handle, rnn, *arguments)

        def sized(*tensors: Any) -> list[Any]:
            return [part for a in tensors for part in (ctypes.c_size_t(a.nbytes), a)]

        class Layers(t.autograd.Function):
            @staticmethod
            def forward(context: Any, x: Any, weights: Any) -> Any:
                training, sizes = (
                    int(any(context.needs_input_grad)),
                    (ctypes.c_size_t(), ctypes.c_size_t()),
                )
                _call("GetRNNTempSpaceSizes", handle, rnn, training, xs, *map(ctypes.byref, sizes))
                spaces = [x.new_empty(size.value, dtype=t.uint8) for size in sizes]
                y = x.new_empty(self.steps, self.batch, width)
                states = h, None, None, c, None, None
                run(
                    "RNNForward", training, lengths, xs, x, ys, y, *states, *sized(weights, *spaces)
                )
                context.save_for_backward(x, weights, y, *spaces)
                return y

            @staticmethod
            def backward(context: Any, dy: Any) -> tuple[Any, Any]:
                x, weights, y, *spaces = context.saved_tensors
                dx, d_weights = t.empty_like(x), t.zeros_like(weights)
                data = (
                    lengths,
                    ys,
                    y,
                    dy.contiguous(),
                    xs,
                    dx,
                    h,
                    None,
                    None,
                    None,
                    c,
                    None,
                    None,
                    None,
                )
                run("RNNBackwardData_v8", *data, *sized(weights, *spaces))
                data = lengths, xs, x, h, None, ys, y
                run("RNNBackwardWeights_v8", 0, *data, *sized(d_weights, *spaces))
                return dx, d_weights

        return lambda x, weights: Layers.apply(x.contiguous(), weights)
