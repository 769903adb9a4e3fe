"""A summary's memory, which follows its cell on the trunk and on every branch that has it.

`filings` says which summary a memory was made from, by the time when that was written. While the cell has the
same one, only the memory's owner changes, so an edit or a deletion of the memory holds. While the cell is in
the trash the memory is erased, and such a correction waits in `corrections`.

Only the trunk adds revisions for this. Another branch follows by itself, so it has no change to merge.
"""

from collections.abc import Iterable
from typing import NamedTuple

from cellq_core.api.memory.names import TRUNK, summary_id
from cellq_core.api.summaries import SUMMARY_TYPE, FollowSummary, HasSummary, ReadUnchecked, SummaryState
from cellq_core.memory.revisions import DELETED
from cellq_core.positions import ms_of, rfc3339
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.memory import store
from cellq_worker.cell.handlers.memory.layout import COLUMNS, IS_SUMMARY, MemoryRow
from cellq_worker.cell.registry import Answer, chore, reads, writes
from cellq_worker.cell.state import CellState

_AT_ONCE = 256
# The text of a correction that deleted the memory.
_NO_TEXT = ""


class _Filing(NamedTuple):
    # None while the cell has no summary.
    written_ms: int | None
    # Whether the memory has followed an earlier change, so that other branches may have it as it was then.
    is_refiled: bool


def _is_edited(row: MemoryRow) -> bool:
    return row.updated_at != row.created_at


def _follows(cell: CellState, memory_id: str) -> bool:
    """A branch other than the trunk takes the cell's summaries if it has had one, and has not deleted it."""
    past = store.past_of(cell, "main", memory_id)
    return cell.id == TRUNK or (past.head is not None and past.revisions[past.head].fingerprint != DELETED)


def _rows_of(cell: CellState, source: str) -> list[MemoryRow]:
    """The cell's memory, and any copies of it that a merge by `union` has added."""
    found = cell.run(f"SELECT {COLUMNS} FROM memories WHERE {IS_SUMMARY} AND session_id = ?", (source,))
    return [MemoryRow(*row) for row in found]


def _latest_by(state: SummaryState, filed_at: str) -> int | None:
    """Which summary was filed at that time, for a memory from before `filings` were kept."""
    written = [each.written_ms for each in state.trashed] + ([state.written_ms] if state.summary else [])
    return max((ms for ms in written if rfc3339(ms) <= filed_at), default=None)


class _Follower:
    def __init__(self, branch: store.Store, op: FollowSummary) -> None:
        self.branch, self.cell, self.op, self.state = branch, branch.cell, op, op.state
        self.id = summary_id(op.source)
        self.rows = _rows_of(self.cell, op.source)
        self.row = next((row for row in self.rows if row.id == self.id), None)

    def follow(self, written_ms: int | None) -> None:
        """Go from the summary that was written at that time to the cell's present one."""
        state, row = self.state, self.row
        if not state.summary or written_ms != state.written_ms:
            self._keep_correction(written_ms)
            self._erase(each for each in self.rows if each is not row)
            self._replace()
            return
        self._erase(each for each in self.rows if each is not row and each.created_at < rfc3339(written_ms))
        if row and not _is_edited(row) and row.content != state.summary:
            self._replace()
        for each in _rows_of(self.cell, self.op.source):
            if each.caller_id != state.caller_id and (found := self.branch.find(each.id)):
                self.branch.put(each._replace(caller_id=state.caller_id), self.branch.vectors_of(found[0]))

    def _keep_correction(self, written_ms: int | None) -> None:
        row = self.row
        trashed = next((each for each in self.state.trashed if each.written_ms == written_ms), None)
        if trashed is None or (row and not _is_edited(row)):
            return
        self.cell.run(
            "REPLACE INTO corrections (id, written_ms, content) VALUES (?, ?, ?)",
            (self.id, written_ms, _NO_TEXT),
        )
        if row:
            until_ms = trashed.deleted_ms + self.op.trash_ms
            self.cell.run(
                "UPDATE corrections SET caller_id = ?, expires_ms = ?, created_at = ?, updated_at = ?,"
                " content = ? WHERE id = ? AND written_ms = ?",
                (
                    trashed.caller_id,
                    until_ms,
                    row.created_at,
                    row.updated_at,
                    row.content,
                    self.id,
                    written_ms,
                ),
            )

    def _replace(self) -> None:
        cell, state = self.cell, self.state
        created_at, updated_at, text = cell.now, cell.now, state.summary
        if text and (
            correction := cell.run(
                "DELETE FROM corrections WHERE id = ? AND written_ms = ?"
                " RETURNING created_at, updated_at, content",
                (self.id, state.written_ms),
            ).get
        ):
            created_at, updated_at, text = correction
            cell.header.erased_position = cell.header.position
        if not (text and _follows(cell, self.id)):
            self._erase([self.row] if self.row else [])
            return
        about = SUMMARY_TYPE, None, self.op.source, created_at, updated_at, b"[]", b"{}"
        row = MemoryRow(self.id, b"", *about, text, state.caller_id)
        if cell.id == TRUNK:
            self.branch.write(row, None)
        else:
            self.branch.amend(row)

    def _erase(self, rows: Iterable[MemoryRow]) -> None:
        for row in rows:
            if self.cell.id == TRUNK or row.id != self.id:
                self.branch.delete(row.id)
            else:
                self.branch.remove(row.id)
                self.branch.forget_fingerprints(row.id)


@writes(FollowSummary, metered=True)
def follow_summary(cell: CellState, op: FollowSummary) -> Answer:
    memory_id, state = summary_id(op.source), op.state
    with store.writing(cell) as branch:
        filed = cell.run("SELECT position FROM summaries WHERE id = ?", (memory_id,)).get or 0
        may_outlive = cell.run("SELECT may_outlive FROM unchecked WHERE source = ?", (op.source,)).get
        # A cell that has left no trace has no position, and only a check asks about such a one.
        is_late = state.as_of < filed if state.as_of else may_outlive is None
        is_refiled = True
        if not is_late:
            cell.run("DELETE FROM unchecked WHERE source = ?", (op.source,))
            if state.position or not (may_outlive and state.is_gone):
                is_refiled = _file(branch, op, filed)
        found = branch.find(memory_id)
        if state.summary and not (found and found[1].content == state.summary):
            # The log now holds a text that the branch has erased, or does not keep.
            cell.header.erased_position = cell.header.position
    return Answer(encode(is_refiled))


def _file(branch: store.Store, op: FollowSummary, filed: int) -> bool:
    follower, state = _Follower(branch, op), op.state
    if found := branch.run("SELECT written_ms, is_refiled FROM filings WHERE id = ?", (follower.id,)).get:
        last = _Filing(*found)
    else:
        # The memory says when it was filed. Once it is deleted, the trunk's position or a copy does.
        times = [follower.row.created_at] if follower.row else [rfc3339(ms_of(filed))] if filed else []
        times += (row.created_at for row in follower.rows)
        last = _Filing(_latest_by(state, times[0]) if times else None, bool(times))
    follower.follow(last.written_ms)
    is_refiled = bool(last.is_refiled or 0 < filed != state.as_of)
    written_ms = state.written_ms if state.summary else None
    branch.run("REPLACE INTO summaries VALUES (?, ?)", (follower.id, max(filed, state.as_of)))
    branch.run("REPLACE INTO filings VALUES (?, ?, ?)", (follower.id, written_ms, is_refiled))
    return is_refiled


def erase_corrections(cell: CellState, where: str, value: str | int) -> None:
    """Erase the edited texts of trashed cells. If such a cell comes back, its memory does not."""
    blank = "caller_id = NULL, expires_ms = NULL, created_at = NULL, updated_at = NULL, content = ?"
    cell.run(f"UPDATE corrections SET {blank} WHERE {where}", (_NO_TEXT, value))
    if cell.db.changes():
        # As for the trash itself, half of the time to erase may have gone by.
        cell.header.erased_position = cell.header.purged_position = cell.header.position


@reads(HasSummary, needs_cell=False)
def has_summary(cell: CellState, op: HasSummary) -> bytes:
    is_there = store.is_readable(cell)
    return encode(is_there and (_follows(cell, summary_id(op.source)) or bool(_rows_of(cell, op.source))))


@reads(ReadUnchecked, needs_cell=False)
def read_unchecked(cell: CellState, op: ReadUnchecked) -> bytes:
    if not store.is_readable(cell):
        return b"[]"
    found = cell.run("SELECT source FROM unchecked WHERE source > ? ORDER BY 1 LIMIT ?", (op.after, _AT_ONCE))
    return encode([source for (source,) in found])


@chore("check_summaries")
def check_due_ms(cell: CellState) -> int | None:
    return store.state_of(cell).check_ms
