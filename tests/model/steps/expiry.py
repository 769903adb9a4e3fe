"""What ends with time. Each step sets the shortest time there is, and waits for the servers to end it."""

import pytest

from cellq import CellNotFound, LockLost, MemoryNotFound
from cellq_core.api.locks import LockCell
from tests.model import checks
from tests.model.model import STORE_ID, History, Store, Thread
from tests.model.step import EITHER, step
from tests.model.steps.deleting import undelete_all
from tests.model.values import CALLERS, FAR_SECONDS, PAST_TIMES


def _wait_for_the_trash(s):
    def is_equal():
        found = sorted((each.id, each.cause) for each in s.client.trash())
        return found == sorted((each.cell.id, each.cause) for each in s.space.trash)

    s.wait_for(is_equal, "the expired cells to be in the trash")
    checks.check_listing(s.client.list_cells(kind="*"), s.space.cells.values())


@step(1, EITHER, slow=True)
def run_out_of_time(s):
    cell, handle = s.live(History, Thread)
    handle.update(ttl_seconds=1)
    cell.has_ttl = True
    s.space.throw_away(cell, "ttl")
    _wait_for_the_trash(s)
    with pytest.raises(CellNotFound):
        handle.events()
    undelete_all(s)


@step(1, EITHER, slow=True)
def go_idle(s):
    """Of two cells with the same idle time, the one with a wake-up that is due stays."""
    waiting, idle = s.client.cell("waiting"), s.client.cell("idle")
    waiting.wake("idling", at=PAST_TIMES[1])
    waiting.update(idle_seconds=1)
    s.client.create(idle.id, idle_seconds=1)
    s.wait_for(lambda: s.client.trash(id_prefix=idle.id), "the idle cell to expire")
    assert [each.cause for each in s.client.trash(id_prefix=idle.id)] == ["idle"]
    assert [wake.state for wake in waiting.wakes()] == ["due"]
    waiting.delete(now=True)
    idle.delete(now=True)


@step(1)
def set_retention(s):
    seconds = s.space.retention_seconds = s.maybe(FAR_SECONDS)
    answer = s.client.set_retention(seconds)
    assert (answer.idle_seconds, answer.expiring_cells) == (seconds, 0)
    assert s.client.retention() == answer


@step(1, EITHER, slow=True)
def set_retention_by_mistake(s):
    s.client.set_retention(1)
    for cell in list(s.space.cells.values()):
        if not (cell.idle_seconds or cell.lock or cell.wakes or isinstance(cell.content, Store)):
            s.space.throw_away(cell, "idle")
    _wait_for_the_trash(s)
    s.space.retention_seconds = s.client.set_retention(None).idle_seconds
    assert s.space.retention_seconds is None
    undelete_all(s)


@step(1, EITHER, slow=True)
def crash_with_a_job_and_a_lock(s):
    """The job is delivered again, and the lock's holder is fenced off."""
    failing, locked = s.client.cell("failing"), s.client.cell("locked")
    token = s.access.send(locked.id, LockCell(ttl_seconds=0.001))["lock"]["token"]
    failing.wake("crashing")
    with pytest.raises(ZeroDivisionError), s.client.take("crashing", ttl_seconds=3600, wait_seconds=30):
        raise ZeroDivisionError
    job = s.wait_for(lambda: s.client.take("crashing", ttl_seconds=3600), "the job to come again")
    with job:
        assert (job.cell_id, job.attempt) == (failing.id, 2)
    assert (failing.wakes(), locked.holder()) == ([], None)
    with pytest.raises(LockLost):
        locked.fenced(token).append("note", None)
    failing.delete(now=True)
    locked.delete(now=True)


@step(1, EITHER, slow=True)
def let_a_memory_and_an_item_expire(s):
    store, memory = s.access.store(s.pick(CALLERS)), s.access.memory(s.caller())
    store.put(("brief",), "key", s.values.object(), ttl=0.001)
    cell = s.space.get_or_create(STORE_ID, kind="documents")
    memory_id = memory.remember(s.values.text(), ttl_seconds=1, tags=["brief"])
    s.wait_for(lambda: not memory.memories(tag="brief"), "the memory to expire")
    with pytest.raises(MemoryNotFound):
        memory.recall(memory_id)
    checks.check_items(s, cell.content)
    # The jobs erase what has expired, and until then an export has it.
    store.delete(("brief",), "key")


def fail_a_job_five_times(s):
    """A wake-up that comes just before the last attempt still gets five of its own. This takes 15 seconds."""
    handle = s.client.cell("failing")
    handle.wake("crashing")
    for attempt in range(1, 6):
        job = s.wait_for(lambda: s.client.take("crashing", ttl_seconds=3600), "the job to come")
        with pytest.raises(ZeroDivisionError), job as locked:  # noqa: PT012
            if attempt == 4:
                late = locked.wake("crashing")
            raise ZeroDivisionError
    assert {wake.id: wake.state for wake in handle.wakes()}[late.id] != "failed"
    handle.delete(now=True)
