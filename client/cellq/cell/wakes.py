"""Operations on a cell's wake-ups, and on its lock from outside."""

from collections.abc import Callable
from datetime import datetime

from cellq.cell.handle import Handle
from cellq.filters import as_time
from cellq.methods import operation
from cellq.models import Holder, ListedWake, Wake, field_reader, nothing
from cellq.transports.call import Call
from cellq_core.api.locks import ReadLock
from cellq_core.api.queues import CancelCellWake, ReadWakes, WakeCell

_WAKE, _WAKES = field_reader("wake", Wake), field_reader("wakes", list[ListedWake])
_HOLDER: Callable[[bytes], Holder | None] = field_reader("lock", Holder | None)  # type: ignore[arg-type]


class Wakes(Handle):
    @operation
    def wake(
        self,
        queue: str,
        *,
        at: datetime | None = None,
        delay_seconds: float | None = None,
        create: bool = True,
        idempotency_key: str | None = None,
    ) -> Call[Wake]:
        """Make the cell due in a queue: now, at a time or after a delay. A missing cell is created.

        Without `create`, that raises `CellNotFound`.
        """
        request = WakeCell(queue, None if at is None else as_time("at", at), delay_seconds, create)
        return self._call(request, _WAKE, idempotency_key)

    @operation
    def wakes(self) -> Call[list[ListedWake]]:
        """From the earliest."""
        return self._call(ReadWakes(), _WAKES)

    @operation
    def cancel_wake(self, id: str, *, idempotency_key: str | None = None) -> Call[None]:
        return self._call(CancelCellWake(id), nothing, idempotency_key)

    @operation
    def holder(self) -> Call[Holder | None]:
        """Who has the cell's lock, if anyone."""
        return self._call(ReadLock(), _HOLDER)
