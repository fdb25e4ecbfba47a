"""The CTC cases. Every contender starts from logits, so the peers' times hold their log-softmax."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_seqops as so
from benchmarks.contenders import OURS, Contender, Data, Jitted, Label, Torch, normal, torch


@dataclasses.dataclass(frozen=True)
class Ctc:
    name: str
    batch: int
    frames: int
    classes: int
    width: int
    align: bool = False
    padded: int = 1
    """How many times as long as their lengths the logits and the labels are."""

    def describe(self) -> str:
        return f"B={self.batch}, T={self.frames}, V={self.classes}, L={self.width}" + (
            f", both padded to {self.padded} times that" if self.padded > 1 else ""
        )

    def _labels(self) -> np.ndarray:
        return np.random.default_rng(0).integers(
            1, self.classes, (self.batch, self.padded * self.width), np.int32
        )

    def data(self) -> Data:
        return Data(
            normal(1, (self.batch, self.padded * self.frames, self.classes)),
            (),
            normal(2, (self.batch,)),
        )

    def _ours(self, implementation: Any, x: jax.Array, weights: Any) -> jax.Array:
        if not self.align:
            lengths = (np.full(self.batch, n) for n in (self.frames, self.width) if self.padded > 1)
            return so.ctc_loss(x, self._labels(), *lengths, implementation=implementation)
        path, log_prob = so.ctc_align(x, self._labels(), implementation=implementation)
        return jnp.concatenate([path.astype(log_prob.dtype), log_prob[:, None]], axis=1)

    def reference(self) -> Callable:
        return functools.partial(self._ours, "xla")

    def _optax(self, x: jax.Array, weights: Any) -> jax.Array:
        import optax

        labels = self._labels()
        return optax.ctc_loss(x, jnp.zeros(x.shape[:2]), labels, jnp.zeros(labels.shape))

    def _torch(self, cudnn: bool, weights: Any) -> tuple[Callable, list[Any]]:
        t = torch()
        # PyTorch hands the loss to cuDNN when the labels are int32 on the host, and joined.
        labels = t.tensor(self._labels())
        labels = labels.flatten() if cudnn else labels.long().cuda()
        lengths = [self.frames] * self.batch, [self.width] * self.batch
        loss = t.nn.functional.ctc_loss
        return lambda x: loss(x.log_softmax(-1), labels, *lengths, reduction="none"), []

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if dtype != "float32" or (self.align and mode == "train"):
            return
        yield Jitted(Label(OURS, "", dtype, mode), functools.partial(self._ours, None))
        if self.padded > 1:
            return
        if self.align:
            yield Jitted(Label("xla", "reference", dtype, mode), self.reference())
            return
        yield Jitted(Label("optax", "", dtype, mode), self._optax)
        for library in ("torch", "cudnn")[: 1 + (self.width < 256)]:
            # No graph can hold this loss, which copies its lengths from the host.
            build = functools.partial(self._torch, library == "cudnn")
            yield Torch(Label(library, "", dtype, mode), build, (0, 1), graph=False)


CASES = [
    Ctc("chars", 32, 500, 32, 150),
    Ctc("bpe", 32, 400, 1024, 80),
    Ctc("hanzi", 32, 250, 5000, 30),
    Ctc("ocr", 256, 64, 100, 16),
    Ctc("long", 8, 4000, 32, 1000),
    Ctc("chars-padded", 32, 500, 32, 150, padded=4),
    Ctc("chars-align", 32, 500, 32, 150, align=True),
]
