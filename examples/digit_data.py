"""Lines of handwritten digits and utterances of spoken ones, joined from single digits."""

import dataclasses
import pathlib
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
BATCH, MOST_PIECES = 32, 5
SAMPLE_RATE, WINDOW, HOP, SPEECH_STEPS = 8000, 200, 80, 320

type Piece = tuple[np.ndarray, str]
"""One digit's frames `[T, features]`, and its text."""


class Batch(NamedTuple):
    frames: Any
    frame_counts: Any
    labels: Any
    label_counts: Any


@dataclasses.dataclass
class Task:
    train: list[Piece]
    test: list[Piece]
    alphabet: str
    """Class 0, the blank, comes first."""
    unit: str
    """What the error rate counts: `"character"` or `"word"`."""
    steps: int
    """Every training batch is padded to this many frames, so the step compiles once."""

    @property
    def features(self) -> int:
        return self.train[0][0].shape[1]

    def _batch(self, lines: Sequence[Sequence[Piece]], steps: int) -> Batch:
        frames = np.zeros((len(lines), steps, self.features), np.float32)
        labels = np.zeros((len(lines), MOST_PIECES * (6 if self.unit == "word" else 1)), np.int32)
        counts = np.zeros((2, len(lines)), np.int32)
        for row, line in enumerate(lines):
            joined = np.concatenate([piece for piece, _ in line])
            text = (" " if self.unit == "word" else "").join(text for _, text in line)
            frames[row, : len(joined)] = joined
            labels[row, : len(text)] = [self.alphabet.index(letter) for letter in text]
            counts[:, row] = len(joined), len(text)
        return Batch(frames, counts[0], labels, counts[1])

    def sample(self, rng: np.random.Generator) -> Batch:
        """Random training lines of one to five digits."""
        lines: list[list[Piece]] = []
        while len(lines) < BATCH:
            line = [
                self.train[i]
                for i in rng.integers(len(self.train), size=rng.integers(MOST_PIECES) + 1)
            ]
            if sum(len(frames) for frames, _ in line) <= self.steps:
                lines.append(line)
        return self._batch(lines, self.steps)

    def held_out(self) -> Batch:
        """Every test digit once, in lines of one to five."""
        rng = np.random.default_rng(1)
        pieces, lines = [self.test[i] for i in rng.permutation(len(self.test))], []
        while pieces:
            count = rng.integers(MOST_PIECES) + 1
            lines.append(pieces[:count])
            pieces = pieces[count:]
        return self._batch(lines, max(sum(len(frames) for frames, _ in line) for line in lines))

    def texts(self, tokens: Any, counts: Any) -> list[str]:
        rows = zip(np.asarray(tokens), np.asarray(counts), strict=True)
        return ["".join(self.alphabet[token] for token in row[:count]) for row, count in rows]


def handwriting() -> Task:
    """scikit-learn's 8 x 8 digits (Alpaydin and Kaynak, 1998). A frame is a column of pixels."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pieces = [
        (image.T / 8 - 0.6, str(digit))
        for image, digit in zip(digits.images, digits.target, strict=True)
    ]
    return Task(pieces[:-397], pieces[-397:], "_0123456789", "character", 8 * MOST_PIECES)


def _read_sound(path: pathlib.Path) -> np.ndarray:
    """Mono at `SAMPLE_RATE`, with a peak of about 1. Raises `ValueError` with the cause."""
    from scipy import signal
    from scipy.io import wavfile

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # of tags that it passes over
        warnings.filterwarnings("error", "Reached EOF")
        try:
            rate, samples = wavfile.read(path)
        except Exception as error:  # a damaged header raises many kinds
            raise ValueError(f"it is empty, cut off or not a WAV file ({error})") from error
    if len(samples) * SAMPLE_RATE < WINDOW * rate or not rate:
        raise ValueError(f"it has only {len(samples)} samples")
    sound = samples.reshape(len(samples), -1).mean(1, dtype=np.float64)
    if not np.isfinite(sound).all() or not np.ptp(sound):
        raise ValueError("it is silent, or not finite")
    sound = (sound - sound.mean()) / np.ptp(sound)
    return signal.resample_poly(sound, SAMPLE_RATE, rate)


def _log_mel(sound: np.ndarray, bands: int = 40) -> np.ndarray:
    """25 ms windows every 10 ms, normalised over the recording."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(sound, WINDOW // 2), WINDOW)[::HOP]
    power = abs(np.fft.rfft(windows * np.hanning(WINDOW), 256)) ** 2
    mels = np.log1p(np.fft.rfftfreq(256, 1 / SAMPLE_RATE) / 700)
    centres, gap = np.linspace(0, mels[-1], bands + 2, retstep=True)
    energy = power @ np.maximum(1 - abs(mels[:, None] - centres[1:-1]) / gap, 0)
    logs = np.log(energy + 1e-5 * energy.max() + 1e-12)
    return (logs - logs.mean()) / (logs.std() + 1e-6)


def _recording(path: pathlib.Path) -> tuple[Piece, bool]:
    """The digit in a file, and whether it is for testing. Raises `ValueError` with the cause."""
    name = re.fullmatch(r"(\d)_.+_(\d+)(\D.*)?\.wav", path.name, re.IGNORECASE)
    if not name:
        raise ValueError("it is not named as DIGIT_SPEAKER_TAKE.wav")
    frames, is_test = _log_mel(_read_sound(path)), int(name[2]) < 5
    if len(frames) > SPEECH_STEPS and not is_test:
        raise ValueError(f"it is longer than a training line, {SPEECH_STEPS * HOP / SAMPLE_RATE} s")
    return (frames, WORDS[int(name[1])]), is_test


def speech(folder: pathlib.Path) -> Task:
    """The Free Spoken Digit Dataset (CC BY-SA 4.0), whose takes 0 to 4 are the test split."""
    source = "github.com/Jakobovski/free-spoken-digit-dataset"
    if not folder.is_dir():
        raise SystemExit(f"{folder} is not a folder; expected the recordings folder of {source}")
    train: list[Piece] = []
    test: list[Piece] = []
    for path in sorted(folder.iterdir()):
        try:
            piece, is_test = _recording(path)
        except ValueError as cause:
            print(f"skipped {path.name}: {cause}", file=sys.stderr)
            continue
        (test if is_test else train).append(piece)
    if not train or not test:
        raise SystemExit(
            f"{folder} has {len(train)} training and {len(test)} test recordings; expected files "
            f"such as 7_theo_0.wav and 7_theo_32.wav, from {source}"
        )
    return Task(train, test, "_ " + "".join(sorted(set("".join(WORDS)))), "word", SPEECH_STEPS)
