"""Trains a conv1d, BiLSTM and CTC recogniser on handwritten or spoken digits."""

import argparse
import functools
import pathlib
from collections.abc import Sequence

import jax
import numpy as np
import optax
from digit_data import WORDS, Batch, Task, handwriting, speech
from flax import nnx
from tqdm import trange

import jax_seqops as so
from jax_seqops.nnx import LSTM, Conv1d, Dropout


class Recogniser(nnx.Module):
    def __init__(self, features: int, hidden: int, classes: int, rngs: nnx.Rngs) -> None:
        conv = functools.partial(Conv1d, kernel_size=5, padding=2, activation="gelu", rngs=rngs)
        self.convs = nnx.List([conv(features, hidden, strides=2), conv(hidden, hidden)])
        self.lstm = LSTM(
            hidden, hidden, num_layers=2, bidirectional=True, dropout_rate=0.2, rngs=rngs
        )
        self.dropout = Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(2 * hidden, classes, rngs=rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From frames `[B, T, features]` to logits `[B, T', classes]`, with their lengths."""
        for conv in self.convs:
            x, lengths = conv(self.dropout(x), lengths=lengths), conv.output_lengths(lengths)
        x, _ = self.lstm(x, lengths=lengths)
        return self.head(self.dropout(x)), lengths


@nnx.jit
def train_step(model: Recogniser, optimiser: nnx.Optimizer, batch: Batch) -> jax.Array:
    def loss(model: Recogniser) -> jax.Array:
        logits, lengths = model(batch.frames, batch.frame_counts)
        return so.ctc_loss(
            logits, batch.labels, lengths, batch.label_counts, reduction="mean", zero_infinity=True
        )

    value, gradients = nnx.value_and_grad(loss)(model)
    optimiser.update(model, gradients)
    return value


def edit_distance(a: Sequence[str], b: Sequence[str]) -> int:
    row = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        above, row = row, [i]
        for j, right in enumerate(b):
            row.append(min(above[j] + (left != right), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def report(task: Task, truths: list[str], guesses: list[str], decoder: str) -> None:
    split = str.split if task.unit == "word" else list
    errors = sum(edit_distance(split(a), split(b)) for a, b in zip(truths, guesses, strict=True))
    total = sum(len(split(truth)) for truth in truths)
    counts = f"{errors} of {total} held-out {task.unit}s"
    print(f"{task.unit} error rate: {errors / total:.2%} ({counts}), {decoder}")


def evaluate(model: Recogniser, task: Task) -> None:
    model.eval()
    batch = task.held_out()
    logits, lengths = nnx.jit(Recogniser.__call__)(model, batch.frames, batch.frame_counts)
    truths = task.texts(batch.labels, batch.label_counts)
    guesses = task.texts(*jax.jit(so.ctc_greedy_decode)(logits, lengths))
    for truth, guess in zip(truths[:5], guesses, strict=False):
        print(f"  {truth!r} read as {guess!r}")
    report(task, truths, guesses, "greedy")
    if task.unit == "word":
        lexicon = so.LanguageModel.from_words(WORDS, task.alphabet)
        found = so.ctc_beam_search(logits, lengths, language_model=lexicon)
        report(task, truths, task.texts(found.tokens[:, 0], found.lengths[:, 0]), "with a lexicon")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--speech",
        type=pathlib.Path,
        metavar="FOLDER",
        help="of the Free Spoken Digit Dataset's WAV files",
    )
    parser.add_argument(
        "--steps", type=int, default=1200, help="of training (default: %(default)s)"
    )
    arguments = parser.parse_args()
    task = speech(arguments.speech) if arguments.speech else handwriting()
    hidden, steps = 256 if arguments.speech else 64, arguments.steps

    model = Recogniser(task.features, hidden, len(task.alphabet), nnx.Rngs(0))
    schedule = optax.cosine_onecycle_schedule(max(steps, 10), 0.5 / hidden, pct_start=0.15)
    optimiser = nnx.Optimizer(
        model, optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule)), wrt=nnx.Param
    )
    rng = np.random.default_rng(0)
    program = train_step.lower(model, optimiser, task.sample(rng)).as_text()
    implementation = "CUDA kernels" if "custom_call @jax_seqops" in program else "plain JAX"
    print(f"device: {jax.devices()[0].device_kind}, implementation: {implementation}")

    for step in (progress := trange(steps, desc="training", mininterval=1)):
        loss = train_step(model, optimiser, task.sample(rng))
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss:.3f}", refresh=False)
    evaluate(model, task)


if __name__ == "__main__":
    main()
