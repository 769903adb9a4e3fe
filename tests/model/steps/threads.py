"""LangGraph threads, through real graphs. Each transport has its own saver, as two processes would."""

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage

from cellq import CellClosed, CellLocked, CheckpointNotFound, Conflict, LockLost, ops
from tests.model import checks
from tests.model.graphs import config_of, shape_of, thread_of
from tests.model.model import THREAD_IDS, Thread, ids_like
from tests.model.step import EITHER, refused_if, step
from tests.model.steps.deleting import erase_caller
from tests.model.steps.history import free_id, is_barred, is_closed, note_fork, rewinding
from tests.model.values import words_in

_MOST_MESSAGES = 15
_DURABILITIES = "sync", "async", "exit"


def thread_cell(s, cell_id):
    return s.space.get_or_create(cell_id, kind="langgraph", metadata={"thread_id": thread_of(cell_id)})


def _new_message(s):
    return f"m{s.values.word()[2:]}", s.values.text()


def _invoke(s, cell_id, messages, durability, midway=lambda: None, **configurable):
    """A turn is the user's message and two replies."""
    (id, text), *replies = messages
    config = config_of(cell_id, replies=replies, midway=midway, **configurable)
    graph = s.access.graphs[shape_of(cell_id)]
    return graph.invoke({"messages": [HumanMessage(text, id=id)]}, config, durability=durability)


def _open_thread(s, fits=lambda cell: True, evenly=False):
    return s.live(Thread, fits=lambda c: c.content.state and not c.is_closed and fits(c), evenly=evenly)


@step(5)
def take_a_turn(s):
    cell, handle = s.any_of(THREAD_IDS)
    if cell and len(cell.content.messages) > _MOST_MESSAGES:
        s.access.saver.delete_thread(thread_of(cell.id))
        s.space.throw_away(cell, "deleted")
        cell = None
    messages, durability, caller_id = (
        tuple(_new_message(s) for _ in range(3)),
        s.pick(_DURABILITIES),
        s.caller(),
    )
    with refused_if({CellClosed: is_closed(cell)}):
        answer = _invoke(s, handle.id, messages, durability, caller_id=caller_id)
    cell = thread_cell(s, handle.id)
    cell.caller_id, before = cell.caller_id or caller_id, cell.content.state
    # How many of the messages each of the turn's checkpoints has.
    for length in [3] if durability == "exit" else [1, 3] if shape_of(cell.id) == "subgraph" else [1, 2, 3]:
        cell.content.move_to(before + messages[:length])
    assert tuple((each.id, each.content) for each in answer["messages"]) == cell.content.state


@step(1)
def read_thread(s):
    checks.check_content(s, s.live(Thread)[0])


@step(1)
def remove_or_edit_a_message(s):
    cell, _ = _open_thread(s, lambda cell: len(cell.content.state) > 1)
    (id, _), text, shape = (
        s.pick(cell.content.state),
        s.values.text() if s.chance(0.3) else None,
        shape_of(cell.id),
    )
    change = HumanMessage(text, id=id) if text else RemoveMessage(id)
    last_node = "agent" if shape == "subgraph" else "second"
    s.access.graphs[shape].update_state(config_of(cell.id), {"messages": [change]}, last_node)
    state = [(id, text) if each[0] == id else each for each in cell.content.state]
    cell.content.move_to(tuple(each for each in state if each[1]))
    if s.chance(0.5):
        _prune(s, cell)


def _prune(s, cell):
    handle = s.client.cell(cell.id)
    updated_at = handle.info().updated_at
    s.access.saver.prune([thread_of(cell.id)])
    cell.content.prune()
    assert handle.info().updated_at == updated_at
    assert len(list(s.access.saver.list(config_of(cell.id)))) == bool(cell.content.state)
    checks.check_export(s, cell)


@step(1, EITHER)
def prune(s):
    cell, _ = s.live(Thread)
    _prune(s, cell)
    checks.check_content(s, cell)


@step(1)
def put_a_record_in_a_thread(s):
    (cell, handle), key, value = _open_thread(s), s.pick([b"pdf/0", b"contract.pdf"]), s.values.binary()
    (put,) = handle.commit([ops.put_record(key, value, erase=True)]).results
    cell.content.records[key] = put.version, value


@step(2)
def make_a_threads_checkpoint(s):
    cell, handle = s.live(Thread)
    cell.content.checkpoints[handle.checkpoint().id] = cell.content.line


def _sequence_of(handle, message):
    (sequence,) = (event.sequence for event in handle.events() if words_in(event) == words_in(message[1]))
    return sequence


def _point(s, thread, handle):
    """A place as a request names it, and the line that leads there, or None if that has been pruned."""
    if checkpoint_id := s.maybe(thread.checkpoints, 0.3):
        return {"checkpoint_id": checkpoint_id}, thread.checkpoints[checkpoint_id]
    message = s.pick(thread.added())
    return {"sequence": _sequence_of(handle, message)}, thread.line_at(message)


def _check_landing(handle, point, landed, line):
    """The point that the answer names has every message that was kept, and no other."""
    assert landed <= point.get("sequence", landed)
    shown = words_in(handle.events(before=landed + 1))
    assert words_in(line[-1]) <= shown <= words_in(line)


@step(1)
def restore_a_thread(s):
    cell, handle = _open_thread(s)
    (point, line), (handle, preempt) = _point(s, cell.content, handle), rewinding(s, cell, handle)
    with refused_if({CheckpointNotFound: not line, CellLocked: is_barred(cell, handle, preempt)}):
        landed = handle.restore(**point, preempt=preempt)
    cell.content.line, cell.lock = line, None if preempt else cell.lock
    checks.check_conversation(s, cell)
    _check_landing(handle, point, landed, line)


@step(1, EITHER)
def fork_a_thread(s):
    cell, handle = s.live(Thread)
    point, line = _point(s, cell.content, handle) if s.chance(0.7) else ({}, cell.content.line)
    child_id = free_id(s, cell, ids_like(cell.id))
    with refused_if({CheckpointNotFound: not line}):
        child = handle.fork(child_id, **point)
    checks.check_content(s, note_fork(s, cell, child_id, cell.content.fork(line)))
    _check_landing(child, point, child.info().forked_from.sequence, line)


@step(1, EITHER)
def redact_a_message_that_a_thread_holds(s):
    cell, handle = _open_thread(s)
    sequence = _sequence_of(handle, s.pick(cell.content.state))
    with refused_if({Conflict: True}):
        handle.redact([sequence])


@step(1, EITHER)
def restore_under_a_locked_agent(s):
    cell, handle = _open_thread(s, lambda cell: not cell.lock)
    thread, messages, before = cell.content, [_new_message(s) for _ in range(3)], handle.checkpoint().id
    thread.checkpoints[before] = thread.line

    def go_back():
        with pytest.raises(CellLocked):
            handle.restore(before)
        handle.restore(before, preempt=True)

    with pytest.raises(LockLost), s.access.saver.lock(thread_of(cell.id), ttl_seconds=3600):
        _invoke(s, cell.id, messages, "sync", go_back)
    thread.messages.append(messages[0])
    checks.check_conversation(s, cell)


@step(1, EITHER)
def erase_a_thread_under_its_agent(s):
    """The saver has the whole conversation in its cache, and must not store it again."""
    cell, handle = _open_thread(s, evenly=True)
    messages, by_caller = [_new_message(s) for _ in range(3)], cell.caller_id and s.chance(0.5)

    def erase():
        if by_caller:
            erase_caller(s, cell.caller_id, now=True)
        else:
            handle.delete(now=True)
            del s.space.cells[cell.id]

    with pytest.raises(CheckpointNotFound):
        _invoke(s, cell.id, messages, s.pick(_DURABILITIES), erase)
    assert not handle.exists()
