"""A long text that is both in an event and in a piece of a thread is stored once, in the event.

The piece's record then holds a *loan* in place of its value: JSON text, where every other value is a blob.
Nothing outside the file can tell, and a cell's size counts the value.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from cellq_core import threads
from cellq_core.api.records import Node
from cellq_worker.cell import costs
from cellq_worker.cell.state import CellState

# The rowid for a new text. Among other rows, each that is lent would leave a hole that nothing fills.
APART = f"(SELECT ifnull(max(rowid), {-(2**62)}) + 1 FROM records WHERE rowid < 0)"

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_TEXT = msgspec.json.Decoder(str)


class _Loan(NamedTuple):
    """The length of the record's value, and where a JSON string with its text is."""

    value_bytes: int
    sequence: int
    start: int
    end: int


_LOAN = msgspec.json.Decoder(_Loan)


def _piece(string: bytes) -> bytes:
    return threads.pack(Node(threads.BYTES + _TEXT.decode(string).encode()))


def _pieces(cell: CellState, sequence: int, payload: bytes) -> Iterator[tuple[bytes, bytes, str]]:
    """The key, the value and the loan of each piece that the payload has the text of."""
    cell.spend(costs.of_json(payload))
    for string in _STRING.finditer(payload):
        if string.end() - string.start() > threads.LONG_TEXT:
            cell.spend(costs.ROW_WRITTEN)
            try:
                value = _piece(string[0])
            except ValueError:
                continue
            loan = msgspec.json.encode(_Loan(len(value), sequence, *string.span()))
            yield threads.piece_key(value), value, loan.decode()


def lend(cell: CellState, sequence: int, payload: bytes) -> None:
    for key, value, loan in _pieces(cell, sequence, payload):
        gone = cell.run("DELETE FROM records WHERE key = ? AND value = ? RETURNING version", (key, value))
        for (version,) in gone.fetchall():
            cell.run("INSERT INTO records VALUES (?, ?, ?)", (key, version, loan))


def call_in(cell: CellState, sequence: int) -> None:
    """Give their values back to the records that an event has lent to, before it is redacted."""
    payload = cell.run("SELECT payload FROM events WHERE sequence = ?", (sequence,)).get or b""
    for key, value, loan in _pieces(cell, sequence, payload):
        cell.run("UPDATE records SET value = ? WHERE key = ? AND value = ?", (value, key, loan))


def value_of(cell: CellState, stored: bytes | str) -> bytes:
    if isinstance(stored, bytes):
        return stored
    loan = _LOAN.decode(stored)
    # `substr` would read the whole payload for each of its texts.
    with cell.db.blob_open("main", "events", "payload", loan.sequence, False) as payload:
        payload.seek(loan.start)
        string = payload.read(loan.end - loan.start)
    return _piece(string)


def settle_seed(cell: CellState) -> None:
    """A fork's seed has one path's events, so its records cannot borrow from any other."""
    loans = cell.run(
        "SELECT rowid, value FROM seed.records WHERE typeof(value) = 'text'"
        " AND value ->> 1 NOT IN (SELECT sequence FROM seed.events)"
    )
    for rowid, loan in loans.fetchall():
        cell.run("UPDATE seed.records SET value = ? WHERE rowid = ?", (value_of(cell, str(loan)), rowid))
