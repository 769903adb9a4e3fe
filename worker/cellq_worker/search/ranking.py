"""Scores for a search by meaning and by words. Arrays are indexed by the number of a memory or a document.

Meaning is the cosine to the nearest passage, over every vector: there is no approximate index. Words are
scored by BM25, among the memories that the search may give. A word that is common in the language counts for
less, which a few memories could not show by themselves.

Each score is divided by its best before the two are fused, but the best keyword score counts as no less than
a part of what a memory with all of the query's words would get. Otherwise a memory that shares one stray word
with the query would always outrank one that says the same thing in other words. The model also
understands a short sentence better than a long one, so a plain word counts for little in a short memory,
unless that has all of the query's words. A name or an id, which has no rank, always counts in full.

Even a little settles a close call, so a *stray* match counts for nothing: that of a memory which shares only
vague words with the query, such as "like", or which is short and shares only plain words.

A turn of a conversation often makes sense only with those around it, so it gains from them, and from the best
of its conversation. `ops/measure_retrieval.py` measures all of this.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cellq_core.embedding.vectors import Floats
from cellq_worker.search.columns import Numbers
from cellq_worker.search.vector_cache import Block

SATURATION, LENGTH_PART = 1.2, 0.75
FULL_MATCH = 0.4
KEYWORDS = 1.0
# The words of a memory up to which plain keywords are a stray match, and from which they count in full.
SHORT, LONG = 12, 20
# The ranks in the model's vocabulary of the commonest words and of those that count in full.
COMMONEST, RARE, LEAST_WEIGHT = 2000, 8000, 0.5
# What a turn gains, by the place of another relative to it; and from its conversation's best.
NEIGHBOURS = {-2: 0.2, -1: 0.4, 1: 0.2, 2: 0.1}
CONVERSATION = 0.6
# Where there is no such neighbour, this part of the memory's own score stands in.
ALONE = 0.5
# Context is looked up for so many leaders, and so far to each side.
SHORTLIST, REACH = 60, 2 * max(NEIGHBOURS)


class Term(NamedTuple):
    """A word of the query, and the memories that have it: how often, and how many words they have."""

    numbers: Numbers
    counts: Numbers
    lengths: Numbers
    rank: int | None
    is_vague: bool = False


class Stretch(NamedTuple):
    """A turn, and those around it, from the nearest."""

    conversation: str
    before: list[int]
    number: int
    after: list[int]


def nearness(blocks: Iterable[Block], direction: Floats, size: int, absent: float, least: float) -> Floats:
    """The cosine of each one's nearest vector to a vector of unit length."""
    scores = np.full(size, absent, np.float32)
    for block in blocks:
        # Unlike a matrix product, this converts the bytes as it goes, and takes no more than one core.
        cosines = np.einsum("ij,j->i", block.records["values"], direction) * block.records["scale"]
        np.maximum.at(scores, block.numbers, np.maximum(cosines, np.float32(least)))
    return scores


def weight_of(matches: int, population: int, rank: int | None) -> float:
    rarity = math.log1p((population - matches + 0.5) / (matches + 0.5))
    if rank is None:
        return rarity
    part = math.log(max(rank, COMMONEST) / COMMONEST) / math.log(RARE / COMMONEST)
    return rarity * (LEAST_WEIGHT + (1 - LEAST_WEIGHT) * min(part, 1))


def fuse(terms: list[Term], population: int, mean_length: float, size: int, meaning: Floats | None) -> Floats:
    keywords, trusted, matched, telling = np.zeros((4, size), np.float32)
    full = 0.0
    for term in terms:
        weight = weight_of(len(term.numbers), population, term.rank)
        damping = SATURATION * (1 - LENGTH_PART + LENGTH_PART * term.lengths / mean_length)
        scores = weight * (SATURATION + 1) * term.counts / (term.counts + damping)
        keywords[term.numbers] += scores
        if not term.is_vague:
            telling[term.numbers] += term.rank is None or term.lengths > SHORT
        trusted[term.numbers] += scores if term.rank is None else scores * trust_in(term.lengths)
        matched[term.numbers] += 1
        full += weight
    if meaning is None:
        return keywords / _best(keywords)
    trusted[telling == 0] = 0
    counted = np.where(matched == len(terms), keywords, trusted) / _best(keywords, FULL_MATCH * full)
    return np.asarray((meaning / _best(meaning) + KEYWORDS * counted) / (1 + KEYWORDS), np.float32)


def trust_in(lengths: Numbers) -> NDArray[np.float64]:
    return np.minimum(lengths / LONG, 1.0) ** 2


def _best(scores: Floats, least: float = 0) -> np.float32:
    return np.float32(max(float(scores.max()), least, 1e-9))


def leaders(scores: Floats, count: int) -> Numbers:
    """The highest scores above zero, best first; of equals, the newest."""
    numbers = np.flatnonzero(scores)[::-1]
    if count < len(numbers):
        found = scores[numbers]
        numbers = numbers[found >= np.partition(found, -count)[-count]]
    return numbers[np.argsort(-scores[numbers], kind="stable")[:count]]


def in_context(scores: Floats, first: Numbers, stretches: list[Stretch]) -> list[tuple[int, float]]:
    """The leaders and their neighbours, ranked anew. One that has no score of its own is no hit."""
    most = 1 + CONVERSATION + sum(NEIGHBOURS.values())
    found = {number: float(scores[number]) for number in first.tolist()}
    if stretches:
        alone = (1 + CONVERSATION + ALONE * sum(NEIGHBOURS.values())) / most
        found = {number: score * alone for number, score in found.items()}
    best: dict[str, float] = {}
    for conversation, before, leader, after in stretches:
        numbers = [*reversed(before), leader, *after]
        own: list[float] = scores[numbers].tolist()
        best[conversation] = max(best.get(conversation, 0), own[len(before)])
        for at, number in enumerate(numbers):
            if own[at] and abs(at - len(before)) <= max(NEIGHBOURS):
                around = (
                    part * (own[at + step] if 0 <= at + step < len(own) else ALONE * own[at])
                    for step, part in NEIGHBOURS.items()
                )
                found[number] = (own[at] + sum(around) + CONVERSATION * best[conversation]) / most
    return sorted(found.items(), key=lambda each: (-each[1], -each[0]))
