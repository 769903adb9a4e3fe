"""A snippet shows what was said, in every dialect."""

import json
from contextlib import closing

import pytest

from cellq_core.api.events import Append
from cellq_core.api.search import SearchCell
from tests.unit.cell.harness import World, event

SAID = "Your refund is on its way"
USAGE = {"input_tokens": 5123, "output_tokens": 77}


def adk(part):
    content = {"role": "model", "parts": [part]}
    return {"id": "ev-1", "invocation_id": "e-77", "author": "clerk", "content": content, "usage": USAGE}


def pydantic(part):
    return {"parts": [part], "usage": USAGE, "model_name": "m-1", "kind": "response", "run_id": "r-9"}


@pytest.fixture
def snippet(tmp_path):
    def of(query, event_type, payload):
        cell = world.cell()
        cell.write(Append([event(event_type, payload)]))
        (hit,) = cell.read(SearchCell(query))["hits"]
        return hit["snippet"]

    with closing(World(tmp_path)) as world:
        yield of


@pytest.mark.parametrize(
    ("event_type", "payload"),
    [
        ("agent_message", adk({"text": SAID})),
        ("agent_message", adk({"text": SAID, "thought": True})),
        ("agent_message", pydantic({"part_kind": "text", "content": SAID, "id": "p-1"})),
        ("tool_result", pydantic({"part_kind": "tool-return", "content": SAID, "tool_call_id": "c-1"})),
        ("agent_message", {"id": "refund-1", "content": [{"type": "text", "text": SAID}], "usage": USAGE}),
        ("agent_message", {"type": "ai", "data": {"content": SAID, "id": "run-1", "usage_metadata": USAGE}}),
        ("entry.assistant", {"uuid": "u-1", "cwd": "/a", "message": {"content": SAID, "usage": USAGE}}),
        ("item.function_call_output", {"call_id": "c-1", "output": SAID}),
        ("tool_result", {"call_id": "c-1", "output": f"\x1b[32m{SAID}\x1b[0m"}),
        ("audit", {"note": SAID}),
    ],
)
def test_ids_and_counts_are_left_out(snippet, event_type, payload):
    assert snippet("refund", event_type, payload) == SAID


def test_a_call_shows_its_tool_and_arguments(snippet):
    call = adk({"function_call": {"id": "c-1", "name": "pay", "args": {"to": "Ada"}}})
    assert snippet("ada", "agent_message", call) == 'pay {"to":"Ada"}'


def test_a_hit_on_an_id_shows_that_and_what_was_said(snippet):
    assert snippet("e-77", "agent_message", adk({"text": SAID})) == f"e-77 {SAID}"
    assert snippet("e-77 refund", "agent_message", adk({"text": SAID})) == SAID


@pytest.mark.parametrize(
    ("query", "output", "shown"),
    [
        ("wrote", r"[INFO] wrote C:\new\report7.txt", r"[INFO] wrote C:\new\report7.txt"),
        ("city", json.dumps({"city": "北京"}), '{"city": "北京"}'),
        ("report7", r'["C:\temp\report7.txt"]', r'["C:\temp\report7.txt"]'),
        ("failed", repr("1\n\x1b[31mFAILED"), "'1 FAILED'"),
    ],
)
def test_escapes_are_undone_in_json_and_where_they_hide_the_word(snippet, query, output, shown):
    assert snippet(query, "tool_result", {"call_id": "c-1", "output": output}) == shown
