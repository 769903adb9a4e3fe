"""The context is always a list of messages that a model accepts."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core.api.branches import Point, Restore
from cellq_core.api.cells import Delete, Redact
from cellq_core.transcript import pairing, read
from tests.support.sdk_types import assert_anthropic_accepts, assert_openai_accepts
from tests.unit.cell.harness import World, event

TYPES = {
    "system": "system_message",
    "user": "user_message",
    "assistant": "agent_message",
    "tool": "tool_result",
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def agent(text, *call_ids):
    calls = [{"id": id, "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in call_ids]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {})


def tool(call_id, text="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def stored(message):
    return event(TYPES[message["role"]], message)


def chat(cell, *messages):
    cell.batch([stored(message) for message in messages])


def test_a_well_formed_chat_comes_back_equal(cell):
    messages = [
        system("rules"),
        {"role": "user", "name": "ann", "content": [{"type": "text", "text": "hi"}]},
        agent(None, "a", "b") | {"refusal": None},
        tool("b", "") | {"name": "f"},
        tool("a"),
        system("a reminder"),
        agent("", "a"),
        tool("a", "again"),
        agent("done") | {"tool_calls": None},
    ]
    chat(cell, *messages)
    assert cell.context() == messages


def test_tool_events_become_chat_messages(cell):
    cell.batch(
        [
            event("user_message", {"content": {"asks": 1}, "tokens": 5}),
            event("tool_call", {"call_id": "a", "tool": "find", "args": {"q": "é"}}),
            event("token", "ignored"),
            event("tool_call", {"call_id": "unanswered", "tool": "find"}),
            event("tool_call", {"call_id": 7, "tool": "now"}),
            event("tool_result", {"call_id": "a", "ok": True, "output": {"hits": [1]}}),
            event("tool_result", {"call_id": 7, "ok": False, "output": "boom"}),
        ]
    )
    assert cell.context() == [
        user('{"asks":1}'),
        agent(None)
        | {
            "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "find", "arguments": '{"q":"é"}'}},
                {"id": "7", "type": "function", "function": {"name": "now", "arguments": "{}"}},
            ]
        },
        tool("a", '{"hits":[1]}'),
        tool("7", "boom"),
    ]


@pytest.mark.parametrize(
    ("messages", "repaired"),
    [
        ([agent("text", "a"), user("u")], [agent("text"), user("u")]),
        ([agent(None, "a"), user("u")], [user("u")]),
        ([agent(None, "a", "b"), tool("b")], [agent(None, "b"), tool("b")]),
        ([tool("a"), agent("t", "a")], [agent("t")]),
        ([user(""), system(None), agent([]), agent("t") | {"tool_calls": []}], [agent("t")]),
        ([agent(None, "a"), user("u"), tool("a")], [agent(None, "a"), tool("a"), user("u")]),
        ([agent("1", "a"), agent("2", "a"), tool("a")], [agent("1"), agent("2", "a"), tool("a")]),
        ([agent(None, "a"), tool("a", "1"), tool("a", "2")], [agent(None, "a"), tool("a", "1")]),
        ([agent(None, "a"), tool("a", None)], [agent(None, "a"), tool("a", "")]),
    ],
)
def test_what_a_model_would_reject_is_repaired(cell, messages, repaired):
    chat(cell, *messages)
    assert cell.context() == repaired


def test_max_messages_never_parts_a_result_from_its_call_nor_counts_system_messages(cell):
    messages = [system("s"), user("u"), agent(None, "a"), tool("a"), agent("done")]
    chat(cell, *messages, user(""))
    assert [cell.context(most)[1:] for most in range(6)] == [messages[n:] for n in (5, 4, 4, 2, 1, 1)]
    assert cell.context(0) == [system("s")]


def test_the_latest_compaction_of_the_active_branch_stands_for_what_came_before(cell):
    chat(cell, system("s"), user("1"), agent(None, "a"), tool("a"), user("2"))
    whole = cell.context()
    cell.append("compaction", {"summary": "first"})
    chat(cell, user("3"))
    assert (cell.context(), cell.meta()["compaction_boundary"]) == (
        [system("s"), system("first"), user("3")],
        6,
    )
    cell.append("compaction", {"summary": "second", "keep_from": 4})
    assert cell.context() == [system("s"), system("second"), user("2"), user("3")]
    assert cell.context(1) == [system("s"), system("second"), user("3")]
    cell.append("compaction", {"keep_from": 7})
    assert (cell.context(), cell.meta()["compaction_boundary"]) == ([*whole, user("3")], 9)
    cell.write(Restore(Point(5)))
    assert (cell.context(), cell.meta()["compaction_boundary"]) == (whole, None)


def test_a_redacted_call_takes_its_result_out_of_the_context(cell):
    chat(cell, user("u"), agent(None, "a"), tool("a"))
    cell.write(Redact([2]))
    assert cell.context() == [user("u")]


ids = st.sampled_from("abc")
texts = st.sampled_from(["text", "more", "", None, [], 5])
junk = st.sampled_from([None, 1, "a", [], [1], {}, [{}], [{"id": 1}], True, 10**30, -1])
FIELDS = "role content name tool_calls tool_call_id call_id tool args output summary keep_from"
any_event = st.one_of(
    st.builds(stored, st.builds(user, texts) | st.builds(system, texts) | st.builds(tool, ids, texts)),
    st.builds(lambda text, calls: stored(agent(text, *calls)), texts, st.lists(ids, max_size=3)),
    st.builds(lambda id: event("tool_call", {"call_id": id, "tool": "f", "args": {}}), ids),
    st.builds(lambda id, output: event("tool_result", {"call_id": id, "output": output}), ids, texts),
    st.builds(lambda n: event("compaction", {"summary": "s", "keep_from": n}), st.integers(0, 12)),
    st.builds(
        event,
        st.sampled_from([*TYPES.values(), "tool_call", "compaction"]),
        junk | st.dictionaries(st.sampled_from(FIELDS.split()), junk),
    ),
)


def test_any_history_gives_a_well_formed_context_at_every_length(tmp_path):
    with closing(World(tmp_path)) as world:
        cell, again = world.cell(), world.cell()

        @settings(derandomize=True, deadline=None, database=None, max_examples=250)
        @given(st.lists(any_event, min_size=6, max_size=25))
        def check(events):
            cell.batch(events)
            whole = cell.context()
            spoken = [message for message in whole if message["role"] != "system"]
            cuts = [cell.context(most) for most in range(len(spoken) + 1)]
            chat(again, *whole)
            repeated = again.context()
            assert_anthropic_accepts(cell.request())
            cell.write(Delete())
            again.write(Delete())
            assert repeated == cuts[-1] == whole
            for most, cut in enumerate(cuts):
                assert_openai_accepts(cut, own_fields=True)
                newest = spoken[len(spoken) - most :]
                while newest and newest[0]["role"] == "tool":
                    del newest[0]
                assert [message for message in cut if message["role"] != "system"] == newest
                assert len(cut) - len(newest) == len(whole) - len(spoken)

        check()


def test_what_the_context_would_leave_out_is_counted():
    told = {"role": "tool", "content": "told"}
    messages = [told, user("u"), tool("x"), agent(None, "a", "b", "c"), tool("a"), tool("a"), tool("y")]
    turns = [read(each.event_type, each.payload) for each in map(stored, messages)]
    assert pairing.left_out(turns) == (2, 3)
    assert pairing.left_out(turns[:2]) == (0, 0)
