"""The hashes of texts' words, made for many texts at once, since a Python loop would cost ten times as much.

A *strong* hash has 32 bits. It stands for a word, or for two with at most a sign between them, as in an id or
in Chinese. A *weak* one has 16, and stands for any two words in a row. It only has to spare a search for a
phrase most of the cells that have its words apart.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray

from cellq_worker.search.query import Query
from cellq_worker.search.words import ALONE, LETTER, type_word

# Each is a text's number, and in the lower 32 bits a hash.
Keys = NDArray[np.uint64]

_SIGN, _SPACE, _LETTER, _ALONE = range(4)
_BASE, _PAIRING, _MIXING = np.uint32(0x01000193), np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
# Longer texts are cut, with so much overlap that two words of any query are whole in one part.
_BATCH_CHARACTERS, _OVERLAP_CHARACTERS = 2**15, 2**11


@cache
def _kinds() -> NDArray[np.uint8]:
    """By code point. The higher planes have no letters."""
    kinds, planes = np.zeros(0x110000, np.uint8), np.arange(0x40000, dtype="<u4")
    characters = planes.tobytes().decode("utf-32-le", "surrogatepass")
    for kind, members in ((_SPACE, r"\s"), (_LETTER, LETTER), (_ALONE, ALONE)):
        for run in regex.finditer(f"{members}+", characters, regex.V1):
            kinds[run.start() : run.end()] = kind
    return kinds


@cache
def _powers(sign: int) -> NDArray[np.uint32]:
    return np.full(3 * _BATCH_CHARACTERS, pow(int(_BASE), sign, 2**32), np.uint32).cumprod(dtype=np.uint32)


def _characters(text: str) -> tuple[NDArray[np.unsignedinteger[Any]], NDArray[np.uint8]]:
    """Their code points and their kinds."""
    if text.isascii():
        data = text.encode()
        return np.frombuffer(data, np.uint8), np.frombuffer(data.translate(_kinds()[:256].data), np.uint8)
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    return codes, _kinds().take(codes)


def _hash_batch(numbers: list[int], texts: list[str]) -> tuple[Keys, Keys]:
    codes, kinds = _characters(" ".join(["", *texts, ""]))
    is_word, is_letter = kinds >= _LETTER, kinds == _LETTER
    breaks = ~(is_letter[1:] & is_letter[:-1])
    # The character before each word, and each word's last.
    (before,), (last,) = (breaks & is_word[1:]).nonzero(), (breaks & is_word[:-1]).nonzero()
    # A word's hash is a polynomial of its characters, and so a difference of two running sums.
    sums = codes.astype(np.uint32)
    sums *= _powers(1)[: len(codes)]
    sums = sums.cumsum(dtype=np.uint32)
    words = (sums.take(last) - sums.take(before)) * _powers(-1).take(before)
    counts = np.diff(before.searchsorted((np.array([-1, *map(len, texts)]) + 1).cumsum()))
    owners = (np.array(numbers, np.uint64) << np.uint64(32)).repeat(counts)
    pairs = (words[:-1] * _PAIRING + words[1:]) * _MIXING
    is_joined = (before[1:] - last[:-1] <= 1) & (kinds.take(before[1:]) != _SPACE)
    strong = np.concatenate((owners | words, (owners[1:] | pairs).compress(is_joined)))
    return strong, (owners[1:] | pairs >> np.uint32(16))[owners[1:] == owners[:-1]]


def _parts_of(text: str) -> Iterator[str]:
    starts = range(0, len(text), _BATCH_CHARACTERS)
    return (text[at : at + _BATCH_CHARACTERS + _OVERLAP_CHARACTERS] for at in starts)


def hash_texts(texts: Iterable[tuple[int, str]]) -> Iterator[tuple[Keys, Keys]]:
    """The strong and the weak keys of folded texts, in batches."""
    numbers: list[int] = []
    parts: list[str] = []
    characters = 0
    for number, text in texts:
        for part in (text,) if len(text) <= _BATCH_CHARACTERS else _parts_of(text):
            numbers.append(number)
            parts.append(part)
            if (characters := characters + len(part) + 1) >= _BATCH_CHARACTERS:
                yield _hash_batch(numbers, parts)
                numbers, parts, characters = [], [], 0
    yield _hash_batch(numbers, parts)


def hashes_of(query: Query, event_type: str | None) -> list[list[int]]:
    """The strong and the weak hashes that a cell must have."""
    texts = [*map(" ".join, query.terms), type_word(event_type) if event_type else ""]
    kinds = zip(*hash_texts(enumerate(texts)), strict=True)
    return [np.unique(np.concatenate(keys).astype(np.uint32)).tolist() for keys in kinds]
