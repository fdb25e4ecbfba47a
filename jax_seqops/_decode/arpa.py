"""Reads an ARPA file's n-grams into arrays."""

import array
import codecs
import dataclasses
import gzip
import itertools
import math
import operator
import os
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
from tqdm import tqdm  # type: ignore[import-untyped]

MOST_NGRAMS, HIGHEST_ORDER = 2**28, 32
_NEVER = -99.0  # the format's logarithm of 0
_LINES_AT_ONCE = 256


class ArpaError(ValueError):
    """A fault in a line of the file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"line {line}: {message}")


@dataclasses.dataclass
class Section:
    """The n-grams of one order, with natural logarithms."""

    words: np.ndarray
    """`[count, order]`, as indices into the vocabulary."""
    log_probabilities: np.ndarray
    backoffs: np.ndarray
    lines: np.ndarray


def _shown(fields: list[bytes]) -> str:
    return repr(b" ".join(fields)[:80].decode(errors="replace"))


class _Reader:
    """Works on bytes: only ASCII space parts fields, and a word may hold any other."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile) -> None:
        self.line, self.vocabulary = 0, list[str]()
        self._indices: dict[bytes, int] = {}
        self._file, self._lines = file, self._filled_lines()

    def _take(self, count: int) -> list[list[bytes]]:
        """The fields of up to that many lines."""
        rows: list[list[bytes]] = []
        try:
            rows.extend(map(bytes.split, itertools.islice(self._file, count)))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            message = f"the gzip stream is damaged: {error}"
            raise ArpaError(self.line + len(rows) + 1, message) from None
        self.line += len(rows)
        return rows

    def _filled_lines(self) -> Iterator[list[bytes]]:
        while rows := self._take(1):
            yield from filter(None, rows)

    def _next(self, expected: str) -> list[bytes]:
        if fields := next(self._lines, None):
            return fields
        raise ArpaError(self.line, f"the file is cut off here; expected {expected}")

    def _require(self, fields: list[bytes], title: str) -> None:
        if fields != [title.encode()]:
            raise ArpaError(self.line, f"found {_shown(fields)}; expected {title}, by the counts")

    def _counts(self) -> list[int]:
        """Reads up to the first section's title."""
        if not any(f[0].removeprefix(codecs.BOM_UTF8) == b"\\data\\" for f in self._lines):
            raise ArpaError(self.line, "no line says \\data\\; expected an ARPA file in UTF-8")
        counts: list[int] = []
        while (fields := self._next("the n-grams"))[0] == b"ngram" or not counts:
            order = len(counts) + 1
            if not (found := re.fullmatch(rb"ngram%d=(\d{1,18})" % order, b"".join(fields))):
                raise ArpaError(self.line, f"found {_shown(fields)}; expected ngram {order}=COUNT")
            counts.append(int(found[1]))
            if sum(counts) > MOST_NGRAMS or order > HIGHEST_ORDER:
                raise ArpaError(
                    self.line,
                    f"the model has {sum(counts)} n-grams up to order {order}; expected at most "
                    f"{MOST_NGRAMS}, up to order {HIGHEST_ORDER}",
                )
        self._require(fields, "\\1-grams:")
        return counts

    def _new_word(self, word: bytes) -> int:
        if word not in self._indices:
            self.vocabulary.append(word.decode())
        return self._indices.setdefault(word, len(self._indices))

    def _parse(self, rows: list[list[bytes]], order: int) -> tuple[list[int], list[float]]:
        """Each row's words, and its two numbers."""
        if not set(map(len, rows)) <= {order + 1, order + 2}:
            raise ValueError
        numbers = [0.0] * (2 * len(rows))
        numbers[::2] = [float(row[0]) for row in rows]
        numbers[1::2] = [float(row[-1]) if len(row) > order + 1 else 0.0 for row in rows]
        words = itertools.chain.from_iterable(map(operator.itemgetter(slice(1, order + 1)), rows))
        return list(
            map(self._new_word if order == 1 else self._indices.__getitem__, words)
        ), numbers

    def _blame(self, row: list[bytes], line: int, order: int, place: str) -> None:
        """Raises if the fault is in this row."""
        try:
            self._parse([row], order)
        except KeyError as error:
            raise ArpaError(line, f"{_shown([*error.args])} is no 1-gram") from None
        except UnicodeDecodeError:
            raise ArpaError(line, f"{_shown(row)} is not UTF-8") from None
        except ValueError:
            form = f"a log-probability, {order} words and perhaps a back-off"
            raise ArpaError(line, f"found {_shown(row)}; expected {place}: {form}") from None

    def _section(self, order: int, count: int, progress: tqdm) -> Section:
        words, lines, numbers = array.array("i"), array.array("I"), array.array("f")
        while len(lines) < count:
            first = self.line + 1
            if not (rows := self._take(min(count - len(lines), _LINES_AT_ONCE))):
                self._next(f"{count} {order}-grams")
            places = list(itertools.compress(itertools.count(first), rows))
            rows = list(filter(None, rows))
            try:
                new_words, new_numbers = self._parse(rows, order)
            except (KeyError, ValueError):
                for index, (row, line) in enumerate(zip(rows, places, strict=True), len(lines) + 1):
                    self._blame(row, line, order, f"{order}-gram {index} of {count}")
                raise
            words.fromlist(new_words)
            numbers.fromlist(new_numbers)
            lines.fromlist(places)
            progress.update(len(rows))

        values = np.frombuffer(numbers, np.float32).reshape(-1, 2)
        if (wrong := ~((values[:, 0] <= 0) & (values[:, 1] < -_NEVER))).any():
            raise ArpaError(
                lines[wrong.argmax()], "expected a log-probability up to 0, and a finite back-off"
            )
        values = np.where(values < -1e30, _NEVER, values) * np.float32(math.log(10)) + 0  # no -0
        ngrams = np.frombuffer(words, np.int32).reshape(-1, order)
        return Section(ngrams, values[:, 0], values[:, 1], np.frombuffer(lines, np.uint32))

    def sections(self) -> list[Section]:
        counts, sections = self._counts(), []
        options: Any = {"desc": "reading", "unit": " n-grams", "unit_scale": True, "leave": False}
        with tqdm(total=sum(counts), disable=None, **options) as progress:
            for order, count in enumerate(counts, 1):
                sections.append(self._section(order, count, progress))
                title = f"\\{order + 1}-grams:" if order < len(counts) else "\\end\\"
                self._require(self._next(title), title)
        # Reading to the end also has gzip compare its checksum.
        if fields := next(self._lines, None):
            raise ArpaError(self.line, f"found {_shown(fields)}; expected nothing after \\end\\")
        return sections


def read(path: str | os.PathLike[str]) -> tuple[list[str], list[Section]]:
    """The vocabulary, and the n-grams by order."""
    with open(os.fspath(path), "rb") as file:
        if file.peek().startswith(b"mmap lm "):
            raise ArpaError(
                1, "this is KenLM's binary format; expected the ARPA file it was made of"
            )
        reader = _Reader(gzip.GzipFile(fileobj=file) if file.peek()[:2] == b"\x1f\x8b" else file)
        return reader.vocabulary, reader.sections()
