"""Gathering from a branch what `search.ranking` scores. Arrays are indexed by the memories' numbers."""

from collections.abc import Iterator

import msgspec
import numpy as np
from numpy.typing import NDArray

from cellq_core.api.memory.commands import MESSAGE_TYPE, Embedding, SearchMemories
from cellq_core.embedding import vectors
from cellq_core.embedding.vectors import Floats
from cellq_worker.cell import costs
from cellq_worker.cell.handlers.memory import store, words
from cellq_worker.cell.handlers.memory.filters import Wanted, wanted_by
from cellq_worker.cell.handlers.memory.layout import COUNT_BITS, IS_UNOWNED_SUMMARY, LENGTH_BITS
from cellq_worker.cell.state import CellState
from cellq_worker.search import ranking, vector_cache
from cellq_worker.search.columns import Numbers, column
from cellq_worker.search.escapes import without_colours
from cellq_worker.search.query import parse_query

_AROUND = """(SELECT json_group_array(number) FROM (
  SELECT number FROM memories AS other INDEXED BY memories_by_session
  WHERE (other.owner, other.session_id, other.type) = (turn.owner, turn.session_id, turn.type)
    AND other.number {} turn.number ORDER BY number {} LIMIT :reach))"""
_STRETCHES = f"""
SELECT json_group_array(json_array(
  owner || ' ' || session_id,
  json({_AROUND.format("<", "DESC")}), number, json({_AROUND.format(">", "ASC")})))
FROM json_each(:numbers) CROSS JOIN memories AS turn ON number = value
WHERE turn.type = '{MESSAGE_TYPE}' AND session_id IS NOT NULL"""
_UNOWNED_SUMMARIES = f"SELECT number FROM memories INDEXED BY summaries_by_owner WHERE {IS_UNOWNED_SUMMARY}"
_decode_stretches = msgspec.json.Decoder(list[ranking.Stretch]).decode


def find(cell: CellState, op: SearchMemories) -> list[tuple[int, float]]:
    """The best memories' numbers, with scores from 0 to 1."""
    wanted, db = wanted_by(cell, op.filter), cell.db
    memories, all_words = db.execute(
        f"SELECT total(memories), total(words) FROM owners WHERE {wanted.of_owners}"
    ).get
    if not memories:
        return []
    allowed = np.full(db.execute("SELECT max(number) FROM memories").get + 1, not wanted.narrows)
    if wanted.narrows:
        found = column(db, f"SELECT number FROM memories WHERE {wanted.where}", wanted.values)
        allowed[found] = True
        population = len(found)
    else:
        gone = f"SELECT number FROM memories WHERE expires_ms <= :now_ms AND +{wanted.of_owners}"
        if wanted.is_for_caller:
            gone += f" UNION ALL {_UNOWNED_SUMMARIES}"
        allowed[left_out := column(db, gone, wanted.values)] = False
        population = int(memories) - len(left_out)
    terms = []
    for word, spelling in words.of_query(op.text).items():
        bare = words.unsigned(word)
        entries = column(
            db, f"SELECT entry FROM words WHERE {wanted.of_owners} AND word = ?", (bare or word,)
        )
        entries = entries[allowed[entries >> COUNT_BITS + LENGTH_BITS]]
        if bare:
            entries = entries[_has_name(cell, entries >> COUNT_BITS + LENGTH_BITS, word)]
        counts, lengths = entries >> LENGTH_BITS & 2**COUNT_BITS - 1, entries & 2**LENGTH_BITS - 1
        numbers = entries >> COUNT_BITS + LENGTH_BITS
        is_vague = spelling in words.VAGUE_WORDS
        terms.append(ranking.Term(numbers, counts, lengths, op.ranks.get(spelling), is_vague))
    meaning = _meaning(cell, wanted, op.embedding, len(allowed)) * allowed if op.embedding else None
    scores = ranking.fuse(terms, population, max(all_words / memories, 1), len(allowed), meaning)
    first = ranking.leaders(scores, max(op.top_k, ranking.SHORTLIST))
    asked = {"numbers": msgspec.json.encode(first.tolist()).decode(), "reach": ranking.REACH}
    stretches = _decode_stretches(db.execute(_STRETCHES, asked).get)
    return ranking.in_context(scores, first, stretches)[: op.top_k]


def _has_name(cell: CellState, numbers: Numbers, name: str) -> NDArray[np.bool_]:
    """The table of words has no signs, so only a memory's text tells `C++` from `C`."""
    cell.spend(costs.QUERY_CHUNK)
    query, found = parse_query(name), []
    for number in numbers.tolist():
        content = cell.db.execute("SELECT content FROM memories WHERE number = ?", (number,)).get
        cell.spend(costs.ROW_WRITTEN + costs.BYTE_EXAMINED * len(content))
        found.append(query.find(without_colours(content)) is not None)
    return np.array(found, np.bool_)


def _meaning(cell: CellState, wanted: Wanted, query: Embedding, size: int) -> Floats:
    blocks = (
        block
        for owner in ([None] if wanted.owners is None else wanted.owners)
        for block in vector_cache.blocks(_shelf(cell, owner, query))
    )
    # A memory that points away from the query is still found, last, if nothing better is there.
    return ranking.nearness(blocks, vectors.mean(query), size, absent=0, least=1e-6)


def _shelf(cell: CellState, owner: int | None, query: Embedding) -> vector_cache.Shelf:
    state, whose = store.state_of(cell), "true" if owner is None else f"owner = {owner}"

    def read(after_serial: int) -> Iterator[tuple[int, int, bytes]]:
        where = f"{whose} AND serial > ? AND space = ?"
        return cell.db.execute(
            f"SELECT serial, number, data FROM vectors WHERE {where} ORDER BY serial",
            (after_serial, query.space),
        )

    return vector_cache.Shelf(
        cell.path,
        (owner, query.space),
        vectors.record(query.dimensions),
        state.removed_vectors,
        state.last_serial,
        lambda: column(cell.db, f"SELECT serial FROM vectors WHERE {whose}"),
        read,
    )
