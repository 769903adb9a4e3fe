"""Pieces: immutable records, named by the hash of their content, that link into trees.

A name stands for one content for ever, so what a client remembers of a piece cannot be out of date. Only
its belief that the cell holds the piece can be, and the cell checks that whenever a record links to it.

A saver remembers some 300,000 pieces, and each full pass of Python's collector would stop its program for
half a second to go over them. They can form no cycle, so they are made of what the collector does not track.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

import msgspec
from msgspec import Struct

from cellq_core.api.records import Node, PutRecord, Record
from cellq_core.errors import KeyNotFound
from cellq_core.threads import pack, piece_key

unpack_node = msgspec.msgpack.Decoder(Node).decode

# What Python spends on a piece beside its bytes.
_OVERHEAD_BYTES = 250
_HEADS = 32

# A value's type and its exact state, as `marshal` writes them.
Snapshot = bytes


class Piece(Struct, gc=False, eq=False):
    """One with no data is only the name of a piece that the cell has."""

    data: bytes
    links: tuple["Piece", ...] = ()
    key: bytes = b""
    # What the serializer made of it, once it has been asked.
    snapshot: Snapshot | None = None

    def __post_init__(self) -> None:
        self.key = self.key or piece_key(self.value())

    def value(self) -> bytes:
        return pack(Node(self.data, [link.key for link in self.links]))

    def put(self) -> PutRecord:
        return PutRecord(self.key, self.value(), if_absent=True, linked=bool(self.links))


class Head(Struct, gc=False):
    """A checkpoint that the next one may build on."""

    versions: dict[str, str | int | float]
    channels: dict[str, Piece]


class Memo:
    """What a saver remembers of one thread. Every change is a single step, so threads can share it."""

    def __init__(self, serde: object = None) -> None:
        # Snapshots hold only for the serializer that made them.
        self.serde = serde
        # The pieces that the cell is believed to hold. With a piece come all that it leads to.
        self.stored: dict[bytes, Piece] = {}
        self.by_snapshot: dict[Snapshot, Piece] = {}
        # By namespace and checkpoint id, the newest last.
        self.heads: dict[tuple[str, str], Head] = {}
        self.size_bytes = _OVERHEAD_BYTES

    def piece(self, data: bytes, links: Sequence[Piece] = ()) -> Piece:
        made = Piece(data, tuple(links))
        return self.stored.get(made.key, made)

    def note_snapshot(self, snapshot: Snapshot, piece: Piece) -> None:
        self.by_snapshot[snapshot] = piece
        self.size_bytes += len(snapshot) + _OVERHEAD_BYTES

    def note_stored(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            if self.stored.setdefault(piece.key, piece) is piece:
                self.size_bytes += len(piece.data) + 8 * len(piece.links) + _OVERHEAD_BYTES

    def note_head(self, namespace: str, checkpoint_id: str, head: Head) -> None:
        self.heads.pop((namespace, checkpoint_id), None)
        self.heads[namespace, checkpoint_id] = head
        for old in list(self.heads)[:-_HEADS]:
            self.heads.pop(old, None)

    def known(self, namespace: str) -> dict[bytes, Piece]:
        """A few pieces that cover the newest head, and nearly all of it if someone has appended since."""
        heads = [head for (name, _), head in list(self.heads.items()) if name == namespace]
        known = {}
        for piece in heads[-1].channels.values() if heads else ():
            known[piece.key] = piece
            while piece.links:
                known.update({link.key: link for link in piece.links})
                piece = piece.links[-1]
        return known


def unsent(roots: Iterable[Piece], stored: dict[bytes, Piece]) -> list[Piece]:
    """The pieces under `roots` that are not `stored`, each after those that it links to."""
    found: dict[bytes, Piece] = {}

    def visit(piece: Piece) -> None:
        if piece.data and piece.key not in stored and piece.key not in found:
            for link in piece.links:
                visit(link)
            found[piece.key] = piece

    for root in roots:
        visit(root)
    return list(found.values())


class Fetched:
    """The pieces of one read: those that came with it, and those that it was told to leave out."""

    def __init__(self, memo: Memo, known: dict[bytes, Piece], linked: list[Record]) -> None:
        self._memo, self._known = memo, known
        self._values = {record.key: record.value for record in linked}

    def __getitem__(self, key: bytes) -> Piece:
        if piece := self._known.get(key) or self._memo.stored.get(key):
            return piece
        if key not in self._values:
            raise KeyNotFound("The thread's cell lacks a record that a checkpoint needs; was it edited?")
        node = unpack_node(self._values[key])
        piece = Piece(node.data, tuple(self[link] for link in node.links), key)
        self._memo.note_stored([piece])
        return piece


class Memos:
    """The memos of the threads that were used last, within a bound on their size."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._memos: OrderedDict[Hashable, tuple[Memo, int]] = OrderedDict()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def get(self, thread: Hashable, serde: object = None) -> Memo:
        with self._lock:
            entry = self._memos.get(thread)
            if entry is None or entry[0].serde is not serde:
                entry = self._memos[thread] = Memo(serde), entry[1] if entry else 0
            self._memos.move_to_end(thread)
            return entry[0]

    def settle(self, thread: Hashable) -> None:
        """Count what the thread's memo has grown by, and forget others, or that one, to make room."""
        with self._lock:
            if entry := self._memos.get(thread):
                memo, size_bytes = entry[0], entry[0].size_bytes
                self._memos[thread] = memo, size_bytes
                self._size_bytes += size_bytes - entry[1]
            while self._size_bytes > self._most_bytes:
                self._size_bytes -= self._memos.popitem(last=False)[1][1]

    def forget(self, thread: Hashable) -> None:
        with self._lock:
            if entry := self._memos.pop(thread, None):
                self._size_bytes -= entry[1]

    def clear(self) -> None:
        with self._lock:
            self._memos.clear()
            self._size_bytes = 0
