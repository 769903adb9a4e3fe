"""`TranscriptChannel`: a list that a checkpoint only points at, and that each put adds to.

The pointer's piece links to the whole list, as any channel's value does. Beside it, each put leaves a
*segment*, under the number of its first entry. Two runs that append at one place both want that key, which
is how the second learns to fork. Segment 0 says where the transcript starts.

The rules are those on LangGraph's `_TranscriptWrite`.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgspec
from langgraph.checkpoint.base import TranscriptConflictError
from langgraph.checkpoint.serde.types import _Transcript, _TranscriptEntry, _TranscriptRef, _TranscriptWrite
from msgspec import Struct

from cellq.adapters.base import batches
from cellq.adapters.langgraph.codec import items_of, ref_in
from cellq.adapters.langgraph.layout import Stored
from cellq.adapters.langgraph.pieces import Fetched, Head, Piece, unpack_node
from cellq.adapters.langgraph.thread import Thread
from cellq_core import threads
from cellq_core.api.records import MOST_QUERIES, Node, PutRecord, Record, RecordQuery
from cellq_core.threads import ENTRY, POINTER, SHELF, TRANSCRIPT, pack


class _Segment(Struct, array_like=True):
    channel: str
    first: int
    head: int
    # The transcript that it was forked from, and at which entry.
    fork: tuple[str, int] | None


class _Found(NamedTuple):
    """What the cell has of a transcript."""

    last: _Segment | None
    # Its entries up to the head that was asked for, or further.
    entries: list[Piece]


_unpack_segment = msgspec.msgpack.Decoder(_Segment).decode


def _prefix(namespace: str, transcript_id: str) -> bytes:
    return TRANSCRIPT + threads.key_part(namespace) + threads.key_part(transcript_id)


def _segment_in(record: Record) -> _Segment:
    return _unpack_segment(unpack_node(record.value).data)


def _queries(namespace: str, transcript_id: str, head: int) -> list[RecordQuery]:
    prefix, after_head = _prefix(namespace, transcript_id), (max(head, 0) + 1).to_bytes(8)
    return [
        RecordQuery(prefix=prefix, descending=True, limit=1),
        RecordQuery(prefix=prefix, end=prefix + after_head, descending=True, limit=1, follow=True),
    ]


def _found(last: list[Record], with_head: list[Record], fetched: Fetched) -> _Found:
    entries = items_of(fetched[unpack_node(with_head[0].value).links[0]]) if with_head else []
    return _Found(_segment_in(last[0]) if last else None, entries)


def _message_id(entry: Piece) -> str:
    return entry.data[1:].decode(errors="surrogatepass")


async def get(thread: Thread, namespace: str, ref: _TranscriptRef) -> _Transcript:
    (last, with_head), fetched = await thread.follow(namespace, _queries(namespace, *ref))
    found = _found(last, with_head, fetched)
    if not 0 <= ref.head <= len(found.entries):
        raise ValueError(f"The transcript {ref.transcript_id} has no entry {ref.head}.")
    entries = [
        _TranscriptEntry(number, _message_id(entry), thread.codec.decode_item(entry.links[0]))
        for number, entry in enumerate(found.entries[: ref.head], 1)
    ]
    return _Transcript(
        ref.transcript_id, entries, bool(found.last and found.last.first and found.last.head > ref.head)
    )


def _require(holds: object, write: _TranscriptWrite, rule: str) -> None:
    if not holds:
        raise ValueError(f"The write to the transcript {write.transcript_id} is refused: {rule}.")


class Put:
    """The transcripts among a checkpoint's values. `check` makes what is to be stored for them."""

    def __init__(
        self, thread: Thread, namespace: str, values: dict[str, Any], changed: Collection[str]
    ) -> None:
        self._thread, self._namespace, self._changed = thread, namespace, changed
        self.channels = {
            name: _TranscriptWrite(value[0], value[1], value[1])
            if isinstance(value, _TranscriptRef)
            else value
            for name, value in values.items()
            if isinstance(value, _TranscriptWrite | _TranscriptRef)
        }
        self._added = {
            name: [self._entry(write, each) for each in write.entries]
            for name, write in self.channels.items()
        }
        self.pointers: dict[str, Piece] = {}
        self.lists: list[Piece] = []
        self.records: list[PutRecord] = []

    def _entry(self, write: _TranscriptWrite, entry: _TranscriptEntry) -> Piece:
        _require(isinstance(entry.message_id, str) and entry.message_id, write, "an entry has no message_id")
        data = ENTRY + entry.message_id.encode(errors="surrogatepass")
        return self._thread.memo.piece(data, [self._thread.codec.encode(entry.value)])

    async def check(self, key: bytes, parent_key: bytes | None, parent: Head | None) -> bool:
        """Returns False for a checkpoint that is stored already."""
        carried = {name: piece for name in self.channels if parent and (piece := parent.channels.get(name))}
        if all(
            name in carried
            and name not in self._changed
            and not write.entries
            and ref_in(carried[name]) == (write.transcript_id, write.head)
            for name, write in self.channels.items()
        ):
            self.pointers = carried
            return True
        queries = [RecordQuery(key=each or b"", follow=True) for each in (key, parent_key)]
        for write in self.channels.values():
            queries += _queries(self._namespace, write.transcript_id, write.head)
        (own, parents, *pages), fetched = await self._thread.follow(self._namespace, queries)
        found = {
            name: _found(pages[2 * at], pages[2 * at + 1], fetched) for at, name in enumerate(self.channels)
        }
        pointers = self._pointers_in(own or parents, fetched)
        if own:
            self._check_replay(pointers)
            return False
        by_id = {ref.transcript_id: piece for piece in pointers.values() if (ref := ref_in(piece))}
        written = [write.transcript_id for write in self.channels.values()]
        for name, write in self.channels.items():
            _require(written.count(write.transcript_id) == 1, write, "one put writes it twice")
            self._plan(name, write, found[name], by_id)
        return True

    def _pointers_in(self, checkpoint: list[Record], fetched: Fetched) -> dict[str, Piece]:
        named = unpack_node(checkpoint[0].value).named if checkpoint else {}
        return {
            name: fetched[key]
            for name, key in named.items()
            if name in self.channels and ref_in(fetched[key])
        }

    def _check_replay(self, stored: dict[str, Piece]) -> None:
        for name, write in self.channels.items():
            is_same = name in stored and ref_in(stored[name]) == (write.transcript_id, write.head)
            _require(is_same, write, "the checkpoint is stored with another pointer")
            ids = dict(enumerate(map(_message_id, items_of(stored[name].links[0])), 1))
            if any(ids.get(entry.seq) != entry.message_id for entry in write.entries):
                raise TranscriptConflictError(
                    f"The checkpoint is stored with other entries of {write.transcript_id}."
                )

    def _plan(self, name: str, write: _TranscriptWrite, found: _Found, parents: dict[str, Piece]) -> None:
        transcript_id, base, head, entries, source_id, fork_seq = write
        _require(name in self._changed or not entries, write, "its channel has no new version")
        _require((source_id is None) == (fork_seq is None), write, "a parent and a fork_seq go together")
        fork = None if source_id is None or fork_seq is None else (source_id, fork_seq)
        _require(
            not (found.last and fork) or (found.last and found.last.fork == fork), write, "it forks elsewhere"
        )
        if name not in self._changed:
            _require(
                found.last and base == head and 0 <= head <= len(found.entries),
                write,
                "it is not stored that far",
            )
            kept = found.entries[:head]
        else:
            # The transcript that it goes on from: itself, the one that it forks, or none.
            origin = transcript_id if found.last else source_id
            _require(
                origin is None or origin in parents,
                write,
                "the parent checkpoint does not point at its source",
            )
            kept = items_of(parents[origin].links[0]) if origin else []
            starts_right = base == len(kept) if found.last else 0 <= base == (fork_seq or 0) <= len(kept)
            _require(starts_right, write, f"it cannot start after entry {base}")
            numbers = [entry.seq for entry in entries]
            _require(
                head >= base and numbers == list(range(base + 1, head + 1)),
                write,
                "its entries are not those after its base",
            )
            if entries and found.last and found.last.head > base:
                raise TranscriptConflictError(
                    f"The transcript {transcript_id} already has an entry {base + 1}."
                )
            kept = kept[:base]
        fork = found.last.fork if found.last else fork
        if not found.last:
            self._add_segment(transcript_id, _Segment(name, 0, base, fork), self._thread.codec.list_of(kept))
        whole = self._thread.codec.list_of(kept + self._added[name])
        if entries:
            self._add_segment(transcript_id, _Segment(name, base + 1, head, fork), whole)
        self.pointers[name] = self._thread.memo.piece(POINTER + pack((transcript_id, head)), [whole])

    def _add_segment(self, transcript_id: str, segment: _Segment, entries: Piece) -> None:
        key = _prefix(self._namespace, transcript_id) + segment.first.to_bytes(8)
        self.lists.append(entries)
        self.records.append(PutRecord(key, pack(Node(pack(segment), [entries.key])), 0, linked=True))


async def segments(thread: Thread) -> list[Record]:
    """Those of every branch."""
    return [
        record for start in (b"", SHELF) async for page in thread.scan(start + TRANSCRIPT) for record in page
    ]


async def unneeded(thread: Thread, found: list[Record], kept: Iterable[Stored]) -> list[bytes]:
    """The keys of the segments that lie past what any of these checkpoints points at."""
    channels = {_segment_in(record).channel for record in found}
    keys = {key for stored in kept for name, key in stored.node.named.items() if name in channels}
    heads: dict[str, int] = {}
    for some in batches((RecordQuery(key=key) for key in keys), lambda _: 0, MOST_QUERIES):
        for record in (record for page in await thread.read(some) for record in page):
            if ref := ref_in(Piece(unpack_node(record.value).data, key=record.key)):
                heads[ref.transcript_id] = max(ref.head, heads.get(ref.transcript_id, 0))
    return [
        record.key
        for record in found
        if _segment_in(record).first > heads.get(threads.address_in(record.key.removeprefix(SHELF))[1], -1)
    ]
