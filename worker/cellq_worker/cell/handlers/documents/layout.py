"""How documents lie in records.

A *path* is a namespace's labels, each ended by a NUL, so that `foo` is no prefix of `foobar`. A *name* is a
path, one more NUL, and a key. The records are ordinary ones that a commit or an import could have set to
anything, so one that does not parse counts as absent.

| Key                        | Value                                        |
|----------------------------|----------------------------------------------|
| DOCUMENT, name             | `Stored`                                     |
| VECTORS, name              | the document's vectors                       |
| ORDER, path, NUL, stamp    | the name                                     |
| NAMESPACE, path            | nothing                                      |
| EXPIRY, time, name         | nothing                                      |
| CALLER, caller, name       | nothing                                      |

A *stamp* sorts by the last put: a byte 1, its time and its ordinal. Format 1 has only the first's ordinal.
"""

from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import chain, islice, repeat
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from cellq_core.api.documents import LATEST_MS
from cellq_core.api.erasures import hash_of
from cellq_worker.cell import records
from cellq_worker.cell.state import CellState

T = TypeVar("T")

DOCUMENT, VECTORS, ORDER, NAMESPACE, EXPIRY, CALLER = (bytes([0xFF, kind]) for kind in b"dvonxc")

_NAMES_AT_ONCE = 32

_Ms = Annotated[int, Meta(ge=0, le=LATEST_MS)]


class Stored(Struct, array_like=True, gc=False):
    ordinal: Annotated[int, Meta(ge=0)]
    created_ms: _Ms
    updated_ms: _Ms
    ttl_ms: _Ms | None
    expires_ms: _Ms | None
    value: bytes
    # See `caller_mark`.
    caller: bytes = b""

    def is_live(self, ms: int) -> bool:
        return self.expires_ms is None or ms < self.expires_ms


_STORED = msgspec.msgpack.Decoder(Stored)
_VECTORS = msgspec.msgpack.Decoder(list[bytes])


def path_of(namespace: Sequence[bytes]) -> bytes:
    return b"".join(label + b"\0" for label in namespace)


def labels_of(path: bytes) -> list[bytes]:
    return path.split(b"\0")[:-1]


def name_of(namespace: Sequence[bytes], key: bytes) -> bytes:
    return path_of(namespace) + b"\0" + key


def split_name(name: bytes) -> tuple[bytes, bytes]:
    """The path and the key."""
    path, _, key = (b"\0" + name).partition(b"\0\0")
    return (path + b"\0")[1:], key


def _stamp(stored: Stored) -> bytes:
    return b"\1" + stored.updated_ms.to_bytes(6) + stored.ordinal.to_bytes(8)


def order_keys(name: bytes, stored: Stored) -> tuple[bytes, bytes]:
    """The document's key in its namespace's order, and the one that it has if it was last put in format 1."""
    start = ORDER + split_name(name)[0] + b"\0"
    return start + _stamp(stored), start + stored.ordinal.to_bytes(8)


def caller_mark(caller_id: str | None) -> bytes:
    """Of one length, and so never the start of another."""
    return hash_of(caller_id) if caller_id else b""


def expiry_key(name: bytes, ms: int) -> bytes:
    return EXPIRY + ms.to_bytes(6) + name


def split_expiry(key: bytes) -> tuple[int, bytes]:
    """The time and the name."""
    rest = key.removeprefix(EXPIRY)
    return int.from_bytes(rest[:6].ljust(6, b"\0")), rest[6:]


def _load(cell: CellState, key: bytes, decoder: "msgspec.msgpack.Decoder[T]") -> T | None:
    row = records.get(cell, key)
    try:
        return decoder.decode(row[2]) if row else None
    except (ValueError, RecursionError):
        return None


def load(cell: CellState, name: bytes) -> Stored | None:
    return _load(cell, DOCUMENT + name, _STORED)


def load_vectors(cell: CellState, name: bytes) -> list[bytes]:
    return _load(cell, VECTORS + name, _VECTORS) or []


def in_namespace(path: bytes) -> records.Span:
    return records.with_prefix(ORDER + path + b"\0")


def _stamped(cell: CellState, span: records.Span) -> Iterator[tuple[bytes, bytes]]:
    """A search may go through thousands of namespaces at once, so none keeps a cursor open."""
    start, end = span
    for limit in chain([1], repeat(_NAMES_AT_ONCE)):
        rows = list(islice(records.scan(cell, (start + b"\1", end), descending=True), limit))
        yield from ((key[len(start) :], name) for key, _, name in rows)
        if len(rows) < limit:
            return
        end = rows[-1][0]


def newest_first(cell: CellState, path: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The stamp and name of each document in this very namespace."""
    start, _ = span = in_namespace(path)
    unstamped = (name for _, _, name in records.scan(cell, (start, start + b"\1")))
    stamps = [(_stamp(stored), name) for name in unstamped if (stored := load(cell, name))]
    return merge(_stamped(cell, span), sorted(stamps, reverse=True), reverse=True)


def live(cell: CellState, name: bytes) -> Stored | None:
    stored = load(cell, name)
    return stored if stored and stored.is_live(cell.ms) else None
