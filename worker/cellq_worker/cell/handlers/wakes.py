"""A cell's wake-ups: adding and cancelling them, and the take that delivers those which are due."""

from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api import queues, shapes
from cellq_core.errors import TooLarge, WakeNotFound
from cellq_core.positions import rfc3339
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.duty import Duty, Lock, Wake
from cellq_worker.cell.handlers import locks
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState


def require_room(cell: CellState, queue: str) -> None:
    if len({queue, *(wake.queue for wake in cell.duty.wakes)}) > limits.CELL_QUEUES:
        raise TooLarge(f"A cell has wake-ups in at most {limits.CELL_QUEUES} queues.")


def _add(cell: CellState, queue: str, at_ms: int, keeps_cell: bool, is_shared: bool) -> Wake:
    wake, duty = Wake(cell.new_id(), queue, at_ms, at_ms, is_shared, keeps_cell=keeps_cell), cell.duty
    cell.duty = replace(duty, wakes=(*duty.wakes, wake))
    return wake


def wake_now(cell: CellState, queue: str, keeps_cell: bool) -> Wake:
    """One that is waiting for its first delivery will do."""
    waiting = (
        wake
        for wake in cell.duty.wakes
        if (wake.queue, wake.keeps_cell) == (queue, keeps_cell) and wake.is_shared and not wake.attempts
    )
    return next(waiting, None) or _add(cell, queue, cell.ms, keeps_cell, is_shared=True)


def _shown(wake: Wake, queue: str) -> bytes:
    return encode(shapes.WakeResult(shapes.Wake(wake.id, queue, rfc3339(wake.at_ms))))


@writes(queues.Wake, checks_first=True, metered=True)
def wake(cell: CellState, op: queues.Wake) -> Answer:
    if not op.create:
        cell.require()
    at_ms = cell.ms + op.delay_ms if op.at_ms is None else op.at_ms
    is_full = sum(not each.is_shared for each in cell.duty.wakes) >= limits.CELL_WAKES
    if is_full and at_ms > cell.ms:
        raise TooLarge(f"A cell has at most {limits.CELL_WAKES} wake-ups; cancel some.")
    require_room(cell, op.queue)
    if not cell.header.incarnation:
        bring_to_life(cell)
    if is_full:
        made = wake_now(cell, op.queue, op.keeps_cell)
    else:
        made = _add(cell, op.queue, at_ms, op.keeps_cell, is_shared=False)
    return Answer(_shown(made, op.queue), erased=_shown(made, ""))


@writes(queues.CancelWake, checks_first=True, metered=True)
def cancel(cell: CellState, op: queues.CancelWake) -> Answer:
    cell.require()
    duty = cell.duty
    if len(kept := tuple(wake for wake in duty.wakes if wake.id != op.wake_id)) == len(duty.wakes):
        raise WakeNotFound("The cell has no wake-up with this id; it may be done.")
    cell.duty = replace(duty, wakes=kept)
    if op.resets_idle:
        cell.reset_idle()
    return Answer(DONE)


def _deliver(cell: CellState, op: queues.Take) -> Lock:
    due: list[Wake] = []
    others: list[Wake] = []
    for each in cell.duty.wakes:
        (due if each.queue == op.queue and each.at_ms <= cell.ms else others).append(each)
    if cell.duty.lock or not any(each.ready_ms is not None and each.ready_ms <= cell.ms for each in due):
        raise queues.NotDue("The cell is not due.")
    # A new wake-up gives those that have failed a new start.
    if any(each.ready_ms is None for each in due):
        due = [replace(each, attempts=0) for each in due]
    attempt = 1 + max(each.attempts for each in due)
    # Of those that appends made, the oldest counts the job's attempts, and the newest those that are left.
    shared = [each for each in due if each.is_shared]
    newest = [each for each in shared[-1:] if op.counts_each and each.attempts < shared[0].attempts]
    taken = (
        replace(
            each,
            attempts=each.attempts + 1 if op.counts_each else attempt,
            is_taken=True,
            keeps_cell=each.keeps_cell or op.counts_each,
        )
        for each in (*(each for each in due if not each.is_shared), *shared[:1], *newest)
    )
    lock = replace(locks.new_lock(cell, op.terms, op.claim), queue=op.queue, attempt=attempt)
    cell.duty = Duty(lock, (*taken, *others))
    return lock


@writes(queues.Take, checks_first=True, metered=True)
def take(cell: CellState, op: queues.Take) -> Answer:
    lock = cell.duty.lock
    if not lock or (lock.queue, lock.claim) != (op.queue, op.claim):
        lock = _deliver(cell, op)
    body, erased = (
        encode(shapes.Taken(cell.id, locks.shown(lock, erased=e), lock.attempt)) for e in (False, True)
    )
    return Answer(body, erased=erased if lock.holder else None)


def _state(wake: Wake, ms: int) -> shapes.WakeState:
    if wake.is_taken:
        return "running"
    return "failed" if wake.ready_ms is None else "due" if wake.ready_ms <= ms else "scheduled"


@reads(queues.ReadWakes)
def read_wakes(cell: CellState, op: queues.ReadWakes) -> bytes:
    wakes = sorted(cell.duty.wakes, key=lambda each: each.at_ms)
    listed = [
        shapes.ListedWake(w.id, w.queue, rfc3339(w.at_ms), _state(w, cell.ms), w.attempts) for w in wakes
    ]
    return encode(shapes.WakesResult(listed))
