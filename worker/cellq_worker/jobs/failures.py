"""Tells `cellq status` of background work that keeps failing.

One failure is no news: a shard was moving, or a cell was deleted meanwhile. Undone work is handed over
again. A second failure on the same subject is reported, until the work succeeds or is no longer asked for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec

from cellq_core import failures
from cellq_core.errors import CellqError
from cellq_worker.jobs import context

# Work is handed over again within 15 minutes.
_MEMORY_SECONDS = 1800


def cause_of(error: Exception) -> str:
    """The message of an error that nobody expected may hold a user's text."""
    return str(error).rstrip(".") if isinstance(error, CellqError | OSError) else type(error).__name__


def _failed_key(kind: str, subject: str) -> str:
    return f"{failures.KEY}:{kind}:{subject}"


def note_failure(kind: str, subject: str, sentence: str) -> None:
    connection = context.connection()
    if connection.set(_failed_key(kind, subject), 1, ex=_MEMORY_SECONDS, get=True):
        now: Any = connection.time()
        report = failures.Report(subject, sentence, 1000 * (now[0] + _MEMORY_SECONDS))
        connection.hset(failures.KEY, kind, msgspec.json.encode(report).decode())


def note_success(kind: str, subjects: list[str]) -> None:
    connection = context.connection()
    if subjects and connection.delete(*(_failed_key(kind, subject) for subject in subjects)):
        report: Any = connection.hget(failures.KEY, kind)
        if report and failures.decode(report).subject in subjects:
            connection.hdel(failures.KEY, kind)


@contextmanager
def reported(kind: str, subject: str, what: str) -> Iterator[None]:
    """Notes how the block ends. `what` is the subject of the report's sentence."""
    try:
        yield
    except Exception as error:
        note_failure(kind, subject, f"{what} keeps failing: {cause_of(error)}.")
        raise
    note_success(kind, [subject])
