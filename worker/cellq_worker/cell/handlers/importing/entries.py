"""The first pass of an import: each entry is held to the limits of the command that would have made it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated, Any

import apsw
import msgspec
from msgspec import UNSET, Raw
from msgspec.structs import replace

from cellq_core import exports, limits
from cellq_core.api.base import check_count
from cellq_core.api.branches import MakeCheckpoint
from cellq_core.api.cells import Create, Patch
from cellq_core.api.events import REWOUND, NewEvent
from cellq_core.api.kv import GetKv
from cellq_core.api.records import KEY_BYTES
from cellq_core.api.shapes import Branch
from cellq_core.api.transfer import Import
from cellq_core.errors import InvalidRequest, Refused, TooLarge
from cellq_core.exports import ExportedChange, ExportedCheckpoint, ExportedEvent, ExportedMeta, ExportedRecord
from cellq_core.identity import check_id, check_label
from cellq_core.json import jsontext
from cellq_core.json.jsonstream import JsonStream, minify
from cellq_worker.cell import changes, events
from cellq_worker.cell.state import ROW_BYTES, CellState, Description
from cellq_worker.cell.thread import conversation
from cellq_worker.cell.thread.marks import MARK

# The cell goes on counting from these, and JavaScript's numbers are exact no further.
_MOST_COUNTED = 2**53
_EPOCH = datetime.fromtimestamp(0, UTC)
_Time = Annotated[datetime, msgspec.Meta(tz=True)]

_META = msgspec.json.Decoder(ExportedMeta)
_QUOTED_VALUE = re.compile(r"(?<=Invalid enum value) .*(?= - at `)", re.DOTALL)
_INTEGER = msgspec.json.Decoder(int)


def _check_number(what: str, number: int | None, least: int = 0) -> None:
    check_count(what, number, least, _MOST_COUNTED)


def _moment(text: str) -> datetime:
    try:
        moment: datetime = msgspec.convert(text, _Time)
        return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        raise InvalidRequest("A time must be RFC 3339, with its zone.") from None


@lru_cache(maxsize=16)
def _in_utc(text: str) -> str:
    """A time that is in UTC already keeps every digit."""
    moment = _moment(check_label("time", text, 64))
    return text if text.endswith("Z") and text[10] == "T" else moment.isoformat().replace("+00:00", "Z")


def _ms(text: str) -> int:
    ms = (_moment(text) - _EPOCH) // timedelta(milliseconds=1)
    if ms < 0:
        raise InvalidRequest("A cell's times cannot be before 1970.")
    return ms


@contextmanager
def _naming(where: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        # A decoder's message may quote a value, which the refusal's receipt must not keep.
        cause = _QUOTED_VALUE.sub("", str(refusal), 1)
        raise type(refusal)(f"The export cannot be imported, at {where()}: {cause:.300}") from None
    except apsw.ConstraintError:
        raise InvalidRequest(
            f"The export cannot be imported, at {where()}: its number, id or key is that of an earlier entry."
        ) from None


class Loader:
    def __init__(self, cell: CellState, stream: JsonStream, op: Import) -> None:
        self._renames, self._is_revised = op.renames, op.revised
        self._cell = cell
        self._stream = stream
        self._where = "its start"
        self._previous_sequence: int | None = None
        self.seen: set[str] = set()
        # What `meta` says it is.
        self.event_sequence: int | None = None

    def load(self) -> None:
        with _naming(lambda: self._where):
            for name in exports.sections(self._stream):
                self._section(name)
            self._where = "its end"
            self._stream.finish()
        for name in ("meta", "events"):
            if name not in self.seen:
                raise InvalidRequest(f"This is not an export: it has no {name!r}.")

    def _section(self, name: str) -> None:
        readers: dict[str, Callable[[], None]] = {
            "meta": self._meta,
            "format_version": self._format_version,
            "events": lambda: self._each(name, ExportedEvent, self._event),
            "other_events": lambda: self._each(name, ExportedEvent, self._event),
            "checkpoints": lambda: self._each(name, ExportedCheckpoint, self._checkpoint),
            "other_checkpoints": lambda: self._each(name, ExportedCheckpoint, self._checkpoint),
            "branches": lambda: self._each(name, Branch, self._branch),
            "kv": self._kv,
            "kv_history": lambda: self._each(name, ExportedChange, self._change),
            "record_marks": lambda: self._each(name, ExportedChange, self._mark),
            "records": lambda: self._each(name, ExportedRecord, self._record),
            "record_version": lambda: self._count_record(jsontext.decode(_INTEGER, self._stream.value())),
            # Messages are a view of the events.
            "messages": self._stream.skip,
        }
        if name not in readers:
            self._where = "a section of unknown name"
            self._stream.skip()
            return
        self._where = name
        if name in self.seen:
            raise InvalidRequest("The section comes twice.")
        self.seen.add(name)
        readers[name]()

    def _each(self, name: str, shape: type, store: Callable[[Any], None]) -> None:
        decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(shape)
        self._previous_sequence = None
        self._where = f"{name}[0]"
        for count, text in enumerate(self._stream.values(), 1):
            store(jsontext.decode(decoder, text))
            self._where = f"{name}[{count}]"

    def _json(self, value: Raw | bytes) -> bytes:
        """A user's JSON. An export has no spacing of its own, so any in this one came from a formatter."""
        text = bytes(value)
        jsontext.canonical(text)
        text = minify(text) if self._stream.spaced else text
        if len(text) > limits.REQUEST_BYTES:
            raise TooLarge(f"The value is over {limits.REQUEST_BYTES // 2**20} MiB.")
        return text

    def require_room(self, size_bytes: int) -> None:
        """A full cell still takes redactions and deletions, which can make it up to a sixth larger."""
        self._cell.require_room(size_bytes - (limits.CELL_BYTES // 4 if self._is_revised else 0))

    def _count(self, size_bytes: int) -> None:
        self.require_room(size_bytes)
        self._cell.header.size_bytes += size_bytes

    def _format_version(self) -> None:
        version = jsontext.decode(_INTEGER, self._stream.value())
        if version > exports.THREAD_FORMAT_VERSION:
            raise InvalidRequest(
                f"It is {version}, and this cellq reads up to {exports.THREAD_FORMAT_VERSION}."
            )

    def _meta(self) -> None:
        cell = self._cell
        meta = jsontext.decode(_META, self._stream.value())
        metadata = self._json(meta.metadata)
        Create(meta.name, metadata, meta.kind, meta.caller_id, None, meta.idle_seconds).check()
        Patch(summary=meta.summary).check()
        if meta.forked_from:
            check_id(meta.forked_from.cell_id)
            _check_number("sequence of forked_from", meta.forked_from.sequence)
        expires_ms = None if meta.expires_at is None else _ms(meta.expires_at)
        if expires_ms is not None and expires_ms <= cell.ms:
            raise InvalidRequest("The cell has expired. Set expires_at to null to import it all the same.")
        check_count(
            "time to expires_at, in ms,", expires_ms and expires_ms - cell.ms, 1, 1000 * limits.TTL_SECONDS
        )
        outcome = meta.outcome or ("aborted" if meta.status == "terminated" else "open")
        cell.header.updated_at = _in_utc(meta.updated_at or meta.created_at)
        cell.description = Description(
            name=cell.id if meta.name is None or (self._renames and meta.name == meta.id) else meta.name,
            metadata=metadata,
            kind=meta.kind,
            caller_id=meta.caller_id,
            created_ms=_ms(meta.created_at),
            created_at=_in_utc(meta.created_at),
            outcome=outcome,
            summary=meta.summary,
            ended_at=None if outcome == "open" else _in_utc(meta.ended_at or cell.header.updated_at),
            expires_ms=expires_ms,
            forked_from=meta.forked_from,
            idle_seconds=meta.idle_seconds,
            trash=cell.description.trash,
        )
        _check_number("event_sequence", meta.event_sequence)
        self.event_sequence = meta.event_sequence

    def _event(self, event: ExportedEvent) -> None:
        _check_number("sequence", event.sequence, 1)
        self._where += f" (sequence {event.sequence})"
        parent = self._previous_sequence if event.parent_sequence is UNSET else event.parent_sequence or None
        _check_number("parent_sequence", parent)
        check_label("event id", event.id, limits.ID_BYTES)
        key = None if event.key is UNSET else event.key
        new = NewEvent(event.event_type, self._json(event.payload), event.turn_id, key)
        if self._is_revised:
            conversation.mend_type(new)
        # A history may hold the one type that no client can append.
        NewEvent("restore" if new.event_type == REWOUND else new.event_type, b"", new.turn_id, key).check()
        self._count(events.size_of(new))
        created_at = _in_utc(event.created_at)
        self._cell.run(
            events.INSERT,
            (event.sequence, parent, event.id, new.event_type, new.turn_id, key, created_at, new.payload),
        )
        if event.kv_version is not UNSET:
            _check_number("kv_version", event.kv_version)
            self._cell.run(
                "INSERT INTO runs (first, parent_sequence, parent_version) VALUES (?, ?, ?)",
                (event.sequence, parent or 0, event.kv_version),
            )
        self._previous_sequence = event.sequence

    def _checkpoint(self, checkpoint: ExportedCheckpoint) -> None:
        check_label("checkpoint id", checkpoint.id, limits.ID_BYTES)
        MakeCheckpoint(checkpoint.label).check()
        _check_number("sequence", checkpoint.sequence)
        _check_number("kv_version", checkpoint.kv_version)
        _check_number("number", checkpoint.number, 1)
        self._count(ROW_BYTES + len(checkpoint.label.encode()))
        header = self._cell.header
        number = checkpoint.number or header.last_checkpoint + 1
        header.last_checkpoint = max(header.last_checkpoint, number)
        place = checkpoint.sequence, checkpoint.kv_version
        self._cell.run(
            "INSERT INTO checkpoints VALUES (?, ?, ?, ?, ?, ?)",
            (checkpoint.id, number, *place, _in_utc(checkpoint.created_at), checkpoint.label),
        )

    def _branch(self, branch: Branch) -> None:
        check_label("branch id", branch.id, limits.ID_BYTES)
        _check_number("head_sequence", branch.head_sequence)
        self._cell.run("INSERT INTO shown_branches VALUES (?, ?)", (branch.head_sequence, branch.id))

    def _kv(self) -> None:
        size_bytes = 0
        for count, key in enumerate(self._stream.keys(), 1):
            self._where = f"key number {count} of kv"
            GetKv(key).check()
            value = self._json(self._stream.value())
            # Not added to the cell's size, since `kv_history` may hold the same values.
            size_bytes += changes.size_of(key, value)
            if size_bytes > limits.CELL_BYTES:
                self.require_room(size_bytes)
            self._cell.run("INSERT INTO shown_kv VALUES (?, ?)", (key, value))

    def _mark(self, mark: ExportedChange) -> None:
        self._change(replace(mark, key=""), MARK)

    def _change(self, change: ExportedChange, kind: str = changes.KV) -> None:
        _check_number("version", change.version, 1)
        _check_number("sequence", change.sequence)
        if kind == changes.KV:
            GetKv(change.key).check()
        value = self._json(change.value) if change.value else None
        self._count(changes.size_of(change.key, value))
        self._cell.run(
            "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)",
            (change.version, change.sequence, kind, change.key, _in_utc(change.created_at), value),
        )

    def _record(self, record: ExportedRecord) -> None:
        _check_number("version", record.version, 1)
        size_bytes = len(record.key) + len(record.value)
        # The cell adds some bytes of its own to a document, and to the key of a record that it shelves.
        if size_bytes > limits.REQUEST_BYTES + (KEY_BYTES if self._is_revised else 0):
            raise TooLarge(f"The record is over {limits.REQUEST_BYTES // 2**20} MiB.")
        self._count(ROW_BYTES + size_bytes)
        self._count_record(record.version)
        self._cell.run("INSERT INTO records VALUES (?, ?, ?)", (record.key, record.version, record.value))

    def _count_record(self, version: int) -> None:
        _check_number("record_version", version)
        self._cell.header.record_version = max(self._cell.header.record_version, version)
