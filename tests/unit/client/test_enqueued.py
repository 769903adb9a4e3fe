import asyncio

import pytest

from cellq import OutcomeUnknown, Unavailable
from cellq.transports.enqueued import MOST_BYTES, EventQueue
from cellq_core.api.events import NewEvent

pytestmark = pytest.mark.anyio


class Gate:
    """A transport that answers once it is opened."""

    def __init__(self, error=None):
        self.open, self.error, self.sent = asyncio.Event(), error, []

    async def run(self, call):
        self.sent += [event.event_type for event in call.request.events]
        await self.open.wait()
        if self.error:
            raise self.error


async def test_a_full_queue_makes_callers_wait_in_turn():
    gate, payload = Gate(), b"0" * (MOST_BYTES // 3)
    queue = EventQueue(gate, {})
    events = [NewEvent(name, b"0" if name == "d" else payload) for name in "abcd"]
    adding = [asyncio.create_task(queue.add("cell", event)) for event in events]
    await asyncio.sleep(0.01)
    assert [task.done() for task in adding] == [True, True, False, False]
    gate.open.set()
    await asyncio.gather(*adding)
    await queue.flush()
    assert gate.sent == list("abcd")


async def test_nothing_is_sent_behind_a_failed_batch_until_a_flush_has_reported_it():
    gate = Gate(OutcomeUnknown("No answer.", "key"))
    queue = EventQueue(gate, {})
    await queue.add("cell", NewEvent("a", b"0"))
    await asyncio.sleep(0)
    await queue.add("cell", NewEvent("b", b"0"))
    gate.open.set()
    await queue.settle()
    gate.error = None
    with pytest.raises(OutcomeUnknown):
        await queue.add("cell", NewEvent("c", b"0"))
    await queue.flush("another")
    with pytest.raises(OutcomeUnknown, match="last 2 events"):
        await queue.flush()
    await queue.add("cell", NewEvent("d", b"0"))
    await queue.flush()
    assert gate.sent == ["a", "d"]


async def test_all_who_waited_for_a_failed_batch_learn_of_it_though_a_flush_took_the_failure():
    gate = Gate(OutcomeUnknown("No answer.", "the batch's key"))
    queue = EventQueue(gate, {})
    await queue.add("cell", NewEvent("a", b"0"))
    waiting = [queue.flush(), queue.flush("cell"), queue.make_way("cell")]
    outcomes = asyncio.gather(*waiting, return_exceptions=True)
    await asyncio.sleep(0)
    gate.open.set()
    # The later write was never sent, and must not be tried again under the batch's key.
    assert list(map(type, await outcomes)) == [OutcomeUnknown, OutcomeUnknown, Unavailable]
