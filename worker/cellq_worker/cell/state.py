"""What a handler works on: a connection, the cell's header, and the position of the command at hand.

The header lives in memory and is written at commit, so a command pays only for its own rows. It is stored in
two parts, since the counters change with every command and the description, which may be large, seldom does.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from datetime import datetime
from pathlib import Path

import apsw
import msgspec
from msgspec import Raw, Struct

from cellq_core import limits, threads
from cellq_core.api import documents, shapes
from cellq_core.api.preemption import IfLocked
from cellq_core.errors import (
    CellClosed,
    CellLocked,
    CellNotFound,
    LockLost,
    Refused,
    SequenceConflict,
    TooLarge,
)
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of, position_at, rfc3339
from cellq_worker.cell import costs, schema
from cellq_worker.cell.duty import NO_DUTY, Duty, Lock
from cellq_worker.cell.schema import BadCellFile

# What each event, change, checkpoint and record adds to a cell's size, beside the user's own bytes.
ROW_BYTES = 100
_DEFERRED_BYTES = 64 * 2**10

SqlRow = tuple[bytes | str | int | None, ...]

NOT_FOUND = "There is no cell with this id."

HEADER_PART, DESCRIPTION_PART, SWEEP_PART = 1, 2, 3

# The length of a record's value, which may be only lent to it (see `lending`).
VALUE_BYTES = "iif(typeof(value) = 'text', value ->> 0, length(value))"

_SIZE = f"""
SELECT (SELECT total({ROW_BYTES} + length(payload) + octet_length(event_type)
                     + ifnull(octet_length(turn_id), 0) + ifnull(octet_length(key), 0)) FROM main.events)
     + (SELECT total({ROW_BYTES} + octet_length(key) + ifnull(length(value), 0)) FROM main.changes)
     + (SELECT total({ROW_BYTES} + octet_length(label)) FROM main.checkpoints)
     + (SELECT total({ROW_BYTES} + length(key) + {VALUE_BYTES}) FROM main.records)
"""


class Thread(Struct, frozen=True, omit_defaults=True, gc=False):
    """An adopted LangGraph thread. See the package `thread`."""

    # Where its conversation was last taken from: a checkpoint, a channel of that, and the channel's value.
    checkpoint_version: int = 0
    channel: str = ""
    piece: bytes = b""
    is_delta: bool = False
    runs: bytes = b""
    # The highest checkpoint id that any of its records has named, in any namespace.
    newest_id: bytes = b""
    # Whether a sender later than 0.2.0 has written to it. See `keeping.revise`.
    revised: bool = False


class Header(Struct, omit_defaults=True, gc=False):
    # A file says whose it is, so that a lost catalog can be rebuilt from replicas.
    workspace: str
    cell_id: str
    position: int = 0
    erased_position: int = 0
    # The position that created the cell; 0 while it is missing or deleted.
    incarnation: int = 0
    event_sequence: int = 0
    # The highest sequence that a deleted cell with this id reached.
    earlier_sequence: int = 0
    # The last change on the active branch, and the last on any.
    head_version: int = 0
    last_version: int = 0
    # The highest numbers given to a checkpoint and to a record.
    last_checkpoint: int = 0
    record_version: int = 0
    compaction_boundary: int | None = None
    size_bytes: int = 0
    updated_at: str = ""
    # The close that still waits for a summary, and the change of summary that the memories still lack.
    summary_wanted: int = 0
    summary_changed: int = 0
    summary_generated: bool = False
    # Whether the file has the tables of `quotes`, and of `paths`; and the tail that the head is on, if any.
    has_quotes: bool = False
    has_tails: bool = False
    tail: int | None = None
    thread: Thread | None = None
    duty: Duty | None = None
    # When the idle time last started, as it does at each write. An import keeps only `updated_at`.
    written_ms: int = 0
    # The last deletion of a cell with this id, and the last erasure from its trash.
    deleted_position: int = 0
    purged_position: int = 0
    # The position that wrote the summary's text; 0 if it was imported, or written before this was kept.
    summary_written: int = 0

    def must_be_scrubbed(self, scrubbed: int) -> bool:
        """At once: a tombstone costs nothing to rewrite, and the trash has used up half of the erase time."""
        return (self.purged_position if self.incarnation else self.erased_position) > scrubbed

    @property
    def updated_ms(self) -> int:
        return max(round(msgspec.convert(self.updated_at, datetime).timestamp() * 1000), 0)


class Description(Struct, frozen=True, omit_defaults=True):
    name: str = ""
    metadata: bytes = b"{}"
    kind: str = "session"
    caller_id: str | None = None
    created_ms: int = 0
    created_at: str = ""
    outcome: shapes.Outcome = "open"
    summary: str | None = None
    ended_at: str | None = None
    expires_ms: int | None = None
    forked_from: shapes.ForkOrigin | None = None
    # The names of the cells that its parent descends from, nearest first. The parent may be deleted.
    ancestors: tuple[str, ...] = ()
    idle_seconds: int | None = None
    # Earlier cells with this id, from the oldest. See `trash`.
    trash: "tuple[Trashed, ...]" = ()
    # Its `created_ms` from before it was cleared, if it has been.
    first_created_ms: int = 0
    # The `born_ms` of its parent, and then of its `ancestors`, as far as they are known.
    births: tuple[int, ...] = ()

    @property
    def born_ms(self) -> int:
        """What tells it from other cells that have had its id. Clearing and undeleting keep it."""
        return self.first_created_ms or self.created_ms

    @property
    def text_bytes(self) -> int:
        own = len(self.name) + len(self.metadata) + len(self.summary or "")
        return own + sum(each.description.text_bytes for each in self.trash)


class Trashed(Struct, frozen=True, array_like=True):
    deleted_ms: int
    header: Header
    description: Description
    # An expiry of any kind is `idle`, since the description tells whether the TTL has run out.
    cause: shapes.Cause | None = None

    @property
    def known_cause(self) -> shapes.Cause:
        """Where none was stored, a cell with an owner is taken for a deleted user's."""
        about = self.description
        was_idle = (
            about.idle_seconds and self.header.written_ms + 1000 * about.idle_seconds <= self.deleted_ms
        )
        return self.cause or ("caller" if about.caller_id else "idle" if was_idle else "deleted")

    def causes(self, ms: int) -> set[shapes.Cause]:
        ttl_ms = self.description.expires_ms
        if ttl_ms is None or ms < ttl_ms:
            return {self.known_cause}
        return {"ttl", "caller"} if self.known_cause == "caller" else {"ttl"}


def read_part(db: apsw.Connection, part: int, schema: str = "main") -> bytes | None:
    value: bytes | None = db.execute(f"SELECT value FROM {schema}.header WHERE part = ?", (part,)).get
    return value


def write_part(db: apsw.Connection, part: int, value: object, schema: str = "main") -> None:
    db.execute(f"INSERT OR REPLACE INTO {schema}.header VALUES (?, ?)", (part, msgspec.msgpack.encode(value)))


def read_header(db: apsw.Connection, schema: str = "main") -> tuple[Header | None, Description]:
    """A file that has never been committed to has no header."""
    try:
        header, description = (read_part(db, part, schema) for part in (HEADER_PART, DESCRIPTION_PART))
        return (
            msgspec.msgpack.decode(header, type=Header) if header else None,
            msgspec.msgpack.decode(description, type=Description) if description else Description(),
        )
    except (apsw.CorruptError, apsw.SQLError, msgspec.DecodeError) as error:
        raise BadCellFile(f"The cell's file is damaged: {error}.") from None


class CellState:
    """One cell, as a handler sees it. `ms` is the time of the command or read at hand."""

    def __init__(self, db: apsw.Connection, path: Path, workspace: str, cell_id: str) -> None:
        self._db, self._run = db, db.cursor().execute
        self._deferred: dict[str, list[SqlRow]] = {}
        self._deferred_bytes = 0
        header, description = read_header(db)
        if header and (header.workspace, header.cell_id) != (workspace, cell_id):
            raise BadCellFile("The cell's file belongs to another cell.")
        self._start(path, header or Header(workspace, cell_id), description)

    def _start(self, path: Path, header: Header, description: Description) -> None:
        self.path, self.id, self.header, self.description = path, header.cell_id, header, description
        # No receipt has a higher key. None until one is looked for.
        self.highest_key: str | None = None
        self.ms = 0
        self.allowance = math.inf
        # How many bytes of earlier events' payloads the result at hand shows.
        self.echoed_bytes = 0
        # The rest is set for writes only: `ms` as text, the seed of a seeded write, how many ids the
        # command has made, and the events that it has appended, as (sequence, type, JSON).
        self.now = ""
        self.seed: Path | None = None
        self.ids_made = 0
        # The position of the last command that came with the lock's token.
        self.fenced_position = 0
        self.appended: list[tuple[int, str, bytes]] = []
        # What sets this cell's UUIDs apart. The low half starts with the variant, and leaves room to count.
        name = cell_name(header.workspace, header.cell_id)
        self._id_middle, self._id_base = f"-7{name[-19:-16]}-", 1 << 63 | int(name[-16:], 16) >> 3

    @property
    def db(self) -> apsw.Connection:
        if self._deferred:
            self._insert_deferred()
        return self._db

    @property
    def run(self) -> Callable[..., apsw.Cursor]:
        """For statements that are run to their end at once. It saves making a cursor for each."""
        if self._deferred:
            self._insert_deferred()
        return self._run

    def insert_later(self, statement: str, rows: list[SqlRow], size_bytes: int) -> None:
        """Insert rows before the next use of `db` or `run`.

        A worker goes round hundreds of files, and SQLite is far quicker with many rows for one file at once.
        """
        self._deferred.setdefault(statement, []).extend(rows)
        self._deferred_bytes += size_bytes
        if self._deferred_bytes > _DEFERRED_BYTES:
            self._insert_deferred()

    def _insert_deferred(self) -> None:
        for statement, rows in self._deferred.items():
            self._db.executemany(statement, rows)
        self._deferred, self._deferred_bytes = {}, 0

    def begin_command(self, position: int, seed: Path | None) -> None:
        self.header.position = position
        self.ms = ms = ms_of(position)
        self.now = rfc3339(ms)
        self.seed = seed
        self.ids_made = self.echoed_bytes = 0
        self.appended = []

    def spend(self, cost: int) -> None:
        """Pay for work, at the prices in `costs`."""
        self.allowance -= cost
        if self.allowance < 0:
            raise costs.Costly

    def spend_on_file(self) -> None:
        """Pay for work that may go over the whole file."""
        if self.allowance != math.inf:
            pages = self.run("PRAGMA main.page_count").get
            self.spend(pages * schema.PAGE_BYTES * costs.BYTE_EXAMINED)

    def rows_past_allowance(self, cost: int) -> int:
        """A LIMIT for counting rows of this price: one more than can be paid for."""
        return -1 if self.allowance == math.inf else int(self.allowance) // cost + 1

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Undo the block if it is refused, or turns out costly."""
        before = copy(self.header), self.description
        self.run("SAVEPOINT command")
        try:
            yield
        except (Refused, costs.Costly):
            self.run("ROLLBACK TO command; RELEASE command")
            self.header, self.description = before
            raise
        self.run("RELEASE command")

    def new_id(self) -> str:
        return self.new_ids(1)[0]

    def new_ids(self, count: int) -> list[str]:
        self.ids_made += count
        return self.ids_at(self.header.position, self.ids_made - count + 1, count)

    def ids_at(self, position: int, ordinal: int, count: int) -> list[str]:
        """The version 7 UUIDs of the command at `position`, from its `ordinal`th on. A cell's ids rise."""
        ms = ms_of(position)
        start = ms.to_bytes(6).hex("-", -4) + self._id_middle
        first = self._id_base + (position - position_at(ms) << 32) + ordinal
        return [start + low.to_bytes(8).hex("-", 6) for low in range(first, first + count)]

    @property
    def idle_since_ms(self) -> int | None:
        """A cell is not idle while it is locked. While a wake-up waits, nobody knows when it will be."""
        header, duty = self.header, self.header.duty or NO_DUTY
        if duty.wakes and duty.keeps_cell:
            return None
        written_ms = header.written_ms or max(header.updated_ms, ms_of(header.incarnation))
        return max(written_ms, duty.lock.expires_ms if duty.lock else 0, *(w.at_ms for w in duty.wakes))

    def reset_idle(self) -> None:
        self.header.written_ms = self.ms

    @property
    def follows_default(self) -> bool:
        """Whether the workspace's idle time applies. A store holds many users' items, and is mostly read."""
        return self.description.idle_seconds is None and self.description.kind != documents.KIND

    @property
    def expires_ms(self) -> int | None:
        about = self.description
        if about.idle_seconds is None or (since_ms := self.idle_since_ms) is None:
            return about.expires_ms
        idle_ms = min(since_ms + 1000 * about.idle_seconds, limits.LAST_MS)
        return idle_ms if about.expires_ms is None else min(idle_ms, about.expires_ms)

    @property
    def expired(self) -> bool:
        return (expires_ms := self.expires_ms) is not None and expires_ms <= self.ms

    @property
    def exists(self) -> bool:
        return self.header.incarnation != 0 and not self.expired

    @property
    def awaits_adoption(self) -> bool:
        header = self.header
        return self.description.kind == threads.KIND and header.record_version > 0 and header.thread is None

    @property
    def duty(self) -> Duty:
        """As it is at the time at hand."""
        return self.header.duty.at(self.ms) if self.header.duty else NO_DUTY

    @duty.setter
    def duty(self, duty: Duty) -> None:
        self.header.duty = duty if duty.lock or duty.wakes else None

    def require_lock(self, token: str) -> Lock:
        if (lock := self.duty.lock) is None or lock.token != token:
            raise LockLost("The lock is not held: it has expired or been released, or the cell was deleted.")
        return lock

    @property
    def rivals_lock(self) -> Lock | None:
        """The lock, unless the command at hand came with its token."""
        return None if self.fenced_position == self.header.position else self.duty.lock

    def require_no_rival(self, if_locked: IfLocked) -> None:
        if if_locked == "refuse" and (lock := self.rivals_lock):
            raise CellLocked(
                f"The cell is locked until {rfc3339(lock.expires_ms)}, and its holder could write back what"
                " this takes away. Send the lock's token, or set `preempt` to end the lock."
            )

    def preempt(self, if_locked: IfLocked) -> None:
        if if_locked == "preempt" and self.rivals_lock:
            self.duty = self.duty.preempted(self.ms)

    def require(self) -> None:
        if not self.exists:
            raise CellNotFound(NOT_FOUND)

    def require_open(self) -> None:
        """A missing cell passes, for the writes that create one."""
        if self.description.outcome != "open":
            raise CellClosed("The cell is closed; reopen it to write to it.")

    def require_sequence(self, expected: int | None) -> None:
        if expected is not None and expected != self.header.event_sequence:
            raise SequenceConflict(f"The cell is at sequence {self.header.event_sequence}, not {expected}.")

    def require_room(self, more_bytes: int) -> None:
        if self.header.size_bytes + more_bytes > limits.CELL_BYTES:
            raise TooLarge(f"The cell would grow past its limit of {limits.CELL_BYTES / 2**30:g} GiB.")

    def grow(self, more_bytes: int) -> None:
        """Note that the command changed the cell, and by how much."""
        header = self.header
        header.size_bytes += more_bytes
        header.updated_at, header.written_ms = self.now, self.ms

    def measure(self) -> None:
        """Count the size afresh, after rows were copied in."""
        self.header.size_bytes = int(self.run(_SIZE).get)

    def shape(self) -> shapes.Cell:
        header, about = self.header, self.description
        return shapes.Cell(
            id=self.id,
            name=about.name,
            status="active" if about.outcome == "open" else "terminated",
            event_sequence=header.event_sequence,
            created_at=about.created_at,
            updated_at=header.updated_at,
            metadata=Raw(about.metadata),
            kind=about.kind,
            caller_id=about.caller_id,
            outcome=about.outcome,
            summary=about.summary,
            ended_at=about.ended_at,
            expires_at=None if (expires_ms := self.expires_ms) is None else rfc3339(expires_ms),
            compaction_boundary=header.compaction_boundary,
            forked_from=about.forked_from,
            size_bytes=header.size_bytes,
            idle_seconds=about.idle_seconds,
        )
