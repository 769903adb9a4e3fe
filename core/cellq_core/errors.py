"""Errors, sorted by what the caller may conclude from them.

`Refused` means that this request had no effect and never will. `OutcomeUnknown` means that it may still
apply, and is safe to retry with the same idempotency key.
"""

from typing import ClassVar


class CellqError(Exception):
    """Base of every error that cellq raises. Its text is a sentence that names the cause."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500


class Refused(CellqError):
    """This request had no effect and never will."""


class InvalidRequest(Refused):
    code, status = "invalid_request", 400


class Unauthorized(Refused):
    code, status = "unauthorized", 401


class Forbidden(Refused):
    code, status = "forbidden", 403


class NotFound(Refused):
    code, status = "not_found", 404


class CellNotFound(NotFound):
    code = "cell_not_found"


class EntryNotFound(NotFound):
    code = "entry_not_found"


class CheckpointNotFound(NotFound):
    code = "checkpoint_not_found"


class KeyNotFound(NotFound):
    code = "key_not_found"


class WakeNotFound(NotFound):
    code = "wake_not_found"


class Conflict(Refused):
    code, status = "conflict", 409


class CellExists(Conflict):
    code = "cell_exists"


class CellClosed(Conflict):
    code = "cell_closed"


class CellLocked(Conflict):
    code = "cell_locked"


class LockLost(Conflict):
    code = "lock_lost"


class SequenceConflict(Conflict):
    code = "sequence_conflict"


class VersionConflict(Conflict):
    code = "version_conflict"


class TooLarge(Refused):
    code, status = "too_large", 413


class IdempotencyMismatch(Refused):
    code, status = "idempotency_mismatch", 422


class BacklogFull(Refused):
    """Try again later. This says nothing of an earlier request with the same key."""

    code, status = "backlog_full", 429


class Unavailable(Refused):
    """A read got no answer, or a write was never sent. This says nothing of an earlier request."""

    code, status = "unavailable", 503


class OutcomeUnknown(CellqError):
    """The write may still apply. Send it again with `idempotency_key` to learn its result."""

    code, status = "outcome_unknown", 503

    def __init__(self, message: str, idempotency_key: str = "") -> None:
        super().__init__(message)
        self.idempotency_key = idempotency_key


class SetupError(CellqError):
    """A program, a setting or a server is not fit to run on. The text says what to do."""

    code = "setup"


def _family(kind: type[CellqError]) -> list[type[CellqError]]:
    return [kind, *(member for child in kind.__subclasses__() for member in _family(child))]


def error_for(code: str, message: str) -> CellqError:
    """Rebuild an error that travelled as its code and message."""
    return next((kind for kind in _family(CellqError) if kind.code == code), CellqError)(message)
