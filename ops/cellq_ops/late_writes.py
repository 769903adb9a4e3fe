"""Which writes of a superseded log must not be applied to the cluster that went on.

They arrive after writes that were made later. So one is held back if it would undo a deletion, or erase what
was written after it. So is one that the old cluster must have refused, since its lock had been lost.
"""

from collections.abc import Iterator

import msgspec

from cellq_core.api.base import Sends, Write
from cellq_core.api.branches import Restore
from cellq_core.api.callers import ForgetCaller
from cellq_core.api.cells import Clear, Create, Delete, Patch, Redact
from cellq_core.api.erasures import Erasures, Lifetime, read_erasures, read_lifetime
from cellq_core.api.events import Append
from cellq_core.api.locks import Release, Renew
from cellq_core.api.records import Commit
from cellq_core.api.redaction import RedactCopy
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of
from cellq_core.redis.wire import Envelope

_CALLER_DELETED = "Its caller has been deleted since."


def parts_of(op: Write) -> list[object]:
    return [*op.ops] if isinstance(op, Commit) else [op]


def _callers_in(value: object) -> Iterator[str]:
    """Those that a command names, at any depth."""
    if isinstance(value, msgspec.Struct):
        if isinstance(caller_id := getattr(value, "caller_id", None), str):
            yield caller_id
        value = msgspec.structs.astuple(value)
    for each in value if isinstance(value, list | tuple) else ():
        yield from _callers_in(each)


class LateWrites:
    """For one shard's log, whose commands it must be shown in order. Cells go by their names."""

    def __init__(self, sender: Sends) -> None:
        self._sender = sender
        self._erasures: dict[str, Erasures] = {}
        # As they were before the replay reached each cell.
        self._lifetimes: dict[str, Lifetime] = {}
        # Cells that only the kept log has, and that were a deleted caller's.
        self._of_deleted_callers: set[str] = set()
        # A cell's tokens rise. This has the highest that was used, and whether it was then released.
        self._locks: dict[str, tuple[str, bool]] = {}

    def note_lock(self, envelope: Envelope, op: Write) -> None:
        name = cell_name(envelope.workspace, envelope.cell)
        if token := op.token if isinstance(op, Renew | Release) else op.fence:
            self._locks[name] = max(self._locks.get(name, ("", False)), (token, isinstance(op, Release)))

    async def obstacle(self, envelope: Envelope, op: Write, logged_ms: int) -> str:
        """Why the write must not be applied, or nothing. It has been through `note_lock`."""
        workspace, name = envelope.workspace, cell_name(envelope.workspace, envelope.cell)
        if op.fence and (op.fence, False) < self._locks[name]:
            return "Its lock had been lost, so the old cluster refused it too."
        if workspace not in self._erasures:
            self._erasures[workspace] = Erasures(await read_erasures(self._sender, workspace))
        if name not in self._lifetimes:
            self._lifetimes[name] = await read_lifetime(self._sender, workspace, envelope.cell)
        erasures, lifetime = self._erasures[workspace], self._lifetimes[name]
        if name in self._of_deleted_callers:
            return _CALLER_DELETED
        callers = () if isinstance(op, ForgetCaller) else _callers_in(op)
        if any(erasures.has_deleted_caller(caller_id, logged_ms) for caller_id in callers):
            # Other writes go to stores and memories, which other callers share.
            if isinstance(op, Append | Commit | Create | Patch) and not lifetime.created_ms:
                self._of_deleted_callers.add(name)
            return _CALLER_DELETED
        if ms_of(lifetime.deleted_position) > logged_ms:
            return "The cell has been deleted or cleared since."
        erases = any(
            isinstance(part, Clear | Delete | Redact | RedactCopy | Restore) for part in parts_of(op)
        )
        if erases and ms_of(lifetime.position) > logged_ms:
            return f"The cell has been written since, so this {op.audit or 'restore'} could hit other events."
        return ""
