"""CTC beam search, against its plain-JAX version and Flashlight's decoder on the host."""

import dataclasses
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_seqops as so
from benchmarks.contenders import OURS, Contender, Data, Jitted, Label, Ready
from benchmarks.language import MARK, Language, language, spell

BATCH, WIDTH, WEIGHT = 32, 16, 0.5
_LOCK = threading.Lock()


def _language() -> Language:
    with _LOCK:  # cases load on several threads, and need it only once
        return language()


def _checksums(tokens: Any) -> Any:
    """One number for each row's letters, which a peer with a few other tokens still comes near."""
    return (tokens - 1).clip(0).sum(-1).astype(np.float32)


@dataclasses.dataclass
class Flashlight:
    """The decoder behind torchaudio's `ctc_decoder`. Its log-probabilities are on the host."""

    label: Label
    case: "Decoding"

    def compile(self, data: Data) -> None:
        from flashlight.lib.text import decoder, dictionary
        from flashlight.lib.text.decoder.kenlm import KenLM

        # As many classes as hypotheses. With all classes it would be many times slower.
        options: Any = {"beam_size": WIDTH, "beam_size_token": WIDTH, "beam_threshold": 25.0}
        options |= {"sil_score": 0.0, "log_add": True, "criterion_type": decoder.CriterionType.CTC}
        if not self.case.with_model:
            free = decoder.LexiconFreeDecoderOptions(lm_weight=0.0, **options)
            self._decoder = decoder.LexiconFreeDecoder(free, decoder.ZeroLM(), 1, 0, [])
            return
        words = dictionary.Dictionary([*_language().words, "<unk>"])
        model, trie = KenLM(str(_language().path), words), decoder.Trie(self.case.classes, 1)
        for index, word in enumerate(_language().words):
            _, score = model.score(model.start(False), index)
            classes = spell(word, self.case.class_of)
            # It needs a boundary token after the word, where we have it before.
            trie.insert([*classes[1:], 1] if self.case.classes <= 64 else classes, index, score)
        trie.smear(decoder.SmearingMode.MAX)
        scales = {"lm_weight": WEIGHT * math.log(10), "word_score": 0.0, "unk_score": -math.inf}
        held = decoder.LexiconDecoderOptions(**scales, **options)
        unknown = words.get_index("<unk>")
        self._decoder = decoder.LexiconDecoder(held, trie, model, 1, 0, unknown, [], False)

    def ready(self, data: Data) -> Ready:
        rows = np.array(jax.nn.log_softmax(data.x))

        def call() -> list[Any]:
            return [self._decoder.decode(row.ctypes.data, *row.shape)[0] for row in rows]

        def results() -> list[Any]:
            merged = ([c for c, _ in itertools.groupby(best.tokens)] for best in call())
            return [jnp.array([_checksums(np.array(tokens)) for tokens in merged])]

        return Ready(call, lambda found: found, results, None)


@dataclasses.dataclass(frozen=True)
class Decoding:
    name: str
    frames: int
    classes: int
    with_model: bool = False

    def describe(self) -> str:
        model = ", a 4-gram model of a million entries" * self.with_model
        return f"B={BATCH}, T={self.frames}, V={self.classes}, a beam of {WIDTH}{model}"

    @functools.cached_property
    def class_of(self) -> dict[str, int]:
        return {text: index for index, text in enumerate(_language().tokens(self.classes))}

    def _logits(self) -> np.ndarray:
        """Peaked on the model's own text, with about a token in every four frames. One token in
        six has a rival that is about as likely."""
        rng, words = np.random.default_rng(0), iter(_language().text)
        path = np.zeros((BATCH, self.frames), int)
        for row in path:
            tokens: list[int] = []
            while len(tokens) < self.frames // 4:
                tokens += spell(next(words), self.class_of)
            tokens = [*tokens[1:], 1] if self.classes <= 64 else tokens
            row[2 * np.sort(rng.choice(self.frames // 2, len(tokens), replace=False))] = tokens
        logits = rng.standard_normal((*path.shape, self.classes), np.float32) * 1.5
        peak = 6 + math.log(self.classes)
        np.put_along_axis(logits, path[..., None], peak, 2)
        unsure = np.nonzero((path > 0) & (rng.random(path.shape) < 1 / 6))
        logits[*unsure, rng.integers(2, self.classes, len(unsure[0]))] = rng.normal(
            peak - 1, 1, len(unsure[0])
        )
        return logits

    def data(self) -> Data:
        model = None
        if self.with_model:
            options: Any = {"word_boundary": MARK, "weight": WEIGHT, "open_vocabulary": False}
            model = so.LanguageModel.from_arpa(_language().path, list(self.class_of), **options)
        return Data(jnp.asarray(self._logits()), model, jnp.zeros(BATCH))

    def _ours(self, implementation: Any, x: jax.Array, model: Any) -> jax.Array:
        options: Any = {"language_model": model, "implementation": implementation}
        return _checksums(so.ctc_beam_search(x, beam_width=WIDTH, **options).tokens[:, 0])

    def reference(self) -> Callable | None:
        return functools.partial(self._ours, "xla") if self.frames <= 1000 else None

    def contenders(self, dtype: str, mode: str) -> Iterator[Contender]:
        if (dtype, mode) == ("float32", "forward"):
            yield Jitted(Label(OURS, "", dtype, mode), functools.partial(self._ours, None))
            if reference := self.reference():
                yield Jitted(Label("xla", "reference", dtype, mode), reference)
                yield Flashlight(Label("flashlight", "", dtype, mode), self)


CASES = [
    Decoding("chars-beam", 500, 32),
    Decoding("chars-4-gram", 500, 32, with_model=True),
    Decoding("bpe-beam", 400, 1024),
    Decoding("bpe-4-gram", 400, 1024, with_model=True),
    Decoding("chars-4-gram-ten-times", 5000, 32, with_model=True),
]
