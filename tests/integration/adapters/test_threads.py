"""A LangGraph thread is a cell like any other: it shows its conversation, and it rewinds and forks."""

import random
from copy import deepcopy
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import REMOVE_ALL_MESSAGES
from langgraph.types import Command

from cellq import CheckpointNotFound, Client, Conflict, RecordQuery
from cellq.adapters.langgraph import CellqSaver
from tests.integration.adapters.graphs import STATES, chat, on, review, story
from tests.support.serializers import SERIALIZERS


@pytest.fixture
def url(stack):
    return stack.url


def say(graph, text, config=None):
    return contents(graph.invoke({"messages": [HumanMessage(text, id=text)]}, config or on("t"))["messages"])


def contents(messages):
    return [each["content"] if isinstance(each, dict) else each.content for each in messages]


def state_of(graph, thread="t"):
    return contents(graph.get_state(on(thread)).values.get("messages", []))


def stored(cell):
    (page,) = cell.read([RecordQuery(prefix=b"")]).results
    return b"".join(record.value for record in page.records) + str(cell.events(branch="all")).encode()


@pytest.mark.parametrize("state", STATES)
def test_the_conversation_shows_live(saver, cell, state):
    graph = chat(saver, state=state)
    with cell.stream(0) as stream:
        say(graph, "one")
        assert [next(stream).event_type for _ in range(2)] == ["user_message", "agent_message"]
    for turn in range(5):
        said = say(graph, str(turn))
    assert (
        contents(cell.context()) == contents(cell.messages()) == [turn.text for turn in cell.turns()] == said
    )
    assert cell.info().event_sequence == len(said)


def test_a_checkpoint_is_restored_forked_and_undone(saver, cell):
    graph = chat(saver)
    first = say(graph, "one")
    before, point = story(graph, on("t")), cell.checkpoint()
    both = say(graph, "two")
    after = story(graph, on("t"))
    child = cell.fork(saver.cell_id("u"), checkpoint_id=point.id)
    assert (story(graph, on("u")), contents(child.context())) == (before, first)
    assert b"two" not in stored(child)
    undo = cell.restore(point.id).undo_checkpoint_id
    assert (story(graph, on("t")), contents(cell.context())) == (before, first)
    assert say(graph, "instead") == [*first, "instead", "reply 3"]
    cell.restore(undo)
    assert (story(graph, on("t")), contents(cell.context())) == (after, both)


def test_a_restore_to_a_users_message_runs_the_reply_again(saver, cell):
    say(chat(saver), "one")
    cell.restore(sequence=1)
    graph = chat(saver, lambda state: [AIMessage("another reply")])
    assert graph.get_state(on("t")).next == ("reply",)
    assert (
        contents(graph.invoke(None, on("t"))["messages"])
        == contents(cell.context())
        == ["one", "another reply"]
    )
    cell.append("note", 1, parent_sequence=2)
    assert state_of(graph) == contents(cell.context()) == ["one", "reply 1"]


def test_an_interrupt_in_a_subgraph_can_be_answered_again(saver, cell):
    graph = review(saver)
    graph.invoke({"messages": [HumanMessage("Begin", id="0")]}, on("t"))
    waiting, point = story(graph, on("t")), cell.checkpoint()
    graph.invoke(Command(resume="yes"), on("t"))
    approved, undo = story(graph, on("t")), cell.restore(point.id).undo_checkpoint_id
    assert story(graph, on("t")) == waiting
    notes = graph.invoke(Command(resume="no"), on("t"))["notes"]
    assert ("no" in notes, "yes" in notes) == (True, False)
    cell.restore(undo)
    assert story(graph, on("t")) == approved


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("seed", range(2))
def test_any_point_has_the_thread_as_it_was_and_the_context_is_its_messages(stack, name, state, seed):
    chance, client = random.Random(seed), Client(stack.redis_url)
    saver = CellqSaver(client, prefix=name, cache_bytes=seed * 2**20)
    graph, thread, points = chat(saver, state=state), "0", {}

    def seen():
        return deepcopy(list(saver.list(on(thread)))), state_of(graph, thread)

    def without_ids(found):
        return [(each.checkpoint, each.pending_writes) for each in found[0]], found[1]

    say(graph, "start", on(thread))
    for step in range(30):
        cell, messages = (
            client.cell(saver.cell_id(thread)),
            graph.get_state(on(thread)).values.get("messages"),
        )
        move = chance.choice(
            ["say"] * 3 + ["edit", "remove", "clear", "travel", "restore", "restore", "fork", "move"]
        )
        some = chance.choice(messages) if messages else None
        if move in ("edit", "remove", "clear") and some:
            removals = {
                "remove": [RemoveMessage(some.id)],
                "clear": [RemoveMessage(REMOVE_ALL_MESSAGES), some],
            }
            graph.update_state(
                on(thread), {"messages": removals.get(move, [AIMessage(f"edit {step}", id=some.id)])}
            )
        elif move == "travel":
            say(graph, f"back {step}", chance.choice(list(saver.list(on(thread)))).config)
        elif move in ("restore", "fork") and points:
            point, left = chance.choice(list(points)), without_ids(seen())
            if move == "restore":
                points[cell.restore(point).undo_checkpoint_id] = left
            else:
                cell = cell.fork(saver.cell_id(thread := str(step)), checkpoint_id=point)
            assert without_ids(seen()) == points[point]
            points = {} if move == "fork" else points
        elif move == "move":
            left, document = without_ids(seen()), cell.export()
            cell = client.import_cell(document, saver.cell_id(thread := str(step)))
            assert (without_ids(seen()), cell.info().event_sequence) == (
                left,
                document["export"]["meta"]["event_sequence"],
            )
        else:
            say(graph, f"say {step}", on(thread))
        assert contents(cell.context()) == contents(cell.messages()) == state_of(graph, thread), (step, move)
        points[cell.checkpoint().id] = without_ids(seen())
    client.close()


def test_an_edit_costs_two_events_however_long_the_thread(saver, cell):
    graph = chat(saver)
    for turn in range(10):
        say(graph, str(turn))
    graph.update_state(on("t"), {"messages": [HumanMessage("edited", id="0")]})
    assert [(turn.role, turn.text) for turn in cell.turns(since=20)] == [
        ("user", "edited"),
        ("note", "No longer in the conversation: #1."),
    ]
    assert [message.sequence for message in cell.messages()][:2] == [21, 2]


def test_messages_are_found_under_another_name_and_as_plain_data(saver, client):
    class State(TypedDict):
        history: Annotated[list, add_messages]
        documents: list

    class Plain(TypedDict):
        messages: list

    inputs = {
        State: {"history": ["hi"], "documents": [{"title": "x" * 99}]},
        Plain: {"messages": [{"role": "user", "content": "hi"}]},
    }
    for state, given in inputs.items():
        graph = StateGraph(state).add_node("idle", lambda _: {}).add_edge(START, "idle").compile(saver)
        graph.invoke(given, on(state.__name__))
        assert client.cell(saver.cell_id(state.__name__)).context() == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(("serde", "cause"), [("encrypted", "is encrypted"), ("pickle", "a serializer")])
def test_an_unreadable_thread_says_so_and_still_rewinds(client, name, cell, serde, cause):
    graph = chat(CellqSaver(client, prefix=name, serde=SERIALIZERS[serde]))
    first, point = say(graph, "private"), cell.checkpoint()
    say(graph, "more")
    cell.restore(point.id)
    (notice,) = cell.context()
    assert (state_of(graph), notice["role"], cause in notice["content"]) == (first, "system", True)
    assert "private" not in str(cell.events(branch="all"))


@pytest.mark.parametrize("state", STATES)
def test_pruning_erases_what_no_checkpoint_has_on_any_branch(saver, cell, state):
    graph = chat(saver, state=state)
    graph.invoke({"messages": [HumanMessage("<removed>", id="0")]}, on("t"))
    old = cell.checkpoint()
    graph.update_state(on("t"), {"messages": [RemoveMessage("0")]})
    for turn in range(4):
        kept, point = say(graph, f"kept {turn}"), cell.checkpoint()
    say(graph, "<rewound>")
    undo = cell.restore(point.id).undo_checkpoint_id
    with pytest.raises(Conflict, match="prune the thread"):
        cell.redact([1])
    saver.prune(["t"])
    assert (b"<removed>" in stored(cell), b"<rewound>" in stored(cell)) == (False, False)
    for gone in (old.id, undo):
        with pytest.raises(CheckpointNotFound, match="pruned"):
            cell.restore(gone)
    say(graph, "later")
    cell.restore(point.id)
    assert state_of(graph) == contents(cell.context()) == kept
    assert say(graph, "on")[:-2] == kept


@pytest.mark.parametrize("state", STATES)
def test_a_run_that_is_rolled_back_leaves_the_conversation_and_every_branch(saver, cell, state):
    graph = chat(saver, state=state)
    first, point = say(graph, "one"), cell.checkpoint()
    say(graph, "<hidden>", on("t", metadata={"run_id": "hidden"}))
    cell.restore(point.id)
    say(graph, "<last>", on("t", metadata={"run_id": "last"}))
    saver.delete_for_runs(["last", "hidden"])
    assert state_of(graph) == contents(cell.context()) == first
    assert (b"<hidden>" in stored(cell), b"<last>" in stored(cell)) == (False, False)
    assert say(graph, "two") == contents(cell.context())


@pytest.mark.parametrize("state", ["list", "delta"])
@pytest.mark.parametrize("first_use", ["context", "stream", "fork", "checkpoint", "restore"])
def test_a_thread_that_was_stored_without_events_gets_its_history(saver, cell, unadopted, state, first_use):
    graph = chat(saver, state=state)
    first, said = say(graph, "one"), say(graph, "two")
    updated_at = cell.info().updated_at
    if first_use == "context":
        assert (contents(cell.context()), cell.info().updated_at) == (said, updated_at)
    elif first_use == "stream":
        with cell.stream(0) as stream:
            assert next(stream).payload["content"] == "one"
    elif first_use == "fork":
        assert contents(cell.fork(saver.cell_id("u"), sequence=2).context()) == state_of(graph, "u") == first
    elif first_use == "checkpoint":
        assert cell.checkpoint().sequence == 4
    cell.restore(sequence=2)
    assert state_of(graph) == first
    assert say(graph, "three") == contents(cell.context())


@pytest.mark.parametrize("is_adopted", [True, False])
def test_a_reply_that_overtook_its_checkpoint_is_not_at_the_users_message(saver, cell, request, is_adopted):
    if not is_adopted:
        request.getfixturevalue("unadopted")
    say(chat(saver), "one")
    last, *_ = saver.list(on("t"))
    checkpoint = empty_checkpoint() | {"channel_values": {"messages": [HumanMessage("asked")]}}
    config = {"configurable": last.config["configurable"] | {"checkpoint_id": checkpoint["id"]}}
    saver.put_writes(config, [("messages", [AIMessage("early")])], "task")
    saver.put(last.config, checkpoint, {}, {"messages": 9})
    undo = cell.restore(sequence=3).undo_checkpoint_id
    assert (saver.get_tuple(on("t")).config, saver.get_tuple(on("t")).pending_writes) == (config, [])
    cell.restore(undo)
    assert len(saver.get_tuple(on("t")).pending_writes) == 1
