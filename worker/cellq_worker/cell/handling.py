"""Running a new write: its handler, and then its receipt."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.base import Write
from cellq_core.api.events import Append
from cellq_core.api.seeds import SeededWrite
from cellq_core.errors import InvalidRequest, Refused
from cellq_worker.cell import receipts, registry
from cellq_worker.cell.duty import Duty
from cellq_worker.cell.registry import Answer
from cellq_worker.cell.state import CellState

# An event's sequence, type and JSON.
Appended = tuple[int, str, bytes]


class Applied(Struct, gc=False):
    """A result's JSON, or with `code` a refusal's message; the new events; and the cell afterwards."""

    body: bytes
    code: str = ""
    events: Sequence[Appended] = ()
    incarnation: int = 0
    event_sequence: int = 0
    # Whether all that the command did was to add each of its events at the head.
    plain: bool = False
    # The command's name in the audit log, if it belongs there and is no repeat.
    audit: str = ""
    duty: Duty | None = None


def result(cell: CellState, body: bytes, code: str = "", events: Sequence[Appended] = ()) -> Applied:
    header = cell.header
    return Applied(body, code, events, header.incarnation, header.event_sequence, False, "", header.duty)


def handle(cell: CellState, key: str, digest: bytes, op: Write) -> Applied:
    """The command has begun, and its key has no receipt."""
    try:
        if op.fence is not None:
            cell.require_lock(op.fence)
            cell.fenced_position = cell.header.position
        if isinstance(op, SeededWrite) and cell.ms > op.seed.expires_ms:
            raise InvalidRequest("The copy took too long to reach the log. Send it again with a new key.")
        if registry.WRITERS[type(op)].checks_first:
            answer = registry.write(cell, op)
        else:
            with cell.all_or_none():
                answer = registry.write(cell, op)
    except Refused as refusal:
        message = str(refusal).encode(errors="backslashreplace")
        receipts.keep(cell, key, digest, Answer(message), refusal.code)
        return replace(result(cell, message, refusal.code), audit=op.audit)
    receipts.keep(cell, key, digest, answer)
    # An open cell should not hold on to its last batch.
    events, cell.appended = cell.appended, []
    applied = result(cell, answer.body, "", events)
    applied.plain = type(op) is Append and op.parent_sequence is None and 0 < len(events) == len(op.events)
    applied.audit = op.audit
    return applied
