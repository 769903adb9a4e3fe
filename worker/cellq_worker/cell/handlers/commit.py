"""Commit: several writes to one cell, applied whole or not at all.

Its receipt keeps what each op's own receipt would, which is numbers and never a value.
"""

import msgspec

from cellq_core.api.base import Write
from cellq_core.api.cells import Patch, Redact
from cellq_core.api.records import CollectRecords, Commit, CommitOp, DeleteRecords, PutRecord
from cellq_core.errors import InvalidRequest, KeyNotFound, Refused, SequenceConflict, VersionConflict
from cellq_worker.cell import costs, events, records, registry
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life, give_defaults
from cellq_worker.cell.registry import REPEATERS, Answer, repeats, writes
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import conversation, keeping, marks, ownership

# What became of an op: a record's version; or `~count` of those deleted; or a result; or a form and its memo,
# to render a result from.
_Kept = int | bytes | tuple[str, bytes]
# The cell's sequence afterwards, and what became of each op.
_MEMO = msgspec.msgpack.Decoder(tuple[int, list[_Kept]])
_VERSION, _DELETED = b'{"version":%d}', b'{"deleted":%d}'


def _require_version(found: int, expected: int | None) -> None:
    if expected is not None and found != expected:
        state = f"at version {found}" if found else "absent"
        raise VersionConflict(f"The record is {state}, and expected_version is {expected}.")


class _Ops:
    """One commit's ops. In a thread, it notes what they do to the records that follow the history."""

    def __init__(self, cell: CellState, op: Commit) -> None:
        thread = cell.header.thread
        if thread and op.revised:
            keeping.revise(cell)
        self._cell, self._is_thread = cell, op.thread or thread is not None
        # Whether the cell has a thread's records, adopted or not, and they are told from a user's.
        self._is_revised = bool(thread and thread.revised) or (
            op.revised and (self._is_thread or cell.awaits_adoption)
        )
        self._is_maintenance = op.maintenance
        self._marked = cell.header.record_version
        self._tracked: dict[bytes, bytes] = {}
        self._has_deleted = self._has_collected = False

    def apply(self, op: CommitOp) -> tuple[bytes, _Kept]:
        cell = self._cell
        if isinstance(op, PutRecord):
            version = self._put(op)
            return _VERSION % version, version
        if isinstance(op, Redact) and cell.appended and max(op.sequences, default=0) >= cell.appended[0][0]:
            # Its result and its live events would still show the payload.
            raise InvalidRequest("A commit cannot redact an event that it appends.")
        if isinstance(op, Write):
            answer = registry.write(cell, op)
            # A patch alone answers with the cell, which the receipt would then have to keep.
            if isinstance(op, Patch):
                return DONE, DONE
            return answer.body, (answer.form, answer.memo) if answer.form else answer.body
        self._has_collected |= isinstance(op, CollectRecords)
        collect = ownership.collect if self._is_revised else records.collect
        count = collect(cell, op.prefix) if isinstance(op, CollectRecords) else self._delete(op)
        return _DELETED % count, ~count

    def finish(self) -> None:
        cell = self._cell
        if not self._is_thread or not cell.header.incarnation:
            return
        if not cell.header.thread:
            if self._is_revised:
                keeping.revise(cell)
            keeping.adopt(cell)
        elif self._tracked or self._has_deleted:
            keeping.after_commit(cell, self._marked, self._tracked)
        if self._has_collected:
            if sequences := conversation.collected(cell):
                registry.write(cell, Redact(sequences))
            conversation.lend_messages(cell)
            marks.drop_unused(cell)

    def _put(self, op: PutRecord) -> int:
        cell = self._cell
        if not self._is_maintenance:
            cell.require_open()
        if self._is_revised:
            ownership.check_key(op.key)
        version = records.version_of(cell, op.key)
        _require_version(version, op.expected_version)
        if version and op.if_absent:
            return version
        if op.linked:
            node = records.node_in(op.value)
            if node is None:
                raise InvalidRequest(
                    "A linked record's value is the msgpack array [data, links, named, parent]."
                )
            if not all(records.version_of(cell, key) for key in records.links_of(node)):
                raise KeyNotFound("The record links to one that the cell does not have.")
        if not cell.header.incarnation:
            bring_to_life(cell)
        if cell.header.thread and marks.is_tracked(cell, op.key):
            self._tracked[op.key] = op.value
            if version:
                return marks.replace(cell, op.key, op.value, self._marked, op.erase)
        return records.put(cell, op.key, op.value, erase=op.erase)

    def _delete(self, op: DeleteRecords) -> int:
        cell, span = self._cell, records.span_of(op)
        if op.key is not None:
            _require_version(records.version_of(cell, op.key), op.expected_version)
        if self._is_revised and not ownership.is_for_thread(op):
            return ownership.delete_users(cell, op)
        if cell.header.thread and (op.key is None or op.key.startswith(marks.TRACKED)):
            self._has_deleted = True
            records.delete(cell, marks.shelf_span(span))
        return records.delete(cell, span)


def _body(results: list[bytes], sequence: int) -> bytes:
    return b'{"results":[%b],"event_sequence":%d}' % (b",".join(results), sequence)


@writes(Commit, metered=True)
def commit(cell: CellState, op: Commit) -> Answer:
    cell.require_sequence(op.expected_sequence)
    expected_id = op.expected_event_id
    if expected_id is not None and expected_id != events.by_sequence(cell, cell.header.event_sequence, "id"):
        raise SequenceConflict("The cell's newest event is not the one that expected_event_id names.")
    if op.expected_updated_at not in (None, cell.header.updated_at):
        raise SequenceConflict("The cell has changed since the time that expected_updated_at names.")
    if not all(records.version_of(cell, key) for key in op.expected_records):
        raise KeyNotFound("The cell does not have a record that expected_records names.")
    if op.create and not cell.header.incarnation:
        registry.write(cell, op.create)
    cell.spend(costs.ROW_WRITTEN * len(op.ops))
    header = cell.header
    last_sequence, times = header.event_sequence, (header.updated_at, header.written_ms)
    is_quiet = op.maintenance and header.incarnation
    answers, ops = [], _Ops(cell, op)
    for index, each in enumerate(op.ops):
        try:
            answers.append(ops.apply(each))
        except Refused as refusal:
            raise type(refusal)(
                f"{refusal} The commit stopped at ops[{index}] and changed nothing."
            ) from None
    ops.finish()
    if is_quiet and header.event_sequence == last_sequence:
        header.updated_at, header.written_ms = times
    if op.defaults:
        give_defaults(cell, op.defaults)
    sequence = cell.header.event_sequence
    memo = msgspec.msgpack.encode((sequence, [kept for _, kept in answers]))
    return Answer(_body([result for result, _ in answers], sequence), "commit", memo)


@repeats("commit")
def repeat_commit(cell: CellState, op: Commit | None, position: int, packed: bytes) -> bytes:
    sequence, outcomes = _MEMO.decode(packed)
    results = []
    for index, kept in enumerate(outcomes):
        if isinstance(kept, tuple):
            results.append(REPEATERS[kept[0]](cell, op.ops[index] if op else None, position, kept[1]))
        elif isinstance(kept, int):
            results.append(_VERSION % kept if kept >= 0 else _DELETED % ~kept)
        else:
            results.append(kept)
    return _body(results, sequence)
