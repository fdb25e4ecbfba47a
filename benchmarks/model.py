"""A whole training step of a spoken-digit recogniser, built from our modules and from Flax's."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_seqops as so
from benchmarks.contenders import OURS, Contender, Data, Jitted, Label, normal

_BATCH, _FRAMES, _FEATURES, _HIDDEN, _CLASSES, _LABELS = 32, 320, 40, 256, 17, 30


def _model(unroll: int | None) -> Any:
    """Flax's layers with this `unroll`, or ours for `None`. Both give the mean loss."""
    import optax
    from flax import linen

    import jax_seqops.linen

    rng = np.random.default_rng(0)
    frames = rng.integers(_FRAMES // 4, _FRAMES + 1, _BATCH).clip(max=_FRAMES)
    frames[0] = _FRAMES
    lengths, counts = (frames + 1) // 2, frames * _LABELS // _FRAMES
    labels = rng.integers(1, _CLASSES, (_BATCH, _LABELS))

    class Ours(linen.Module):
        @linen.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for stride, given in ((2, frames), (1, lengths)):
                x = jax_seqops.linen.Conv1d(_HIDDEN, 5, stride, 2, activation="gelu")(
                    x, lengths=given
                )
            x, _ = jax_seqops.linen.LSTM(_HIDDEN, 2, True, 0.2, deterministic=False)(
                x, lengths=lengths
            )
            logits = linen.Dense(_CLASSES)(jax_seqops.linen.Dropout(0.2, deterministic=False)(x))
            return so.ctc_loss(logits, labels, lengths, counts).mean()

    class Theirs(linen.Module):
        @linen.compact
        def __call__(self, x: jax.Array) -> jax.Array:
            for stride in (2, 1):
                x = jax.nn.gelu(linen.Conv(_HIDDEN, 5, stride, 2)(x), approximate=False)
            for _ in range(2):
                ways = [
                    linen.RNN(linen.OptimizedLSTMCell(_HIDDEN), unroll=unroll or 1)
                    for _ in range(2)
                ]
                x = linen.Dropout(0.2, deterministic=False)(
                    linen.Bidirectional(*ways)(x, seq_lengths=jnp.asarray(lengths))
                )
            paddings = [
                np.float32(np.arange(size) >= n[:, None])
                for size, n in ((x.shape[1], lengths), (_LABELS, counts))
            ]
            return optax.ctc_loss(linen.Dense(_CLASSES)(x), paddings[0], labels, paddings[1]).mean()

    return Theirs() if unroll else Ours()


@dataclasses.dataclass
class _TrainingStep(Jitted):
    """`function` is a Linen model, which brings its own weights. A step includes Adam's update."""

    function: Any

    def _arguments(self, data: Data) -> tuple[Any, ...]:
        import optax

        shapes = jax.eval_shape(self.function.init, jax.random.key(0), data.x)
        rng = np.random.default_rng(0)
        variables = jax.tree.map(
            lambda w: jnp.asarray(rng.uniform(-1, 1, w.shape) / 16, w.dtype), shapes
        )
        return data.x, (variables, optax.adam(1e-3).init(variables)), jax.random.key(0)

    def _step(self, x: jax.Array, state: Any, key: jax.Array) -> list[jax.Array]:
        import optax

        variables, moments = state
        apply = functools.partial(self.function.apply, x=x, rngs={"dropout": key})
        loss, gradients = jax.value_and_grad(apply)(variables)
        changes, moments = optax.adam(1e-3).update(gradients, moments)
        return jax.tree.leaves((loss, optax.apply_updates(variables, changes), moments))


class Recogniser:
    name = "recogniser"

    def data(self) -> Data:
        return Data(normal(1, (_BATCH, _FRAMES, _FEATURES)), (), jnp.ones(()))

    def reference(self) -> None:
        return None

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) == ("float32", "train"):
            yield _TrainingStep(Label(OURS, "", dtype, mode), _model(None))
            for unroll in (1, 8):
                yield _TrainingStep(Label("flax", f"unroll {unroll}", dtype, mode), _model(unroll))


CASES = [Recogniser()]
