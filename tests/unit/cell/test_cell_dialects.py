"""Each product's messages are read whole, and what cannot be read is named."""

import json
import random
from base64 import b64encode

import pytest
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.genai import types as genai
from langchain_core.load import dumpd
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    ChatMessage,
    HumanMessage,
    HumanMessageChunk,
    ToolMessage,
    message_to_dict,
)
from pydantic_ai import messages as pai

from cellq_core import transcript
from cellq_core.api.cells import Delete
from cellq_core.api.events import ReadMessages
from cellq_core.json.values import Value
from tests.support.sdk_types import assert_anthropic_accepts, assert_openai_accepts
from tests.support.spellings import said
from tests.unit.cell.harness import event
from tests.unit.cell.test_cell_transcript import JUNK, parts_of, turns, user

PNG = b64encode(b"\x89PNG\r\n\x1a\n").decode()
THINKING = {"type": "thinking", "thinking": "Hm.", "signature": "signed"}
REDACTED = {"type": "redacted_thinking", "data": "c2VjcmV0"}
LIKE_A_FILE = {"kind": "image-url", "url": "https://a.test/a.png", "media_type": "image/png"}
TEA = {"of": "tea"}
# What every dialect below says.
SAID = [
    ("user", "Tea?", []),
    ("assistant", "Looking.", [("price", TEA, '{"euros":3}')]),
    ("assistant", None, [("stock", TEA, "Offline")]),
    ("assistant", "3 euros.", []),
]


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def text(words):
    return {"type": "text", "text": words}


def events_in(message):
    return transcript.events_in(Value(json.dumps(message).encode()))


def store(cell, *messages):
    cell.batch([event(kind, payload.source) for each in messages for kind, payload in events_in(each)])


def unreadable(*messages):
    found = (transcript.read(kind, payload.source) for each in messages for kind, payload in events_in(each))
    return [what for turn in found for what in turn.unreadable]


def pydantic_ai(*messages):
    return json.loads(pai.ModelMessagesTypeAdapter.dump_json(list(messages)))


def adk(role, *parts, by_alias=False, **more):
    content = genai.Content(role=role, parts=parts) if parts else None
    made = Event(**{"author": role, "invocation_id": "i", "content": content} | more)
    return json.loads(made.model_dump_json(by_alias=by_alias))


def adk_session(by_alias):
    def asks(name, call_id):
        return genai.Part(function_call=genai.FunctionCall(id=call_id, name=name, args=TEA))

    def gives(name, call_id, response):
        return genai.Part(function_response=genai.FunctionResponse(id=call_id, name=name, response=response))

    thought = genai.Part(text="Hm.", thought=True, thought_signature=b"signed")
    looking = thought, genai.Part(text="Looking."), asks("price", "c1")
    return [
        adk("user", genai.Part(text="Tea?"), by_alias=by_alias),
        adk("model", *looking, by_alias=by_alias, model_version="claude-sonnet-4-5"),
        adk("user", gives("price", "c1", {"euros": 3}), by_alias=by_alias),
        adk("model", actions=EventActions(state_delta={"n": 1}), by_alias=by_alias),
        adk("model", asks("stock", "c2"), by_alias=by_alias),
        adk("user", gives("stock", "c2", {"error": "Offline"}), by_alias=by_alias),
        adk("model", genai.Part(text="3 euros."), by_alias=by_alias),
    ]


def sdk_call(name, call_id):
    return {"type": "tool-call", "toolCallId": call_id, "toolName": name, "input": TEA}


def sdk_result(name, call_id, **output):
    return {
        "role": "tool",
        "content": [{"type": "tool-result", "toolCallId": call_id, "toolName": name, "output": output}],
    }


def ui_message(*parts, role="assistant"):
    return {"id": "m", "role": role, "parts": parts}


STEP, SIGNED = {"type": "step-start"}, {"anthropic": {"signature": "signed"}}
LANGCHAIN = [
    HumanMessage(["Tea?"]),
    AIMessage([THINKING, text("Looking.")], tool_calls=[{"id": "c1", "name": "price", "args": TEA}]),
    ToolMessage('{"euros":3}', tool_call_id="c1"),
    AIMessageChunk("", tool_calls=[{"id": "c2", "name": "stock", "args": TEA}]),
    ToolMessage("Offline", tool_call_id="c2", status="error"),
    ChatMessage("3 euros.", role="assistant"),
]
DIALECTS = {
    "Pydantic AI": pydantic_ai(
        pai.ModelRequest([pai.UserPromptPart("Tea?")]),
        pai.ModelResponse(
            [
                pai.ThinkingPart("Hm.", signature="signed", provider_name="anthropic"),
                pai.TextPart("Looking."),
                pai.ToolCallPart("price", TEA, "c1"),
            ]
        ),
        pai.ModelRequest([pai.ToolReturnPart("price", {"euros": 3}, "c1")]),
        pai.ModelResponse([pai.ToolCallPart("stock", json.dumps(TEA), "c2")]),
        pai.ModelRequest([pai.ToolReturnPart("stock", "Offline", "c2", outcome="failed")]),
        pai.ModelResponse([pai.TextPart("3 euros.")]),
    ),
    "Bedrock": [
        user([{"text": "Tea?"}, {"cachePoint": {"type": "default"}}]),
        assistant(
            [
                {"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "signed"}}},
                {"text": "Looking."},
                {"toolUse": {"toolUseId": "c1", "name": "price", "input": TEA}},
            ]
        ),
        user([{"toolResult": {"toolUseId": "c1", "content": [{"json": {"euros": 3}}]}}]),
        assistant([{"toolUse": {"toolUseId": "c2", "name": "stock", "input": TEA}}]),
        user([{"toolResult": {"toolUseId": "c2", "content": [{"text": "Offline"}], "status": "error"}}]),
        assistant([{"citationsContent": {"content": [{"text": "3 euros."}], "citations": []}}]),
    ],
    "AI SDK model messages": [
        user([text("Tea?") | {"providerOptions": {"anthropic": {}}}]),
        assistant(
            [
                {"type": "reasoning", "text": "Hm.", "providerOptions": SIGNED},
                text("Looking."),
                sdk_call("price", "c1"),
                {"type": "tool-approval-request", "approvalId": "a", "toolCallId": "c1"},
            ]
        ),
        {
            "role": "tool",
            "content": [{"type": "tool-approval-response", "approvalId": "a", "approved": True}],
        },
        sdk_result("price", "c1", type="json", value={"euros": 3}),
        assistant([sdk_call("stock", "c2")]),
        sdk_result("stock", "c2", type="error-text", value="Offline"),
        assistant("3 euros.", providerOptions={"openai": {}}),
    ],
    "AI SDK UI messages": [
        ui_message(text("Tea?"), role="user"),
        ui_message(
            STEP,
            {"type": "reasoning", "text": "Hm.", "providerMetadata": SIGNED},
            {
                "type": "tool-price",
                "toolCallId": "c1",
                "state": "output-available",
                "input": TEA,
                "output": {"euros": 3},
            },
            text("Looking."),
            {"type": "data-progress", "data": {"percent": 50}},
            STEP,
            {"type": "dynamic-tool", "toolName": "stock", "toolCallId": "c2", "state": "output-error"}
            | {"input": TEA, "errorText": "Offline"},
            STEP,
            {"type": "source-url", "sourceId": "s", "url": "https://tea.test"},
            text("3 euros."),
            {"type": "tool-pay", "toolCallId": "c3", "state": "approval-requested", "input": {}},
        ),
    ],
    "ADK": adk_session(by_alias=False),
    "ADK's web server": adk_session(by_alias=True),
    "LangChain's dumpd": list(map(dumpd, LANGCHAIN)),
    "LangChain's messages_to_dict": list(map(message_to_dict, LANGCHAIN)),
    "LangChain's model_dump": [message.model_dump() for message in LANGCHAIN],
}


@pytest.mark.parametrize("name", DIALECTS)
def test_each_dialect_is_read_whole(cell, name):
    store(cell, *DIALECTS[name])
    failure = '{"error":"Offline"}' if "ADK" in name else "Offline"
    assert said(cell.context()) == [*SAID[:2], ("assistant", None, [("stock", TEA, failure)]), SAID[3]]
    assert_openai_accepts(cell.context())
    assert_anthropic_accepts(request := cell.request())
    _, looking, found, _, failed, _ = (message["content"] for message in request["messages"])
    assert (looking[0], found[0].get("is_error"), failed[0]["is_error"]) == (THINKING, None, True)
    assert [turn["reasoning"] for turn in turns(cell) if turn["reasoning"]] == ["Hm."]
    assert unreadable(*DIALECTS[name]) == []


def test_the_newest_steps_of_one_ui_message_are_kept(cell):
    store(cell, *DIALECTS["AI SDK UI messages"])
    assert [said(cell.context(most)) for most in (1, 2, 3)] == [SAID[3:], SAID[3:], SAID[2:]]
    assert [m["content"] for m in cell.read(ReadMessages())["messages"]] == ["Tea?", "Looking.\n3 euros."]


@pytest.mark.parametrize(
    "message",
    [
        ui_message(
            {"type": "tool-search", "toolCallId": "c", "state": "output-available", "providerExecuted": True}
            | {"input": TEA, "output": "found"},
            text("So."),
        ),
        ui_message(
            {
                "type": "tool-invocation",
                "toolInvocation": {"state": "result", "toolCallId": "c", "toolName": "search"}
                | {"args": TEA, "result": "found"},
            },
            text("So."),
        )
        | {"content": "So."},
        assistant(
            [
                sdk_call("search", "c"),
                *sdk_result("search", "c", type="text", value="found")["content"],
                text("So."),
            ]
        ),
        *pydantic_ai(
            pai.ModelResponse(
                [
                    pai.NativeToolCallPart("search", TEA, "c"),
                    pai.NativeToolReturnPart("search", "found", "c"),
                    pai.TextPart("So."),
                ]
            )
        ),
        AIMessage(
            [
                {"type": "server_tool_call", "id": "c", "name": "search", "args": TEA},
                {"type": "server_tool_result", "tool_call_id": "c", "status": "success", "output": "found"},
                text("So."),
            ]
        ).model_dump(),
    ],
)
def test_a_result_inside_a_reply_answers_its_call(cell, message):
    store(cell, user("Tea?"), message)
    assert said(cell.context())[1:] == [
        ("assistant", None, [("search", TEA, "found")]),
        ("assistant", "So.", []),
    ]


@pytest.mark.parametrize(
    "message",
    [
        user([{"image": {"format": "png", "source": {"bytes": PNG}}}]),
        user([{"type": "image", "image": PNG}]),
        user([{"type": "file", "mediaType": "image/png", "data": f"data:image/png;base64,{PNG}"}]),
        user([{"type": "file", "mediaType": "image", "data": {"type": "data", "data": PNG}}]),
        ui_message(
            {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG}"}, role="user"
        ),
        HumanMessageChunk([{"type": "media", "mime_type": "image/png", "data": PNG}]).model_dump(),
    ],
)
def test_an_image_is_one_in_every_dialect(cell, message):
    store(cell, message)
    assert cell.context() == [
        user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PNG}"}}])
    ]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        (
            user([{"type": "text", "value": "Hi"}]),
            "a part of the type 'text' with the fields 'type', 'value'",
        ),
        (
            assistant([text("a"), {"type": "reasoning", "value": "Hm."}]),
            "'reasoning' with the fields 'type', 'value' (part 2)",
        ),
        (user([text("a"), {"type": "hologram"}]), "a part of the type 'hologram' (part 2)"),
        (user([{"hologram": {}}]), "a part with the fields 'hologram'"),
        (user({"words": "Hi"}), "content that is neither text nor a list of parts"),
        ({"role": "user", "message": "Hi"}, "a message with the fields 'role', 'message'"),
        (
            {"role": "user", "parts": [{"type": "text", "content": "Hi"}]},
            "'text' with the fields 'type', 'content'",
        ),
        ({"role": "model", "parts": [{"hologram": {}}]}, "a part with the fields 'hologram'"),
        ({"kind": "response", "parts": [{"part_kind": "hologram"}]}, "a part of the type 'hologram'"),
        (ui_message({"type": "tool", "callID": "c"}), "a part of the type 'tool'"),
        (assistant("Hi", toolCalls=[{"name": "f"}]), "the field 'toolCalls'"),
        (assistant(None, tool_calls='[{"name": "f"}]'), "the field 'tool_calls', which is no list"),
        (assistant(None, tool_calls=[{"tool": "f"}]), "a call with no name"),
        (user([text("[read_file for 'a.py'] Result:"), text("pass")]), "Cline's history"),
        (sdk_result("f", "c", type="hologram"), "an output of the type 'hologram' (in the result of f)"),
        ({"from": "function_call", "value": "f(1)"}, "a call that is no JSON"),
    ],
)
def test_what_cannot_be_read_is_named(message, named):
    [what] = unreadable(message)
    assert named in what


@pytest.mark.parametrize(
    "output", [{"type": "hologram"}, [{"text": "a"}], [{"type": "compaction"}], ["a"], [], LIKE_A_FILE]
)
def test_a_tools_own_data_is_no_part(cell, output):
    results = [
        {"role": "tool", "tool_call_id": "c", "content": output},
        {"type": "function_call_output", "call_id": "c", "output": output},
        sdk_result("f", "c", type="json", value=output),
        *pydantic_ai(pai.ModelRequest([pai.ToolReturnPart("f", output, "c")])),
    ]
    store(cell, *results)
    assert [json.loads(turn["results"][0]["text"]) for turn in turns(cell)] == [output] * len(results)
    assert unreadable(*results) == []


def agents_reasoning(model, **more):
    thought = {"type": "reasoning", "id": "__fake_id__", "summary": [], "encrypted_content": "signed"}
    thought |= {
        "content": [{"type": "reasoning_text", "text": "Hm."}],
        "provider_data": {"model": model, **more},
    }
    return [thought, assistant([{"type": "output_text", "text": "Hi"}], type="message")]


def pydantic_thinking(provider, model):
    parts = [
        pai.ThinkingPart("Hm.", signature="signed", provider_name=provider),
        pai.ThinkingPart("", id="redacted_thinking", signature=REDACTED["data"], provider_name=provider),
    ]
    return pydantic_ai(pai.ModelResponse([*parts, pai.TextPart("Hi")], model_name=model))


def langchain_thinking(provider, *blocks):
    return [AIMessage([*blocks, text("Hi")], response_metadata={"model_provider": provider}).model_dump()]


STANDARD = {"type": "reasoning", "reasoning": "Hm.", "extras": {"signature": "signed"}}


@pytest.mark.parametrize(
    ("messages", "sent"),
    [
        (
            [assistant("Hi", reasoning_content="Hm.", thinking_blocks=[THINKING, REDACTED])],
            [THINKING, REDACTED],
        ),
        (
            [
                assistant(
                    "Hi", thinking_blocks=[THINKING], provider_specific_fields={"thought_signatures": ["s"]}
                )
            ],
            [],
        ),
        (agents_reasoning("claude", thinking_blocks=[THINKING, REDACTED]), [THINKING, REDACTED]),
        (agents_reasoning("anthropic/claude-sonnet-4-5"), [THINKING]),
        (agents_reasoning("gemini/gemini-3-pro", thinking_blocks=[THINKING]), []),
        (pydantic_thinking("anthropic", None), [THINKING, REDACTED]),
        (pydantic_thinking("bedrock", "us.anthropic.claude-sonnet-4-5"), [THINKING, REDACTED]),
        (pydantic_thinking("openai", "gpt-5"), []),
        (
            langchain_thinking("anthropic", STANDARD, {"type": "non_standard", "value": REDACTED}),
            [THINKING, REDACTED],
        ),
        (langchain_thinking("google_genai", STANDARD, THINKING), []),
        (
            [
                adk(
                    "model",
                    genai.Part(text="Hm.", thought=True, thought_signature=b"g"),
                    genai.Part(text="Hi"),
                )
            ],
            [],
        ),
    ],
)
def test_thinking_goes_back_only_if_anthropic_signed_it(cell, messages, sent):
    store(cell, user("Hello"), *messages)
    assert cell.request()["messages"][1]["content"] == ([*sent, text("Hi")] if sent else "Hi")
    assert "Hm." in turns(cell)[1]["reasoning"]


@pytest.mark.parametrize("is_split", [True, False])
def test_a_request_of_pydantic_ai_is_each_of_its_messages(cell, is_split):
    settings = pai.ModelSettingsDeltaPart(settings={"thinking": "low"})
    asked = [pai.SystemPromptPart("Be kind."), settings, pai.UserPromptPart("Tea?")]
    [request] = pydantic_ai(pai.ModelRequest(asked, instructions="Be brief."))
    store(cell, request) if is_split else cell.append("user_message", request)
    assert [(m["role"], m["content"]) for m in cell.context()] == [
        ("system", "Be kind."),
        ("system", "Be brief."),
        ("user", "Tea?"),
    ]
    assert cell.read(ReadMessages())["messages"][-1]["content"] == "Tea?"


def test_pydantic_ais_compaction_goes_back_to_anthropic(cell):
    part = pai.CompactionPart("So far: tea.", provider_name="anthropic", provider_details={"signature": "s"})
    store(cell, user("Tea?"), *pydantic_ai(pai.ModelResponse([part, pai.TextPart("Hi")])))
    block = {"type": "compaction", "content": "So far: tea.", "signature": "s"}
    assert cell.request()["messages"][-1]["content"] == [block, text("Hi")]


def test_adks_rewinds_and_compactions_hide_turns_from_the_context_only(cell):
    def says(words, seconds, invocation):
        return adk("user", genai.Part(text=words), timestamp=seconds, invocation_id=invocation)

    def compacts(start, end):
        summary = genai.Content(role="model", parts=[genai.Part(text=f"{start} to {end}")])
        span = EventCompaction(start_timestamp=start, end_timestamp=end, compacted_content=summary)
        return adk("user", actions=EventActions(compaction=span))

    def context():
        return [message["content"] for message in cell.context()]

    store(cell, says("a", 1, "a"), compacts(1, 1), says("b", 2, "b"), says("c", 3, "c"), says("d", 4, "b"))
    store(cell, compacts(1, 3))
    assert context() == ["1 to 3", "d"]
    store(cell, adk("user", actions=EventActions(rewind_before_invocation_id="b")), says("e", 5, "e"))
    assert context() == ["1 to 1", "e"]
    assert [turn["role"] for turn in turns(cell)][-3:] == ["summary", "note", "user"]
    assert [message["content"] for message in cell.read(ReadMessages())["messages"]] == list("abcde")


@pytest.mark.parametrize("name", DIALECTS)
def test_a_damaged_message_still_gives_what_both_models_accept(world, name):
    chance = random.Random(name)
    for _ in range(25):
        cell, messages = world.cell(name), json.loads(json.dumps(DIALECTS[name]))
        kinds = [events_in(message)[0][0] for message in messages]
        holders = [each for each in parts_of(messages) if isinstance(each, dict) and each]
        for holder in chance.sample(holders, 6):
            holder[chance.choice(sorted(holder))] = chance.choice(JUNK)
        cell.batch([event(kind, message) for kind, message in zip(kinds, messages, strict=True)])
        assert_openai_accepts(cell.context(), own_fields=True)
        assert_anthropic_accepts(cell.request())
        assert len(turns(cell)) == len(messages)
        cell.write(Delete())


@pytest.mark.parametrize(
    ("image", "name"),
    [
        ("photos/a.jpg", "photos/a.jpg"),
        ({"url": "https://a.test/a"}, "https://a.test/a"),
        ({"openai": "f1"}, "f1"),
    ],
)
def test_an_image_that_is_elsewhere_is_named(cell, image, name):
    store(cell, user([{"type": "image", "image": image}]))
    assert turns(cell)[0]["attachments"] == [{"kind": "image", "media_type": None, "name": name}]
