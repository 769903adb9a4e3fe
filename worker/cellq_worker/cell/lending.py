"""What is both in an event and in a piece of a thread is stored once, in the event.

The piece's record then holds a *loan* in place of its value: JSON text, where every other value is a blob.
Nothing outside the file can tell, and a cell's size counts the value. There are two kinds:

- A long text's is `[length, sequence, start, end]`: where the event has it, as a JSON string.
- A message's is `[length, sequence, rest]`: the value in base64, deflated against the event. That slows a
  write, so only pruning does it. The event cannot be redacted for as long as the piece is there.

A piece's key is the hash of its value, and so the checksum of whatever a loan gives back.
"""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import msgspec

from cellq_core import threads
from cellq_core.api.records import Node
from cellq_worker.cell import costs
from cellq_worker.cell.schema import BadCellFile
from cellq_worker.cell.state import CellState

# The rowid for a new text. Among other rows, each that is lent would leave a hole that nothing fills.
APART = f"(SELECT ifnull(max(rowid), {-(2**62)}) + 1 FROM records WHERE rowid < 0)"

# An event lends its JSON strings of more bytes than this. Stored loans depend on it, so it never changes.
_LENT_BYTES = 200
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_TEXT = msgspec.json.Decoder(str)


class _Loan(NamedTuple):
    """The length of the record's value, and where a JSON string with its text is."""

    value_bytes: int
    sequence: int
    start: int
    end: int


_LOAN = msgspec.json.Decoder(_Loan)
_MESSAGE_LOAN = msgspec.json.Decoder(tuple[int, int, str])

# LangChain's messages are mostly this.
_USUAL_BYTES = (
    b"\x94\xbclangchain_core.messages.tool\xabToolMessage\xactool_call_id\xa8artifact\xc0\xa6status\xa7success"
    b"\x94\xbalangchain_core.messages.ai\xa9AIMessage\x89\xa7content"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa2ai\xa4name\xc0\xa2id\xd9"
    b"\xaatool_calls\x90\xb2invalid_tool_calls\x90\xaeusage_metadata\xc0\xb3model_validate_json\x91\xc4\x11p"
    b"v\x92\xa7msgpack\x92\xc4\x94\xbdlangchain_core.messages.human\xacHumanMessage\x86\xa7content"
    b"\xb1additional_kwargs\x80\xb1response_metadata\x80\xa4type\xa5human\xa4name\xc0\xa2id\xd9"
)
# Beside a longer event or piece, the saving is not worth the time.
_MESSAGE_BYTES = 8 * 2**10


def _piece(string: bytes) -> bytes:
    return threads.pack(Node(threads.BYTES + _TEXT.decode(string).encode()))


def _pieces(cell: CellState, sequence: int, payload: bytes) -> Iterator[tuple[bytes, bytes, str]]:
    """The key, the value and the loan of each piece that the payload has the text of."""
    cell.spend(costs.of_json(payload))
    for string in _STRING.finditer(payload):
        if string.end() - string.start() > _LENT_BYTES:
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


def _dictionary(cell: CellState, sequence: int) -> bytes:
    """Stored loans need every byte of this to stay as it is."""
    payload: bytes = cell.run("SELECT payload FROM events WHERE sequence = ?", (sequence,)).get
    return b"".join([payload, *(key for key, _, _ in _pieces(cell, sequence, payload)), _USUAL_BYTES])


def lend_message(cell: CellState, sequence: int, key: bytes) -> None:
    """The record is the piece that this event was made from."""
    value = cell.run(
        "SELECT value FROM records, events WHERE records.key = ? AND sequence = ?"
        " AND typeof(value) = 'blob' AND max(length(value), length(payload)) <= ?",
        (key, sequence, _MESSAGE_BYTES),
    ).get
    if value and threads.piece_key(value) == key:
        cell.spend(4 * costs.ROW_WRITTEN)
        deflate = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=_dictionary(cell, sequence))
        rest = b64encode(deflate.compress(value) + deflate.flush()).decode()
        if len(loan := msgspec.json.encode((len(value), sequence, rest))) < len(value):
            cell.run("UPDATE records SET value = ? WHERE key = ?", (loan.decode(), key))


def is_text(stored: bytes | str) -> bool:
    """Whether it is a long text's loan."""
    return isinstance(stored, str) and not stored.endswith('"]')


def value_of(cell: CellState, key: bytes, stored: bytes | str) -> bytes:
    if isinstance(stored, bytes):
        return stored
    with suppress(ValueError, zlib.error):
        if threads.piece_key(value := _lent(cell, stored)) == key:
            return value
    raise BadCellFile("The cell's file is damaged: a message of its thread does not match its checksum.")


def _lent(cell: CellState, stored: str) -> bytes:
    if not is_text(stored):
        _, sequence, rest = _MESSAGE_LOAN.decode(stored)
        return zlib.decompressobj(-zlib.MAX_WBITS, _dictionary(cell, sequence)).decompress(b64decode(rest))
    loan = _LOAN.decode(stored)
    # `substr` would read the whole payload for each of its texts.
    with cell.db.blob_open("main", "events", "payload", loan.sequence, False) as payload:
        payload.seek(loan.start)
        string = payload.read(loan.end - loan.start)
    return _piece(string)


def settle_seed(cell: CellState) -> None:
    """A fork's seed has one path's events, so its records cannot borrow from any other."""
    loans = cell.run(
        "SELECT rowid, key, value FROM seed.records WHERE typeof(value) = 'text'"
        " AND value ->> 1 NOT IN (SELECT sequence FROM seed.events)"
    )
    for rowid, key, loan in list(loans):
        cell.run("UPDATE seed.records SET value = ? WHERE rowid = ?", (value_of(cell, key, loan), rowid))
