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


class SummaryChange(Struct):
    """`position` is that of the latest change, or 0 if the memories have it already."""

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
    """Answers `SummaryChange`, also for a deleted cell."""


class FileSummary(Write, tag="file_summary"):
    """On the trunk: sets the memory of the cell `source`, or with no summary erases it. Answers `Done`."""

    source: str
    change: SummaryChange


class SummaryFiled(Write, tag="summary_filed"):
    """Notes that the memories have the change at this position. Answers `Done`."""

    position: int
