"""Trains a small causal codec on whole clips, then serves the same module in chunks."""

import argparse
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jax_seqops as so

STRIDES, WIDTHS = (2, 4), (1, 16, 32)
FRAME = math.prod(STRIDES)
CLIP = 64 * FRAME


class Codec(nnx.Module):
    """Strided convolutions, an LSTM over their frames, and transposed convolutions back."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        levels = list(zip(WIDTHS, WIDTHS[1:], STRIDES, strict=False))
        self.down = nnx.List(
            so.nnx.Conv1d(narrow, wide, 2 * stride, stride, padding="CAUSAL", rngs=rngs)
            for narrow, wide, stride in levels
        )
        self.lstm = so.nnx.LSTM(WIDTHS[-1], WIDTHS[-1], forget_bias=1.0, rngs=rngs)
        self.up = nnx.List(
            so.nnx.ConvTranspose1d(wide, narrow, 2 * stride, stride, padding="CAUSAL", rngs=rngs)
            for narrow, wide, stride in reversed(levels)
        )

    def __call__(
        self, x: jax.Array, states: list[Any] | None = None
    ) -> tuple[jax.Array, list[Any]]:
        """Takes `[B, T, 1]`. Without `states`, every layer starts from silence."""
        given, new = iter(states or ()), []
        for layer in self.down:
            x, state = layer(x, next(given, None), return_state=True)
            x, new = nnx.elu(x), [*new, state]
        y, state = self.lstm(x, next(given, None))
        x, new = x + y, [*new, state]
        for layer in self.up:
            x, state = layer(nnx.elu(x), next(given, None), return_state=True)
            new.append(state)
        return x, new


def chords(key: jax.Array, count: int) -> jax.Array:
    """Clips `[count, CLIP, 1]` of two tones each."""
    pitch, phase = jax.random.uniform(key, (2, count, 1, 2))
    time = jnp.arange(CLIP, dtype=jnp.float32)[None, :, None]
    return jnp.sin((0.02 + 0.1 * pitch) * time + 2 * jnp.pi * phase).mean(2, keepdims=True)


@nnx.jit
def train_step(model: Codec, optimizer: nnx.Optimizer, key: jax.Array) -> jax.Array:
    clips = chords(key, 16)
    loss, gradients = nnx.value_and_grad(lambda m: jnp.mean((m(clips)[0] - clips) ** 2))(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--chunk", type=int, default=4 * FRAME, help="samples in each served chunk")
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.chunk < 1:
        parser.error("--steps and --chunk must be at least 1")

    model = Codec(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adamw(3e-3, mask=so.matrix_mask), wrt=nnx.Param)
    losses = [train_step(model, optimizer, jax.random.key(step)) for step in range(arguments.steps)]
    print(f"mean squared error: {losses[0]:.4f} at first, {losses[-1]:.4f} after training")

    # In true float32, so that the difference shows the chunking and not TF32's rounding.
    model.set_attributes(precision="highest")
    serve = jax.jit(lambda chunk, states: model(chunk, states))
    clips, states, pieces = chords(jax.random.key(arguments.steps), 2), None, []
    for start in range(0, CLIP, arguments.chunk):
        piece, states = serve(clips[:, start : start + arguments.chunk], states)
        pieces.append(piece)
    difference = abs(jnp.concatenate(pieces, 1) - serve(clips, None)[0]).max()
    print(f"{len(pieces)} chunks differ from the whole call by at most {difference:.1e}")


if __name__ == "__main__":
    main()
