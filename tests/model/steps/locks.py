"""Locks, wake-ups and queues. A wake-up is long past or far off, and a lock lasts a day, or is waited out."""

from collections import Counter
from contextvars import copy_context
from datetime import timedelta

from cellq import CellClosed, CellLocked, CellNotFound, InvalidRequest, LockLost, NewEvent, WakeNotFound
from cellq_core import limits
from cellq_core.api.locks import Renew
from tests.model import checks
from tests.model.graphs import thread_of
from tests.model.model import THREAD_IDS, History, Thread, Wake
from tests.model.step import EITHER, NothingToDo, refused_if, step
from tests.model.steps.history import is_closed, note_events, writable
from tests.model.steps.threads import thread_cell
from tests.model.values import FAR_SECONDS, FAR_TIMES, LABELS, LAST_TIME, PAST_TIMES, QUEUES, SESSION_IDS

_DAY = limits.LOCK_SECONDS
_MOST_WAKES = 6


@step(2)
def lock(s):
    """The block stays open over later steps, in a context of its own, as another process's would."""
    (cell, handle), context = s.any_of(SESSION_IDS + THREAD_IDS), copy_context()
    options, is_thread = (
        {"ttl_seconds": _DAY, "holder": s.pick(LABELS), "wait_seconds": 0},
        handle.id in THREAD_IDS,
    )
    block = s.access.saver.lock(thread_of(handle.id), **options) if is_thread else handle.lock(**options)
    with refused_if({CellLocked: cell and cell.lock}):
        token = context.run(block.__enter__).lock_token
    (thread_cell(s, handle.id) if is_thread else s.space.get_or_create(handle.id)).lock = token
    s.kept.locks[handle.id, token] = context, block
    assert handle.holder().holder == options["holder"]


def _some_lock(s):
    """The token of a block that is open, and its cell if that lock still holds."""
    held = [(cell.id, cell.lock) for cell in s.space.cells.values() if cell.lock]
    cell_id, token = s.maybe(held) or s.pick(s.kept.locks)
    cell = s.space.cells.get(cell_id)
    return cell_id, token, cell if cell and cell.lock == token else None


@step(2)
def unlock(s):
    cell_id, token, cell = _some_lock(s)
    context, block = s.kept.locks.pop((cell_id, token))
    with refused_if({LockLost: not cell}):
        context.run(block.__exit__, None, None, None)
    cell.lock = None


@step(2)
def renew_lock(s):
    cell_id, token, cell = _some_lock(s)
    with refused_if({LockLost: not cell}):
        renewed = s.access.send(cell_id, Renew(token))
    assert renewed["lock"]["token"] == token


@step(2)
def append_as_the_holder(s):
    (cell_id, token, cell), new = _some_lock(s), NewEvent("note", s.values.json())
    if cell and cell_id in THREAD_IDS:
        raise NothingToDo
    with refused_if({LockLost: not cell, CellClosed: is_closed(cell)}):
        answer = s.client.cell(cell_id).fenced(token).append(new.event_type, new.payload)
    note_events(cell.content, [new], [answer])


@step(2)
def read_lock_and_wakes(s):
    cell, handle = s.live()
    checks.check_lock_and_wakes(handle, cell)


@step(3)
def wake(s):
    cell, handle = s.live(History, Thread, fits=lambda cell: len(cell.wakes) < _MOST_WAKES)
    far = [{"at": at} for at in FAR_TIMES] + [{"delay_seconds": FAR_SECONDS[0]}]
    queue, when = s.pick(QUEUES), s.pick([{}, *({"at": at} for at in PAST_TIMES), *far])
    made = handle.wake(queue, **when)
    assert (made.queue, made.at) == (queue, when.get("at", made.at))
    cell.wakes[made.id] = Wake(queue, made.at, when not in far)


@step(1, EITHER)
def wake_a_cell_that_is_gone(s):
    with refused_if({CellNotFound: True}):
        s.client.cell(s.pick(id for id in SESSION_IDS if id not in s.space.cells)).wake(
            QUEUES[0], create=False
        )


@step(1, EITHER)
def wake_at_the_end_of_time(s):
    """With an idle time on top of it, no date could say when the cell expires."""
    with refused_if({InvalidRequest: True}):
        s.any_of(SESSION_IDS)[1].wake(s.pick(QUEUES), at=LAST_TIME)


@step(1)
def append_and_wake(s):
    (cell, handle), queue, new = writable(s), s.pick(QUEUES), NewEvent("note", s.values.json())
    with refused_if({CellClosed: is_closed(cell)}):
        answer = handle.append(new.event_type, new.payload, wake=queue)
    cell = s.space.get_or_create(handle.id)
    note_events(cell.content, [new], [answer])
    if not any(wake.is_shared and wake.queue == queue for wake in cell.wakes.values()):
        (made,) = (wake for wake in handle.wakes() if wake.id not in cell.wakes)
        cell.wakes[made.id] = Wake(queue, answer.created_at, is_due=True, is_shared=True)


@step(3)
def cancel_wake(s):
    cell, handle = s.live(fits=lambda cell: cell.wakes)
    wake_id = s.maybe(cell.wakes, 0.9) or "no/such"
    with refused_if({WakeNotFound: wake_id not in cell.wakes}):
        handle.cancel_wake(wake_id)
    del cell.wakes[wake_id]


def _due_in(cell, queue):
    return [id for id, wake in cell.wakes.items() if wake.queue == queue and wake.is_due]


@step(1)
def work_off_a_queue(s):
    """Cells that became due in one millisecond come in any order, so all are taken first."""
    queue = s.pick(QUEUES)
    due = [cell for cell in s.space.cells.values() if _due_in(cell, queue) and not cell.lock]
    jobs = {
        job.cell_id: job for job in (s.client.take(queue, ttl_seconds=_DAY, wait_seconds=30) for _ in due)
    }
    assert {id: job.attempt for id, job in jobs.items()} == {cell.id: 1 for cell in due}
    assert s.client.take(queue) is None
    assert s.client.queue(queue).running == len(due)
    for cell in due:
        with jobs[cell.id] as locked:
            for wake_id in _due_in(cell, queue):
                del cell.wakes[wake_id]
            if s.chance(0.3):
                made = locked.wake(queue)
                cell.wakes[made.id] = Wake(queue, made.at, is_due=True)


@step(1)
def count_queues(s):
    counts = Counter(
        (queue, bool(_due_in(cell, queue)))
        for cell in s.space.cells.values()
        for queue in {wake.queue for wake in cell.wakes.values()}
    )
    assert [(q.queue, q.due, q.scheduled, q.running, q.failed) for q in s.client.queues()] == [
        (queue, counts[queue, True], counts[queue, False], 0, 0) for queue in sorted({q for q, _ in counts})
    ]


@step(1)
def move_a_timer(s):
    """The idle time starts when the last wake-up goes, so the cell is still there for the next."""
    cell, handle = s.live(History, fits=lambda cell: not (cell.wakes or cell.lock or cell.has_ttl))
    cell.idle_seconds, is_done = FAR_SECONDS[0], s.chance(0.5)
    handle.update(idle_seconds=cell.idle_seconds)
    made = handle.wake("timer", at=PAST_TIMES[1] if is_done else FAR_TIMES[0])
    # Another cell's write tells a time, by the servers' own clock, before the wake-up went.
    clock = s.client.cell(checks.SCRATCH_ID)
    before = clock.append("note", None).created_at
    clock.delete(now=True)
    if is_done:
        with s.client.take("timer", ttl_seconds=_DAY, wait_seconds=30):
            pass
    else:
        handle.cancel_wake(made.id)
    assert handle.info().expires_at >= before + timedelta(seconds=cell.idle_seconds)
