"""The convolution and dropout cases. PyTorch runs in both its memory layouts."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_seqops as so
from benchmarks.contenders import (
    OURS,
    Contender,
    Data,
    Jitted,
    Label,
    Torch,
    normal,
    to_torch,
    torch,
)


@dataclasses.dataclass(frozen=True)
class Convolution:
    name: str
    batch: int
    steps: int
    inputs: int
    outputs: int
    taps: int
    padding: tuple[int, int] = (0, 0)
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    transposed: bool = False
    channels_first: bool = False
    silu: bool = False
    dtype: str = "bfloat16"
    forced: bool = False
    """Whether to also time `implementation="cuda"`, where `None` may choose XLA."""

    def describe(self) -> str:
        sizes = f"B={self.batch}, T={self.steps}, C={self.inputs} to {self.outputs}, K={self.taps}"
        options = [
            f"{n} {v}" for n in ("stride", "dilation", "groups") if (v := getattr(self, n)) > 1
        ]
        return ", ".join(
            [sizes, *options, *["transposed"] * self.transposed, *["SiLU"] * self.silu]
        )

    def _out_steps(self) -> int:
        span = (self.taps - 1) * self.dilation + 1
        if self.transposed:
            return (self.steps - 1) * self.stride + span - sum(self.padding)
        return (self.steps + sum(self.padding) - span) // self.stride + 1

    def least_bytes(self) -> int:
        """What the forward pass must read and write."""
        elements = self.steps * self.inputs + self._out_steps() * self.outputs
        return self.batch * elements * jnp.dtype(self.dtype).itemsize

    def least_flops(self) -> int:
        positions = self.batch * (self.steps if self.transposed else self._out_steps())
        return 2 * positions * self.taps * self.inputs * self.outputs // self.groups

    def data(self) -> Data:
        c_in, c_out = (
            (self.outputs, self.inputs) if self.transposed else (self.inputs, self.outputs)
        )
        shape = self.taps, c_in // self.groups, c_out
        weights = normal(1, shape, (shape[0] * shape[1]) ** -0.5), normal(2, (self.outputs,))
        x = normal(3, (self.batch, self.steps, self.inputs))
        return Data(x, weights, normal(4, (self.batch, self._out_steps(), self.outputs)))

    def _ours(
        self, x: jax.Array, weights: Any, channels_first: bool = False, **options: Any
    ) -> Any:
        kernel, bias = weights
        if self.silu:
            options["activation"] = "silu"
        return (so.conv_transpose1d if self.transposed else so.conv1d)(
            x,
            kernel.T if channels_first else kernel,
            bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            channels_first=channels_first,
            **options,
        )

    def reference(self) -> Callable:
        return functools.partial(self._ours, implementation="xla", precision="highest")

    def _lax(self, x: jax.Array, weights: Any) -> jax.Array:
        kernel, bias = weights
        layout = "NCW" if self.channels_first else "NWC"
        numbers = layout, "WIO", layout
        if self.transposed:
            padding = [(self.taps - 1 - self.padding[0], self.taps - 1 - self.padding[1])]
            y = lax.conv_transpose(x, kernel, [self.stride], padding, None, numbers, True)
        else:
            y = lax.conv_general_dilated(
                x,
                kernel,
                [self.stride],
                [self.padding],
                None,
                [self.dilation],
                numbers,
                self.groups,
            )
        y += bias[:, None] if self.channels_first else bias
        return jax.nn.silu(y) if self.silu else y

    def _shifted_sums(self, x: jax.Array, weights: Any) -> jax.Array:
        kernel, bias = weights
        x = jnp.pad(x.swapaxes(1, 2) if self.channels_first else x, ((0, 0), self.padding, (0, 0)))
        taps = (
            x[:, k * self.dilation :][:, : self._out_steps()] * kernel[k] for k in range(self.taps)
        )
        y = jax.nn.silu(sum(taps, bias)) if self.silu else sum(taps, bias)
        return y.swapaxes(1, 2) if self.channels_first else y

    def _torch(self, dtype: str, channels_last: bool, weights: Any) -> tuple[Callable, list[Any]]:
        t = torch()
        layout = t.channels_last if channels_last else t.contiguous_format
        kernel = to_torch(weights[0].T, dtype)[:, :, None].contiguous(memory_format=layout)
        bias = to_torch(weights[1], dtype)
        convolve = t.conv_transpose2d if self.transposed else t.conv2d
        options = {
            "stride": (1, self.stride),
            "dilation": (1, self.dilation),
            "groups": self.groups,
        }

        def function(x: Any) -> Any:
            # PyTorch pads both ends alike, and a causal layer drops the excess.
            y = convolve(x[:, :, None], kernel, bias, padding=(0, self.padding[0]), **options)
            y = t.nn.functional.silu(y.squeeze(2)) if self.silu else y.squeeze(2)
            return y if y.shape[2] == self._out_steps() else y[..., : self._out_steps()]

        return function, [kernel, bias]

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if dtype != self.dtype:
            return
        swap = (1, 2) if self.channels_first else None
        ours = functools.partial(self._ours, channels_first=self.channels_first)
        yield Jitted(Label(OURS, "", dtype, mode), ours, swap)
        if self.forced:
            forced = functools.partial(ours, implementation="cuda")
            yield Jitted(Label(OURS, "forced", dtype, mode), forced, swap)
        yield Jitted(Label("xla", "lax.conv", dtype, mode), self._lax, swap)
        if self.groups == self.inputs == self.outputs:
            yield Jitted(Label("xla", "shifted sums", dtype, mode), self._shifted_sums, swap)
        for last in (False,) if self.channels_first else (False, True):
            label = Label("torch", "channels last" if last else "channels first", dtype, mode)
            yield Torch(
                label, functools.partial(self._torch, dtype, last), (1, 2), contiguous=not last
            )


@dataclasses.dataclass(frozen=True)
class StreamingStep:
    """One step of a depthwise causal layer. `x` holds the state, then the new input."""

    name: str
    batch: int
    channels: int
    taps: int

    def data(self) -> Data:
        x = normal(1, (self.batch, self.taps, self.channels))
        return Data(x, (normal(2, (self.taps, 1, self.channels)), normal(3, (self.channels,))), x)

    def _ours(self, x: jax.Array, weights: Any) -> jax.Array:
        y, state = so.causal_conv1d(x[:, -1:], *weights, x[:, :-1], groups=self.channels)
        return jnp.concatenate([state, y], axis=1)

    def reference(self) -> Callable:
        def step(x: jax.Array, weights: Any) -> jax.Array:
            y = (x * weights[0][:, 0]).sum(1, keepdims=True) + weights[1]
            return jnp.concatenate([x[:, 1:], y], axis=1)

        return step

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) == ("bfloat16", "forward"):
            yield Jitted(Label(OURS, "", dtype, mode), self._ours)
            yield Jitted(Label("xla", "weighted sum", dtype, mode), self.reference())


@dataclasses.dataclass(frozen=True)
class Dropout:
    name: str
    shape: tuple[int, ...]
    rate: float

    def describe(self) -> str:
        return f"dropout of {' x '.join(map(str, self.shape))}, rate {self.rate}"

    def least_bytes(self) -> int:
        return 4 * math.prod(self.shape)

    def least_flops(self) -> int:
        return 0

    def data(self) -> Data:
        return Data(normal(1, self.shape), (), normal(2, self.shape))

    def reference(self) -> None:
        return None

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if dtype != "bfloat16":
            return

        def key(x: jax.Array) -> jax.Array:
            """Depends on the input, as a key in training is not a constant."""
            return jax.random.key(x.ravel()[0].astype(jnp.int32))

        def bernoulli(x: jax.Array, weights: Any) -> jax.Array:
            kept = jax.random.bernoulli(key(x), 1 - self.rate, x.shape)
            return jnp.where(kept, x / (1 - self.rate), 0)

        def build(weights: Any) -> tuple[Callable, list[Any]]:
            return functools.partial(torch().nn.functional.dropout, p=self.rate), []

        yield Jitted(Label(OURS, "", dtype, mode), lambda x, _: so.dropout(x, self.rate, key(x)))
        yield Jitted(Label("xla", "bernoulli", dtype, mode), bernoulli)
        yield Torch(Label("torch", "", dtype, mode), build)


_MAMBA = Convolution("mamba", 8, 4096, 2048, 2048, 4, (3, 0), groups=2048)
_CONFORMER = Convolution("conformer", 32, 1000, 512, 512, 31, (15, 15), groups=512)
_TCN = Convolution("tcn", 32, 4096, 64, 64, 3, (32, 0), dilation=16)
_VOCODER = Convolution("vocoder", 16, 65_536, 32, 32, 7, (9, 9), dilation=3)
CASES = [
    _MAMBA,
    _CONFORMER,
    Convolution("waveform", 16, 160_000, 1, 512, 10, stride=5),
    _TCN,
    Convolution("grouped", 16, 500, 768, 768, 128, (64, 63), groups=16),
    Convolution("whisper", 16, 3000, 80, 512, 3, (1, 1), forced=True),
    Convolution("downsample", 16, 8000, 512, 512, 3, stride=2, forced=True),
    Convolution("upsample", 16, 256, 512, 256, 16, (4, 4), stride=8, transposed=True, forced=True),
    _VOCODER,
    Convolution("discriminator", 32, 8192, 64, 256, 41, (20, 20), stride=4, groups=16),
    Convolution("genome", 256, 1000, 4, 320, 8),
    Convolution("sensors", 128, 5000, 12, 64, 15, (7, 7)),
    Convolution("codec", 16, 32_000, 64, 128, 8, (2, 2), stride=4),
    Dropout("act", (64, 1024, 1024), 0.1),
    *(
        dataclasses.replace(c, name=f"{c.name}-float32", dtype="float32")
        for c in (_CONFORMER, _TCN)
    ),
    *(
        dataclasses.replace(c, name=f"{c.name}-channels-first", channels_first=True)
        for c in (_CONFORMER, _TCN, _MAMBA, _VOCODER)
    ),
    dataclasses.replace(_MAMBA, name="mamba-silu", silu=True),
    StreamingStep("mamba-step", 8, 2048, 4),
]
