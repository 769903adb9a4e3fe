"""Finding the events of the active branch that match a query. This, not the index, decides what is a hit."""

from collections.abc import Iterator
from itertools import islice

from cellq_core.api.search import SearchCell
from cellq_core.json.values import fields
from cellq_core.transcript.reading import read
from cellq_worker.cell import costs, events
from cellq_worker.cell.chunks import joined
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState
from cellq_worker.search.query import parse_query
from cellq_worker.search.snippets import snippet_of
from cellq_worker.search.words import text_of

_ESCAPE_COST = 256


def _hits(cell: CellState, op: SearchCell) -> Iterator[bytes]:
    query = parse_query(op.q)
    chunks = sum(map(len, query.terms))
    cell.spend(costs.QUERY_CHUNK * chunks)
    rows = events.scan(
        cell,
        "sequence, event_type, created_at, payload",
        first=min(op.since, cell.header.event_sequence) + 1,
        where=events.only_shown("(?3 IS NULL OR event_type = ?3)", op.shown_types),
        values=(op.event_type,),
    )
    for sequence, event_type, created_at, payload in rows if chunks else ():
        cell.spend(costs.of_turn(payload) + len(payload) * (costs.BYTE_EXAMINED + chunks))
        cell.spend(_ESCAPE_COST * sum(map(payload.count, b"\\%&")))
        text = text_of(event_type, payload)
        if query.find(text) is not None:
            cell.spend(costs.of_turn(payload) + len(payload) * costs.BYTE_EXAMINED)
            turn = read(event_type, payload)
            yield fields(
                cell_id=cell.id,
                sequence=b"%d" % sequence,
                snippet=snippet_of(query, turn, text),
                event_type=event_type,
                role=turn.role,
                created_at=created_at,
            )


@reads(SearchCell, scans=lambda header, op: header.event_sequence - op.since, shows_thread=True)
def search_cell(cell: CellState, op: SearchCell) -> Iterator[bytes]:
    hits = _hits(cell, op)
    yield from joined(b'{"hits":[', islice(hits, op.limit), b'],"has_more":')
    yield b"true}" if next(hits, None) else b"false}"
