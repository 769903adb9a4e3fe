"""Records, which stand beside a cell's history, and `commit`, which applies several writes as one.

A record is a binary key and value. A value may be a `Node`, which links to other records. The cell then
refuses a link to nothing, sends what a record links to along with it, and can free what nothing links to.
So a client can store a large value as a tree of shared pieces, and send and fetch only those that are new.
"""

from collections.abc import AsyncIterator
from typing import Any

from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import CELL, Asked, Read, Steps, Write, check_count, check_items, declare, recast
from cellq_core.api.cells import Create, Defaults, Patch, Redact
from cellq_core.api.erasures import record_redaction
from cellq_core.api.events import Append, Entry
from cellq_core.api.kv import DeleteKv, SetKv
from cellq_core.api.preemption import if_locked
from cellq_core.errors import BacklogFull, InvalidRequest, OutcomeUnknown, TooLarge, Unavailable
from cellq_core.identity import check_text, new_key

KEY_BYTES = 4096
MOST_OPS = limits.BATCH_EVENTS
MOST_QUERIES = 1000


def check_record_key(key: bytes | None) -> None:
    if key is not None and len(key) > KEY_BYTES:
        raise InvalidRequest(f"A record's key is {len(key)} bytes long; the limit is {KEY_BYTES}.")


class Node(Struct, array_like=True, omit_defaults=True, gc=False):
    """A value that links to other records, in msgpack. `parent` may name a record that is gone."""

    data: bytes
    links: list[bytes] = []
    named: dict[str, bytes] = {}
    parent: bytes | None = None


class Committed(Struct):
    results: list[dict[str, Any]]
    event_sequence: int


class Record(Struct, gc=False):
    """JSON holds the key and the value as base64."""

    key: bytes
    version: int
    value: bytes


class RecordPage(Struct):
    records: list[Record]
    has_more: bool


class RecordsRead(Struct):
    results: list[RecordPage]
    linked: list[Record]


class Keys(Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """One `key`; or the keys that have `prefix` and lie from `start` to just before `end`."""

    key: bytes | None = None
    prefix: bytes | None = None
    start: bytes | None = None
    end: bytes | None = None

    def check(self) -> None:
        bounds = self.prefix, self.start, self.end
        if (self.key is None) == (bounds == (None, None, None)):
            raise InvalidRequest("Name records by a key, or else by a prefix, a start or an end.")
        for key in (self.key, *bounds):
            check_record_key(key)


class PutRecord(Struct, tag_field="op", tag="put_record", omit_defaults=True, forbid_unknown_fields=True):
    """Answers `{version}`. An `expected_version` of 0 means absent."""

    key: bytes
    value: bytes
    expected_version: int | None = None
    # Leave a record that exists as it is, and answer its version.
    if_absent: bool = False
    # The value is a `Node`, and every record that it links to must exist.
    linked: bool = False
    # Erase the value that this replaces, as a deletion would.
    erase: bool = False

    def check(self) -> None:
        check_record_key(self.key)
        check_count("expected_version", self.expected_version)


class DeleteRecords(Keys, tag_field="op", tag="delete_records"):
    """Answers `{deleted}`. What it deletes is erased."""

    audit = "delete_records"
    expected_version: int | None = None

    def check(self) -> None:
        super().check()
        check_count("expected_version", self.expected_version)
        if self.expected_version is not None and self.key is None:
            raise InvalidRequest("An expected_version goes with one key, not with a range.")


class CollectRecords(Struct, tag_field="op", tag="collect_records", forbid_unknown_fields=True):
    """Deletes the records with this prefix that no other record leads to. Answers `{deleted}`."""

    prefix: bytes

    def check(self) -> None:
        check_record_key(self.prefix)
        if not self.prefix:
            raise InvalidRequest("The prefix to collect is empty, which would delete every record.")


class AppendOp(Entry, tag_field="op", tag="append"):
    parent_sequence: int | None = None

    def command(self, preempt: bool) -> Append:
        guard = if_locked(preempt) if preempt or self.parent_sequence is not None else None
        return Append([self.event()], parent_sequence=self.parent_sequence, if_locked=guard)


CommitOp = Append | SetKv | DeleteKv | Patch | Redact | PutRecord | DeleteRecords | CollectRecords
AskedOp = AppendOp | SetKv | DeleteKv | Patch | Redact | PutRecord | DeleteRecords | CollectRecords


class Commit(Write, tag="commit"):
    """Applies all of its ops or none. Answers `Committed`."""

    ops: list[CommitOp]
    expected_sequence: int | None = None
    # The newest event's id. Unlike a sequence, it does not come again in a cell that was deleted and reused.
    expected_event_id: str | None = None
    # How to create the cell if it is missing.
    create: Create | None = None
    # The cell's `updated_at`, as it shows it. Every change but `maintenance` moves it, also a redaction.
    expected_updated_at: str | None = None
    # The records are a LangGraph thread's. See `adoption`.
    thread: bool = False
    defaults: Defaults | None = None
    # The keys of records that must exist.
    expected_records: list[bytes] = []
    # It tidies records. A closed cell takes it, and unless it adds an event it is no activity of the cell's.
    maintenance: bool = False
    # See `adoption`.
    revised: bool = False

    def check(self) -> None:
        if self.maintenance and any(isinstance(op, Write) for op in self.ops):
            raise InvalidRequest("A maintenance commit only puts, deletes and collects records.")
        check_items("expected_records", len(self.expected_records))
        for key in self.expected_records:
            check_record_key(key)
        if sum(max(len(op.events), 1) if isinstance(op, Append) else 1 for op in self.ops) > MOST_OPS:
            raise TooLarge(f"A commit holds at most {MOST_OPS} ops.")
        # Each of these may cost as much as the cell is large, and one of each is enough.
        costly = [type(op) for op in self.ops if isinstance(op, Patch | Redact | CollectRecords)]
        if len(costly) > len(set(costly)):
            raise InvalidRequest("A commit holds at most one patch, one redact and one collect_records.")
        check_count("expected_sequence", self.expected_sequence)
        check_text("expected_event_id", self.expected_event_id or "", limits.ID_BYTES)
        check_text("expected_updated_at", self.expected_updated_at or "", limits.ID_BYTES)
        for part in (self.create, self.defaults, *self.ops):
            if part:
                part.check()

    def request(self) -> object:
        ops = [op.request() if isinstance(op, Write) else op for op in self.ops]
        create = self.create.request() if self.create else None
        request = "commit", ops, self.expected_sequence, self.expected_event_id, create
        # Stored receipts hold the digest of these five.
        later = self.expected_updated_at, self.defaults
        if self.expected_records or self.maintenance:
            return *request, *later, self.expected_records, self.maintenance
        return request if later == (None, None) else (*request, *later)

    @property
    def audit(self) -> str:
        return " ".join(
            sorted({op.audit for op in self.ops if isinstance(op, DeleteKv | Redact | DeleteRecords)})
        )


@declare("commit", "POST", f"{CELL}/commit", Committed)
class CommitOps(Steps):
    """Apply appends, KV and record writes, redactions and patches, all or none."""

    ops: list[AskedOp]
    expected_sequence: int | None = None
    expected_event_id: str | None = None
    create: Create | None = None
    expected_updated_at: str | None = None
    thread: bool = False
    defaults: Defaults | None = None
    preempt: bool = False
    expected_records: list[bytes] = []
    maintenance: bool = False

    def command(self) -> Commit:
        if self.preempt and not any(isinstance(op, AppendOp) for op in self.ops):
            raise InvalidRequest("Only a commit with an append can preempt a lock.")
        ops = [op.command(self.preempt) if isinstance(op, AppendOp) else op for op in self.ops]
        return recast(self, Commit, ops=ops, revised=True)

    def check(self) -> None:
        self.command().check()

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        key = new_key() if asked.key is None else asked.key
        result = await asked.write(self.command(), key)
        for op in self.ops:
            if isinstance(op, Redact):
                try:
                    await record_redaction(asked, op.sequences, op.keys, key)
                except (BacklogFull, OutcomeUnknown, Unavailable) as error:
                    message = f"The commit applied, but its redaction was not recorded; ask again. {error}"
                    raise OutcomeUnknown(message, key) from None
        yield result


class RecordQuery(Keys):
    descending: bool = False
    limit: int | None = None
    # False leaves every value empty.
    values: bool = True
    # After each record come those whose keys start with this and then its key.
    join: bytes | None = None
    # Add all that the records lead to by links to the result's `linked`.
    follow: bool = False
    # After each record come its ancestors, until each of these names was a named link of one. Of their links
    # and their joined records, only those with a name that is still sought count.
    lineage: list[str] | None = None

    def check(self) -> None:
        super().check()
        check_record_key(self.join)
        check_count("limit", self.limit, 0, limits.INTEGER - 1)


@declare("read_records", "POST", f"{CELL}/read", RecordsRead)
class ReadRecords(Read, tag="read_records"):
    """Answer several record queries from one state of the cell."""

    queries: list[RecordQuery]
    # The caller holds these records, and all that they lead to.
    known: list[bytes] = []

    def check(self) -> None:
        if len(self.queries) > MOST_QUERIES:
            raise TooLarge(f"A read holds at most {MOST_QUERIES} queries.")
        names = sum(len(query.lineage or ()) for query in self.queries)
        check_items("known keys and lineage names", len(self.known) + names)
        for query in self.queries:
            query.check()
