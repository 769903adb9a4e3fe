"""Scores for a search: by words, by meaning, and the mean of the two. Arrays are indexed by memory number.

Meaning is the cosine to a memory's nearest passage, over every vector: there is no approximate index. Words
are scored by BM25. Each score is divided by its best before they are fused, but the best keyword score counts
as no less than three quarters of what a memory with all of the query's words would get. Otherwise a memory
that shares one stray word with the query would always outrank one that says the same thing in other words.
"""

import math
from typing import NamedTuple

import msgspec
import numpy as np

from cellq_core.api.memory.commands import Embedding
from cellq_core.embedding import vectors
from cellq_core.embedding.vectors import Floats
from cellq_worker.search import vector_cache
from cellq_worker.search.columns import Counters, Numbers, Source, column, numbers_in

FULL_MATCH = 0.75
# BM25 costs microseconds a row. When the words of a fused search match more rows than this, they are scored
# only in the memories that lead by meaning and by which of the words they have.
_SHORTLIST = 2000
_PRECISION = 10_000

_MATCHES = "FROM memory_words WHERE memory_words MATCH ?1"
_BM25 = f"""
WITH scored AS MATERIALIZED (
  SELECT rowid AS number, CAST(bm25(memory_words) * ?2 AS INTEGER) AS score {_MATCHES} AND {{among}})
SELECT json_group_array(number), json_group_array(score) FROM scored"""
_BM25_OF_ALL = _BM25.format(among="1")
# The plus keeps SQLite from starting the match afresh for each row of the list.
_BM25_OF_SOME = _BM25.format(among="+rowid IN (SELECT value FROM json_each(?3))")


class _Term(NamedTuple):
    phrase: str
    matches: Numbers
    # The odds against a memory having it.
    rarity: float

    @property
    def weight(self) -> float:
        return math.log1p(self.rarity)


def rank(
    cell: Source,
    state: Counters,
    phrases: list[str],
    query: Embedding | None,
    wanted: tuple[str, dict[str, str]],
    top_k: int,
) -> list[tuple[int, float]]:
    """The best memories' numbers, with scores from 0 to 1. `wanted` is SQL on `memories`, and its values."""
    allowed = np.ones(cell.db.execute("SELECT max(number) FROM memories").get + 1, np.float32)
    where, values = wanted
    if values:
        allowed[:] = 0
        allowed[column(cell, f"SELECT number FROM memories WHERE {where}", values)] = 1
    terms = [_look_up(cell, phrase, state.memories) for phrase in phrases]
    if query is None:
        scores = _scaled(_keywords(cell, terms, len(allowed), None) * allowed)
    else:
        scores = _fused(cell, terms, _scaled(_meaning(cell, state, query, len(allowed)) * allowed), allowed)
    return [(int(number), float(scores[number])) for number in _leaders(scores, top_k)]


def _fused(cell: Source, terms: list[_Term], meaning: Floats, allowed: Floats) -> Floats:
    least_best = FULL_MATCH * sum(term.weight for term in terms)
    shortlist = None
    if sum(len(term.matches) for term in terms) > 2 * _SHORTLIST:
        rough = np.zeros_like(meaning)
        for term in terms:
            rough[term.matches] += term.weight
        shortlist = _leaders(meaning + _scaled(rough * allowed, least_best), _SHORTLIST)
    keywords = _scaled(_keywords(cell, terms, len(allowed), shortlist) * allowed, least_best)
    return np.asarray((meaning + keywords) / 2, np.float32)


def _scaled(scores: Floats, least_best: float = 0) -> Floats:
    return scores / np.float32(max(float(scores.max()), least_best, 1e-9))


def _leaders(scores: Floats, count: int) -> Numbers:
    """The highest scores above zero, best first; of equals, the newest."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else 0
    numbers = np.flatnonzero((scores >= least) & (scores > 0))[::-1]
    return numbers[np.argsort(-scores[numbers], kind="stable")[:count]]


def _meaning(cell: Source, state: Counters, query: Embedding, size: int) -> Floats:
    direction, scores = vectors.mean(query), np.zeros(size, np.float32)
    for block in vector_cache.blocks(cell, state, query):
        # Unlike a matrix product, this converts the bytes as it goes, and takes no more than one core.
        cosines = np.einsum("ij,j->i", block.records["values"], direction) * block.records["scale"]
        # A memory that points away from the query is still found, last, if nothing better is there.
        np.maximum.at(scores, block.numbers, np.maximum(cosines, np.float32(1e-6)))
    return scores


def _look_up(cell: Source, phrase: str, memories: int) -> _Term:
    matches = column(cell, f"SELECT rowid {_MATCHES}", (phrase,))
    return _Term(phrase, matches, (memories - len(matches) + 0.5) / (len(matches) + 0.5))


def _keywords(cell: Source, terms: list[_Term], size: int, among: Numbers | None) -> Floats:
    scores = np.zeros(size, np.float32)
    listed = () if among is None else (msgspec.json.encode(among.tolist()).decode(),)
    for term in terms:
        if len(term.matches):
            # FTS5 weighs a word at next to nothing once half of the memories have it, as any word does
            # among one or two. So its weight is divided out, and one that stays positive is put in.
            their_weight = math.log(term.rarity) if term.rarity > 1 else 1e-6
            values = term.phrase, -_PRECISION / their_weight, *listed
            numbers, found = map(
                numbers_in, cell.db.execute(_BM25_OF_SOME if listed else _BM25_OF_ALL, values).get
            )
            scores[numbers] += found * (term.weight / _PRECISION)
    return scores
