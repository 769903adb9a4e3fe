"""What a context keeps of what only Anthropic can read, and what it gives in place of what an API refuses."""

import pytest

from cellq_core.api.branches import Point, Restore
from cellq_core.api.cells import Redact
from cellq_core.api.events import ReadContext
from tests.support.blocks import (
    CITATION,
    DOCUMENT,
    FALLBACK,
    HOUR_MARK,
    JPEG,
    MARK,
    REFERENCE,
    answered,
    assistant,
    compaction,
    image,
    image_url,
    result,
    server_result,
    server_use,
    system,
    text,
    thinking,
    use,
    user,
)
from tests.support.sdk_types import THINKING, assert_anthropic_accepts, blocks_of, signature
from tests.unit.cell.harness import event
from tests.unit.cell.test_cell_transcript import store


def sent(cell, max_messages=None):
    assert_anthropic_accepts(request := cell.request(max_messages))
    return request["messages"]


def reply(cell, thought, *content, max_messages=None):
    """Ask a model that binds its thinking to the request, and store its answer."""
    assert_anthropic_accepts(request := cell.request(max_messages))
    cell.world.wait(1)
    store(cell, assistant(thinking(signature(request)) | {"thinking": thought}, *(content or ["Yes"])))


def talk(cell, thoughts, max_messages=None):
    for thought in thoughts:
        store(cell, user("Hi"))
        reply(cell, thought, max_messages=max_messages)


def thoughts(cell, max_messages=None):
    blocks = (block for message in sent(cell, max_messages) for block in blocks_of(message["content"]))
    return "".join(block["thinking"] for block in blocks if block["type"] in THINKING)


def test_thinking_goes_back_until_max_messages_cuts_something(cell):
    talk(cell, "ab", max_messages=4)
    assert thoughts(cell, 4) == "ab"
    talk(cell, "cd", max_messages=4)
    assert sent(cell, 4) == [user("Hi"), assistant("Yes")] * 2


def test_a_turn_that_is_using_tools_goes_on_without_its_thinking(cell):
    talk(cell, "a")
    store(cell, user("Look"))
    reply(cell, "b", use())
    store(cell, user(result()))
    assert thoughts(cell) == "ab"
    assert sent(cell, 3) == [user("Look"), assistant(use()), user(result())]


def test_after_a_compaction_only_later_thinking_goes_back(cell):
    talk(cell, "ab")
    cell.append("compaction", {"summary": "So far", "keep_from": 3})
    talk(cell, "cd")
    assert (thoughts(cell), len(sent(cell))) == ("cd", 6)
    cell.append("compaction", {})
    talk(cell, "e")
    assert thoughts(cell) == "e"
    cell.write(Restore(Point(4)))
    assert thoughts(cell) == "ab"


def test_a_later_system_message_changes_what_all_thinking_came_after(cell):
    store(cell, system("Rules"))
    talk(cell, "a")
    assert thoughts(cell) == "a"
    store(cell, system("More rules"))
    talk(cell, "b")
    assert thoughts(cell) == "b"


def _request(*parts, **more):
    return event("user_message", {"kind": "request", "parts": parts, **more})


def test_pydantic_ais_system_prompt_and_newest_instructions_are_never_cut(cell):
    rules, asked = ({"part_kind": f"{role}-prompt", "content": role} for role in ("system", "user"))
    cell.batch([_request(rules, asked, instructions="Old")])
    reply(cell, "a")
    assert (cell.request()["system"], thoughts(cell)) == ("system\n\nOld", "a")
    cell.batch([_request(asked, instructions="New")])
    for thought in "bcd":
        reply(cell, thought, use(thought))
        cell.batch([_request({"part_kind": "tool-return", "tool_name": "f", "tool_call_id": thought})])
    assert thoughts(cell) == "bcd"
    assert cell.context(0) == cell.context(2)[:2] == [system("system"), system("New")]


def test_a_late_result_costs_only_the_thinking_that_did_not_see_it(cell):
    store(cell, user("Look"))
    reply(cell, "a", "Soon", use())
    talk(cell, "b")
    store(cell, user(result()))
    reply(cell, "c")
    assert thoughts(cell) == "ac"


def test_thinking_that_may_have_seen_what_is_redacted_is_left_out(cell):
    talk(cell, "ab")
    store(cell, user("Hi"))
    under_way = assistant(thinking(signature(cell.request())), "Yes")
    cell.write(Redact([3]))
    cell.world.wait(1)
    store(cell, under_way)
    talk(cell, "de")
    assert thoughts(cell) == "ade"
    child = cell.fork()
    talk(child, "fg")
    assert thoughts(child) == "ag"


def test_thinking_is_left_out_where_some_types_are_hidden(cell):
    talk(cell, "a")
    assert cell.read(ReadContext(None, "anthropic", shown_types=["agent_message"]))["messages"] == [
        assistant("Yes")
    ]


def test_litellms_thinking_is_left_out_of_a_chat_message_that_is_stale(cell):
    store(cell, user("Hi"), answer := assistant("Yes") | {"thinking_blocks": [thinking()]})
    assert (cell.context()[1:], cell.context(1)) == ([answer], [assistant("Yes")])


def test_thinking_stays_with_the_tool_call_events_that_it_led_to(cell):
    store(cell, user("Hi"), assistant(thinking("broken off")))
    cell.append("tool_call", {"call_id": "unanswered", "tool": "f"})
    store(cell, assistant(thinking()))
    cell.append("tool_call", {"call_id": "c1", "tool": "f"})
    store(cell, user(result()))
    assert sent(cell)[1] == assistant(thinking(), use())


def test_thinking_that_a_reply_was_broken_off_after_does_not_join_the_next(cell):
    def thought(signed):
        return {"type": "reasoning", "summary": [], "provider_data": {"thinking_blocks": [thinking(signed)]}}

    store(cell, user("Hi"), thought("broken off"), thought("signed"), assistant("Yes") | {"type": "message"})
    assert sent(cell)[1:] == [assistant(thinking(), "Yes")]


def test_thinking_ends_at_a_server_tool_that_a_framework_stored_in_its_own_form(cell):
    talk(cell, "a")
    about = {"tool_name": "web_search", "tool_call_id": "srvtoolu_1"}
    parts = [{"part_kind": f"builtin-tool-{kind}", **about} for kind in ("call", "return")]
    store(cell, user("Hi"), {"kind": "response", "parts": parts}, assistant(thinking(), "Yes"))
    assert thoughts(cell) == "a"


def test_a_failed_result_with_no_output_says_that_it_failed(cell):
    cell.batch(
        [
            event("tool_call", {"call_id": "c1", "tool": "f"}),
            event("tool_result", {"call_id": "c1", "ok": False}),
        ]
    )
    assert sent(cell)[1] == user(result(content="The tool failed.", is_error=True))


_CODE = server_use() | {"name": "code_execution"}
_CALLER = {"type": "code_execution_20250825", "tool_id": _CODE["id"]}
_RAN = {"type": "code_execution_result", "stdout": "", "stderr": "", "return_code": 0, "content": []}
_RAN = server_result() | {"type": "code_execution_tool_result", "content": _RAN}
UNCHANGED = {
    "compaction": [user("Hi"), assistant(compaction(encrypted_content="x"), thinking(), "Yes"), user("Hi")],
    "failed compaction": [user("Hi"), assistant(compaction(None)), user("Hi"), assistant(compaction())],
    "signed compaction": [assistant(compaction(signature="s", tool_changes=None)), user("Hi")],
    "fallback": [user("Hi"), assistant("Well", FALLBACK | {"trigger": None}, thinking(), "Yes")],
    "tool reference": [user("Hi"), assistant(use()), user(result(content=[REFERENCE]))],
    "paused turn": [user("Hi"), assistant(server_use())],
    "deferred server tool": [
        assistant(server_use(), use()),
        user(result()),
        assistant(server_result(), "Yes"),
    ],
    "calls from code": [assistant(_CODE, use(caller=_CALLER)), user(result()), assistant(_RAN), user("Hi")],
    "toolset": [assistant(use(name="f" * 100, toolset_name="t")), user(result(toolset_name="t"))],
    "citation": [user(DOCUMENT, "Hi"), assistant(text("Hot", citations=[CITATION]))],
    "upload": [user({"type": "container_upload", "file_id": "file_1"}, "Hi")],
    "files": [
        user(*({"type": kind, "source": {"type": "file", "file_id": "f"}} for kind in ("image", "document")))
    ],
    "documents": [
        user(
            {"type": "document", "source": {"type": "url", "url": "https://a.test/a"}, "title": "A"},
        )
    ],
    "document of blocks": [
        user({"type": "document", "source": {"type": "content", "content": [text("Tea")]}})
    ],
    "redacted thinking": [user("Hi"), assistant({"type": "redacted_thinking", "data": "x"}, "Yes ")],
}


@pytest.mark.parametrize("name", UNCHANGED)
def test_anthropics_own_blocks_go_back_unchanged(cell, name):
    store(cell, *UNCHANGED[name])
    assert sent(cell) == UNCHANGED[name]


def _marked(words, mark=MARK):
    return text(words, cache_control=mark)


REPAIRED = {
    "a signed compaction starts the messages": (
        [user("Old"), assistant("Old"), assistant(compaction(signature="s")), user("Hi")],
        [assistant(compaction(signature="s")), user("Hi")],
    ),
    "and so does a second one": (
        [user("1"), assistant(compaction("1")), user("2"), assistant(compaction("2"), "Yes"), user("3")],
        [assistant(compaction("2"), "Yes"), user("3")],
    ),
    "what a model did before it declined": (
        [assistant(thinking("1"), "Well", use(), server_use(), FALLBACK, thinking("2"), "Yes")],
        [assistant("Well", FALLBACK, thinking("2"), "Yes")],
    ),
    "thinking after a call with no result": (
        [assistant(thinking("1"), use("a"), thinking("2"), use("b")), user(result("b"))],
        [assistant(thinking("1"), use("b")), user(result("b"))],
    ),
    "code that the user broke in on": (
        [assistant(_CODE, thinking(), use(caller=_CALLER)), user(result(), "Stop")],
        [assistant(use()), user(result(), "Stop")],
    ),
    "a failed result's image": (
        [assistant(use()), user(result(content=[text("No"), image()], is_error=True), "Hi")],
        [assistant(use()), user(result(content="No", is_error=True), image(), "Hi")],
    ),
    "text beside a tool reference": (
        [assistant(use()), user(result(content=[text("Loaded"), REFERENCE]))],
        [assistant(use()), user(result(content=[REFERENCE]), "Loaded")],
    ),
    "a wrong media type": ([user(image(JPEG))], [user(image(JPEG, "image/jpeg"))]),
    "base64 in lines": ([user(image("iVBO\nRw0KGgo"))], [user(image())]),
    "half an emoji": ([user("\\ud83d 😀 \ud83d")], [user("\\ud83d 😀 \ufffd")]),
    "the oldest cache marks": (
        [
            system(_marked("Rules", HOUR_MARK)),
            *(user(_marked(each)) for each in "abcd"),
            user(_marked("e", HOUR_MARK)),
        ],
        [user(text("a")), user(text("b")), *(user(_marked(each)) for each in "cde")],
    ),
}


@pytest.mark.parametrize("name", REPAIRED)
def test_a_repair_for_anthropic_keeps_the_rest(cell, name):
    stored, wanted = REPAIRED[name]
    store(cell, *stored)
    assert sent(cell) == wanted


def test_a_citation_goes_with_the_document_that_is_cut(cell):
    store(
        cell,
        user(DOCUMENT),
        user(DOCUMENT | {"title": "Other"}),
        assistant(text("Hot", citations=[CITATION])),
    )
    assert sent(cell, 2)[1] == assistant("Hot")


def test_openai_is_given_a_compactions_summary_and_no_fallback(cell):
    store(
        cell,
        assistant(compaction(signature="s")),
        user("Hi"),
        assistant(FALLBACK),
        assistant(FALLBACK, "Yes"),
    )
    assert cell.context() == [assistant("So far."), user("Hi"), assistant("Yes")]


def test_a_repair_for_openai_keeps_the_rest(cell):
    ids = [f"{'a' * 40}{n}" for n in range(130)]
    asked = user(image_url(f"data:image/png;base64,{JPEG}") | {"own": 1})
    store(cell, asked, *answered(*ids))
    first, *rest = cell.context()
    assert first == user(image_url(f"data:image/jpeg;base64,{JPEG}") | {"own": 1})
    assert [len(each["tool_calls"]) for each in rest if each["role"] == "assistant"] == [128, 2]
    assert (cell.context(131), cell.context(132)) == ([], rest)
