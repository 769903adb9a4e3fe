"""Commands by which jobs summarize a closed cell, and copy a cell's summary into its workspace's memories.

A job reads, works, and writes back what it read as a condition. So one that is late, or runs twice, does no
harm.
"""

from msgspec import UNSET, Struct, UnsetType

from cellq_core import limits
from cellq_core.api.base import Read, Write
from cellq_core.identity import check_text

SUMMARY_TYPE = "job_summary"


class Transcript(Struct):
    """`wanted` is the position of the close that asked for a summary, or 0 if none is wanted."""

    wanted: int
    erased_position: int
    text: str


class TrashedSummary(Struct):
    written_ms: int
    deleted_ms: int
    caller_id: str | None


class SummaryState(Struct):
    """What a cell has for its memory to follow. `written_ms` tells one summary from another."""

    # That of the latest change, or 0 if the memories have it already; and that of the cell.
    position: int
    as_of: int
    summary: str | None
    caller_id: str | None
    written_ms: int
    trashed: list[TrashedSummary]
    # Whether no cell has the id, in the trash or out of it.
    is_gone: bool


class SummaryChange(Struct):
    """A `SummaryState`, as `FileSummary` has it."""

    position: int
    summary: str | None
    # Commands of format 1 lack it.
    caller_id: str | UnsetType | None = UNSET


class ReadTranscript(Read, tag="read_transcript"):
    """Answers `Transcript`."""


class Summarized(Write, tag="summarized"):
    """Settles the wish for a summary, unless the cell has changed since its `Transcript`. Answers `Done`."""

    wanted: int
    erased_position: int
    summary: str | None

    def check(self) -> None:
        check_text("summary", self.summary or "", limits.TEXT_BYTES)


class ReadSummaryChange(Read, tag="read_summary_change"):
    """Answers `SummaryState`, also for a deleted cell."""


class FileSummary(Write, tag="file_summary"):
    """What 0.2.0 and before logged in place of `FollowSummary`. It overwrites corrections. Answers `Done`."""

    source: str
    change: SummaryChange


class FollowSummary(Write, tag="follow_summary"):
    """Brings a branch's memory of the cell `source` up to date.

    Answers whether other branches may have that memory as it was before.
    """

    source: str
    state: SummaryState
    trash_ms: int


class HasSummary(Read, tag="has_summary"):
    """Answers whether the branch has anything that follows the cell `source`."""

    source: str


class ReadUnchecked(Read, tag="read_unchecked_summaries"):
    """Answers the ids, above `after`, of some cells whose changes the branch's memories may have missed."""

    after: str = ""


class SummaryFiled(Write, tag="summary_filed"):
    """Notes that the memories have the change at this position. Answers `Done`."""

    position: int
