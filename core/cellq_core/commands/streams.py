"""The read behind a stream."""

from cellq_core.commands.base import Read, check_count


class ReadStream(Read, tag="read_stream"):
    """Answers a `StreamPage` of bounded size, also for a missing cell, and asks for live events for a while.

    With no `since`, the page has no events.
    """

    since: int | None = None
    # Set by the worker: when the cell's shard last went on after a possible loss of writes, or 0.
    lost_ms: int = 0

    def check(self) -> None:
        check_count("since", self.since)
