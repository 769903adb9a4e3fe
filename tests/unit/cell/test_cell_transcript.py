"""Every framework's messages read as one kind of turn, and come out as either model accepts them."""

import json
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core.api.cells import Delete
from cellq_core.api.events import ReadContext, ReadEvents, ReadMessages
from cellq_core.json.values import Value
from cellq_core.transcript import event_type_for
from tests.support import spellings
from tests.support.sdk_types import assert_anthropic_accepts, assert_openai_accepts
from tests.support.spellings import ANTHROPIC, CHAT, chat_call, claude_entries, said
from tests.unit.cell.harness import World, event

PNG = "aGk="


def type_of(message):
    if "uuid" in message:
        return f"entry.{message['type']}"
    return event_type_for(Value(json.dumps(message).encode())) or "note"


def store(cell, *messages):
    cell.batch([event(type_of(message), message) for message in messages])


def turns(cell):
    return cell.read(ReadEvents(as_turns=True))["turns"]


def user(content):
    return {"role": "user", "content": content}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": [chat_call(*call) for call in calls]}


def tool(call_id, content, **more):
    return {"role": "tool", "tool_call_id": call_id, "content": content, **more}


@pytest.mark.parametrize("name", ["CHAT", "ANTHROPIC", "RESPONSES", "CODEX", "CLAUDE", "LANGCHAIN"])
def test_each_spelling_gives_the_same_context_in_both_formats(cell, name):
    store(cell, *getattr(spellings, name))
    assert cell.context() == CHAT
    assert cell.request() == {"system": "", "messages": ANTHROPIC}
    assert_openai_accepts(cell.context())
    assert_anthropic_accepts(cell.request())
    assert [found["payload"] for found in cell.events()] == getattr(spellings, name)


def test_calls_with_no_ids_get_their_results_by_name_or_in_order(world):
    gemini, sharegpt, legacy = world.cell(), world.cell(), world.cell()
    *asked, results, answer = spellings.GEMINI
    store(gemini, *asked, results | {"parts": results["parts"][::-1]}, answer)
    store(sharegpt, *spellings.SHAREGPT)
    assert said(gemini.context()) == said(CHAT)
    assert [calls for _, _, calls in said(sharegpt.context())] == [calls for _, _, calls in said(CHAT)]
    store(
        legacy,
        {"role": "assistant", "content": None, "function_call": {"name": "price", "arguments": "{}"}},
        {"role": "function", "name": "price", "content": "12"},
        calling(("c", "stock", "{}")),
        {"role": "tool", "content": "3"},
    )
    assert said(legacy.context()) == [
        ("assistant", None, [(n, {}, r)]) for n, r in (("price", "12"), ("stock", "3"))
    ]
    for cell in (gemini, sharegpt, legacy):
        assert_openai_accepts(cell.context(), own_fields=True)
        assert_anthropic_accepts(cell.request())
    assert "function_call" not in legacy.context()[0]


def test_a_result_with_no_id_and_no_call_is_told(cell):
    results = [{"role": "tool", "name": "draw", "content": text} for text in ("an image", "shown")]
    store(cell, {"role": "tool", "content": "first"}, calling(("a", "draw", "{}")), *results, user("Thanks"))
    assert said(cell.context()) == [
        ("user", "Result of a tool: first", []),
        ("assistant", None, [("draw", {}, "an image")]),
        ("user", "Result of draw: shown", []),
        ("user", "Thanks", []),
    ]


@pytest.mark.parametrize(
    "results",
    [[tool("a", "12"), tool("a", "3")], [tool("a", "3", name="stock"), tool("a", "12", name="price")]],
)
def test_two_calls_under_one_id_each_get_their_own_result(cell, results):
    store(cell, calling(("a", "price", "{}"), ("a", "stock", "{}")), *results)
    assert said(cell.context()) == [("assistant", None, [("price", {}, "12"), ("stock", {}, "3")])]
    assert_openai_accepts(cell.context(), own_fields=True)
    assert_anthropic_accepts(cell.request())


def test_anthropics_blocks_are_kept_or_cut_together(cell):
    store(cell, *ANTHROPIC)
    assert [cell.context(most) for most in (2, 3, 4)] == [CHAT[-1:], CHAT[-1:], CHAT[1:]]
    assert [cell.request(most)["messages"] for most in (2, 4)] == [ANTHROPIC[-1:], ANTHROPIC[1:]]


def test_a_repair_changes_only_what_was_wrong(cell):
    function = '{"name":"db.search","arguments":{"n":1.10}}'
    call = f'{{"id":"a","type":"function","function":{function},"extra":{{"sign":"s"}}}}'
    lost = json.dumps(chat_call("unanswered", "f"))
    cell.append(
        "agent_message",
        f'{{"role":"assistant","reasoning_content":"r","n":1.0,"tool_calls":[{call},{lost}]}}'.encode(),
    )
    cell.append("tool_result", b'{"role":"tool","cost":1e2,"tool_call_id":"a","content":[{"id": 1}]}')
    assert cell.raw(ReadContext()).decode() == (
        '{"messages":[{"role":"assistant","reasoning_content":"r","n":1.0,"tool_calls":[{"id":"a","type":"function",'
        r'"function":{"name":"db_search","arguments":"{\"n\":1.10}"},"extra":{"sign":"s"}}]},'
        r'{"role":"tool","cost":1e2,"tool_call_id":"a","content":"[{\"id\": 1}]"}]}'
    )


def test_anthropics_own_fields_come_back_in_its_format(cell):
    cached = {"cache_control": {"type": "ephemeral"}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
    failed = {"type": "tool_result", "tool_use_id": "c1", "content": [image], "is_error": True}
    messages = [
        user([image, {"type": "text", "text": "What is this?", **cached}]),
        {"role": "assistant", "content": [thinking, spellings.USES[0]]},
        user([failed, {"type": "text", "text": "Go on."}]),
    ]
    system = [{"type": "text", "text": "Rules", **cached}]
    store(cell, {"role": "system", "content": system}, *messages)
    # A failed result can hold only text, so its image follows it.
    messages[2]["content"][:1] = [failed | {"content": "The tool failed."}, image]
    assert cell.request() == {"system": system, "messages": messages}
    assert_anthropic_accepts(cell.request())
    _, asked, _, result, after = context = cell.context()
    assert asked["content"][0] == {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}
    assert (result["content"], after) == ([{"type": "text", "text": "[image: image/png]"}], user("Go on."))
    assert_openai_accepts(context, own_fields=True)


@pytest.mark.parametrize(
    "message",
    [
        user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}]),
        user([{"type": "input_image", "image_url": f"data:image/png;base64,{PNG}"}]),
        user([{"type": "image", "base64": PNG, "mime_type": "image/png"}]),
        {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": PNG}}]},
    ],
)
def test_an_image_reaches_either_model(cell, message):
    store(cell, message)
    assert cell.context() == [
        user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}])
    ]
    source = {"type": "base64", "media_type": "image/png", "data": PNG}
    assert cell.request()["messages"] == [user([{"type": "image", "source": source}])]
    assert turns(cell)[0]["attachments"] == [{"kind": "image", "media_type": "image/png", "name": None}]


def test_what_cannot_be_read_is_shown_as_json(cell):
    cell.append("user_message", {"said": "hi"})
    store(
        cell,
        user([{"type": "text", "text": "a"}, {"type": "hologram"}]),
        {"type": "web_search_call", "q": "x"},
    )
    store(cell, {"role": "assistant", "content": None, "refusal": "No."})
    cell.append("note", {"n": 1})
    texts = [
        '{"said":"hi"}',
        'a\n{"type":"hologram"}',
        '{"type":"web_search_call","q":"x"}',
        "No.",
        '{"n":1}',
    ]
    assert [turn["text"] for turn in turns(cell)] == texts
    assert [message["content"] for message in cell.context()] == [
        texts[0],
        [{"type": "text", "text": text} for text in texts[1].split("\n")],
        *texts[2:4],
    ]


def test_reasoning_is_read_and_is_sent_to_no_other_model(cell):
    store(cell, *spellings.RESPONSES, *spellings.GEMINI)
    assert [turn["reasoning"] for turn in turns(cell) if turn["reasoning"]] == [spellings.THOUGHT] * 2
    assert spellings.THOUGHT not in str((cell.context(), cell.request()))


def test_claudes_context_is_its_last_branch_since_its_last_compaction(cell):
    steps = ["old", "summary", "kept", "abandoned", "its reply", "subagent", "instead"]
    roles = ["user", "user", "assistant", "user", "assistant", "user", "user"]
    entries = claude_entries(*zip(roles, steps, strict=True))
    entries[1]["isCompactSummary"], entries[5]["isSidechain"], entries[6]["parentUuid"] = True, True, "u2"
    store(cell, *entries)
    assert [message["content"] for message in cell.context()] == ["summary", "kept", "instead"]
    listed = cell.read(ReadMessages())["messages"]
    assert [(m["sequence"], m["role"], m["content"]) for m in listed] == list(
        zip(range(1, 8), roles, steps, strict=True)
    )


def parts_of(value):
    yield value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from parts_of(part)


SAMPLES = [
    *(message for each in vars(spellings).values() if isinstance(each, list) for message in each),
    user([{"type": "input_audio", "input_audio": {"data": PNG, "format": "wav"}}]),
    user([{"type": "input_file", "file_data": f"data:application/pdf;base64,{PNG}", "filename": "a.pdf"}]),
    {
        "author": {"role": "assistant"},
        "recipient": "python",
        "content": {"content_type": "code", "text": "1"},
    },
    {"author": {"role": "tool", "name": "python"}, "content": {"content_type": "text", "parts": ["1"]}},
]
JUNK = [None, "", " ", "\udc88", "a.b c", 7, True, [], [[]], {}, [{"type": "text"}], {"type": "image"}]


@st.composite
def damaged(draw):
    """A sample, with its type, and with one of its values replaced."""
    sample = draw(st.sampled_from(SAMPLES))
    message = json.loads(json.dumps(sample))
    holder = draw(st.sampled_from([part for part in parts_of(message) if isinstance(part, dict) and part]))
    if draw(st.booleans()):
        holder[draw(st.sampled_from(sorted(holder)))] = draw(st.sampled_from(JUNK))
    return event(type_of(sample), message)


def test_any_mix_of_damaged_messages_gives_what_both_models_accept(tmp_path):
    with closing(World(tmp_path)) as world:
        cell = world.cell()

        @settings(derandomize=True, deadline=None, database=None, max_examples=300)
        @given(st.lists(damaged(), min_size=4, max_size=14), st.none() | st.integers(0, 6))
        def check(events, most):
            cell.batch(events)
            found = cell.context(most), cell.request(most), turns(cell), cell.read(ReadMessages())
            cell.write(Delete())
            assert_openai_accepts(found[0], own_fields=True)
            assert_anthropic_accepts(found[1])
            assert len(found[2]) == len(events)

        check()
