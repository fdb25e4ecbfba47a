"""A made-up language for the decoding cases: words, sentences, a 4-gram model, and word pieces."""

import collections
import functools
import pathlib
import string
import tempfile

import numpy as np

MARK = "\u2581"
_ORDER = 4


def _zipf(rng: np.random.Generator, choices: int, count: int) -> np.ndarray:
    weights = 1 / np.arange(2, choices + 2)
    return rng.choice(choices, count, p=weights / weights.sum())


class Language:
    """Its text draws from 20,000 words by Zipf's law. The model has that text's first n-grams."""

    def __init__(self, ngrams: int) -> None:
        rng, words = np.random.default_rng(0), dict[str, None]()
        while len(words) < 20_000:
            letters = _zipf(rng, 26, rng.integers(2, 5 + len(words).bit_length() // 2))
            words["".join(string.ascii_lowercase[letter] for letter in letters)] = None
        self.words = list(words)
        self.text = [self.words[word] for word in _zipf(rng, len(words), ngrams)]
        self._folder = tempfile.TemporaryDirectory()
        self.path = pathlib.Path(self._folder.name, "model.arpa")
        self._write(self._count(ngrams))

    def _count(self, ngrams: int) -> collections.Counter[tuple[str, ...]]:
        counts = collections.Counter[tuple[str, ...]](
            (word,) for word in ("<unk>", "<s>", "</s>", *self.words)
        )
        for end in range(_ORDER, len(self.text)):
            orders = range(1, min(end - _ORDER + 1, _ORDER) + 1)
            counts.update(tuple(self.text[end - order : end]) for order in orders)
            if len(counts) >= ngrams:
                break
        return counts

    def _write(self, counts: collections.Counter[tuple[str, ...]]) -> None:
        """Half of each context's probability is left for backing off."""
        total = sum(count for gram, count in counts.items() if len(gram) == 1)
        sections: list[list[str]] = [[] for _ in range(_ORDER)]
        for gram, count in counts.items():
            share = count / counts[gram[:-1]] / 2 if len(gram) > 1 else count / total
            backoff = "\t-0.30103" * (len(gram) < _ORDER)
            sections[len(gram) - 1].append(f"{np.log10(share):.5f}\t{' '.join(gram)}{backoff}\n")
        with self.path.open("w") as file:
            file.write("\\data\\\n")
            file.writelines(f"ngram {n}={len(lines)}\n" for n, lines in enumerate(sections, 1))
            for order, lines in enumerate(sections, 1):
                file.writelines([f"\n\\{order}-grams:\n", *lines])
            file.write("\n\\end\\\n")

    def tokens(self, classes: int) -> list[str]:
        """The blank, the mark that starts a word, the letters, and the commonest longer pieces."""
        pieces = collections.Counter(
            (MARK + word)[start : start + size]
            for word in self.text[:20_000]
            for size in range(2, 6)
            for start in range(len(word) + 2 - size)
        )
        common = [piece for piece, _ in pieces.most_common(classes)]
        others = common if classes > 64 else list("'-.,")
        return ["", MARK, *string.ascii_lowercase, *others][:classes]


def spell(word: str, classes: dict[str, int]) -> list[int]:
    """With the longest piece first."""
    rest, found = MARK + word, []
    while rest:
        size = next(size for size in range(len(rest), 0, -1) if rest[:size] in classes)
        found.append(classes[rest[:size]])
        rest = rest[size:]
    return found


@functools.cache
def language() -> Language:
    return Language(1_000_000)
