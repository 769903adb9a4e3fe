"""Other products' files are read whole, or refused with their format's name."""

import asyncio
import io
import json
import zipfile

import pytest
from google.adk.events import Event
from google.adk.sessions import Session
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage, messages_to_dict
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from cellq import InvalidRequest
from tests.support import spellings
from tests.support.imported import lines, read
from tests.support.spellings import ANSWER, CHAT, CHATGPT, QUESTION, RULES, said

PRICED = [
    ("user", QUESTION, []),
    ("assistant", None, [("price", {"item": "tea"}, "3 euros")]),
    ("assistant", ANSWER, []),
]
FILES = {
    "a Claude Code session": lines({"type": "summary", "leafUuid": "u0"}, *spellings.CLAUDE),
    "a Codex session": lines(*spellings.CODEX),
    "an Anthropic request": json.dumps(
        {"system": RULES, "model": "m", "messages": spellings.ANTHROPIC}, indent=1
    ),
    "a Gemini request": json.dumps(
        {"contents": spellings.GEMINI, "systemInstruction": {"parts": [{"text": RULES}]}, "model": "m"}
    ),
    "OpenAI Responses": json.dumps({"input": spellings.RESPONSES, "instructions": RULES, "model": "m"}),
    "OpenAI's chat messages": lines({"custom_id": "1", "body": {"messages": CHAT, "model": "m"}}),
    "a list of messages": lines(*spellings.LANGCHAIN),
    "ShareGPT": json.dumps([{"id": "s", "conversations": spellings.SHAREGPT, "system": RULES, "model": "m"}]),
    "a ChatGPT export": json.dumps([CHATGPT]),
}


@pytest.mark.parametrize("name", list(FILES)[:-1])
def test_a_file_gives_its_conversation_and_keeps_the_rest(load, name):
    found, cell = load(FILES[name])
    expected = [("system", RULES, [])] * (RULES in FILES[name]) + said(CHAT)
    if name == "ShareGPT":
        expected[2] = ("assistant", None, expected[2][2])
    assert said(cell.context()) == expected
    if '"model": "m"' in FILES[name]:
        assert json.loads(bytes(found.metadata))["model"] == "m"
    else:
        assert [bytes(new.payload).decode() for new in found.events] == FILES[name].splitlines()


def test_a_session_file_names_its_cell():
    subagent = [entry | {"isSidechain": True, "agentId": "7"} for entry in spellings.CLAUDE]
    early = [
        {"id": "early", "timestamp": "t", "instructions": None},
        {"record_type": "state"},
        *spellings.RESPONSES,
    ]
    texts = FILES["a Claude Code session"], lines(*subagent), FILES["a Codex session"], lines(*early)
    assert [read(text)[0].id for text in texts] == ["claude-1", "claude-1/agent-7", "codex-1", "early"]


def test_chatgpts_tree_becomes_branches_and_the_one_on_screen_is_active(load):
    found, cell = load(json.dumps([CHATGPT], sort_keys=True))
    assert (found.id, found.name, len(cell.events(all_branches=True))) == ("gpt-1", "Sums", 6)
    assert said(cell.context()) == [
        ("user", "2 + 2?", []),
        ("assistant", None, [("python", {"input": "2+2"}, "4")]),
        ("assistant", "Four.", []),
    ]


def test_fine_tuning_files_keep_both_answers_and_the_preferred_is_active(load):
    asked, good, bad = CHAT[0], CHAT[-1], {"role": "assistant", "content": "No idea."}
    example = {
        "input": {"messages": [asked], "tools": []},
        "preferred_output": [good],
        "non_preferred_output": [bad],
    }
    found, cell = load(lines(example))
    assert (cell.context(), json.loads(bytes(found.metadata))) == ([asked, good], {"input": {"tools": []}})
    assert [each["payload"] for each in cell.events(all_branches=True)] == [asked, bad, good]
    assert load(lines({"prompt": QUESTION, "completion": ANSWER}))[1].context() == [asked, good]


def test_a_response_gives_its_output(load):
    response = {
        "id": "resp_1",
        "object": "response",
        "instructions": None,
        "output": spellings.RESPONSES[-1:],
    }
    assert load(json.dumps(response))[1].context() == CHAT[-1:]
    assert load(json.dumps({"input": QUESTION}))[1].context() == CHAT[:1]


def test_pydantic_ais_dump_is_read_whole(load):
    def model(messages, _):
        reply = [TextPart(ANSWER)] if len(messages) > 1 else [ToolCallPart("price", {"item": "tea"})]
        return ModelResponse(reply)

    def price(item: str) -> str:
        return "3 euros"

    agent = Agent(FunctionModel(model), system_prompt=RULES, tools=[price])
    assert said(load(asyncio.run(agent.run(QUESTION)).all_messages_json())[1].context()) == [
        ("system", RULES, []),
        *PRICED,
    ]


@pytest.mark.parametrize("options", [{}, {"by_alias": True, "exclude_none": True}])
def test_adks_session_is_read_whole(load, options):
    steps = [
        ("user", "user", {"text": QUESTION}),
        ("shop", "model", {"function_call": {"id": "c", "name": "price", "args": {"item": "tea"}}}),
        ("shop", "user", {"function_response": {"id": "c", "name": "price", "response": {"euros": 3}}}),
        ("shop", "model", {"text": ANSWER}),
    ]
    events = [Event(invocation_id="i", author=by, content={"role": r, "parts": [p]}) for by, r, p in steps]
    events.append(Event(invocation_id="i", author="shop", actions={"state_delta": {"cart": 1}}))
    session = Session(id="s1", app_name="shop", user_id="ada", state={"cart": 1}, events=events)
    found, cell = load(session.model_dump_json(**options))
    assert (found.id, json.loads(bytes(found.metadata))["state"], len(found.events)) == ("s1", {"cart": 1}, 5)
    assert said(cell.context()) == [
        PRICED[0],
        ("assistant", None, [("price", {"item": "tea"}, '{"euros":3}')]),
        PRICED[2],
    ]


LANGCHAINS = [
    HumanMessage(QUESTION),
    AIMessage("", tool_calls=[{"id": "c", "name": "price", "args": {"item": "tea"}}]),
    ToolMessage("3 euros", tool_call_id="c"),
    AIMessage(ANSWER),
]
CONVERSE = [
    {"role": "user", "content": [{"text": QUESTION}]},
    {
        "role": "assistant",
        "content": [{"toolUse": {"toolUseId": "c", "name": "price", "input": {"item": "tea"}}}],
    },
    {"role": "user", "content": [{"toolResult": {"toolUseId": "c", "content": [{"text": "3 euros"}]}}]},
    {"role": "assistant", "content": [{"text": ANSWER}]},
]
CALL = {"toolCallId": "c", "input": {"item": "tea"}}
SDK_RESULT = {"type": "tool-result", "toolCallId": "c", "output": {"type": "text", "value": "3 euros"}}
ITEMS = [
    CHAT[0],
    {"type": "function_call", "call_id": "c", "name": "price", "arguments": '{"item":"tea"}'},
    {"type": "function_call_output", "call_id": "c", "output": "3 euros"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]
FRAMEWORKS = {
    "LangChain's dumpd": dumpd(LANGCHAINS),
    "LangChain's messages_to_dict": messages_to_dict(LANGCHAINS),
    "LangGraph's state": {"values": {"messages": [each.model_dump() for each in LANGCHAINS]}, "next": []},
    "LangGraph's checkpoint": {"v": 4, "channel_values": {"messages": dumpd(LANGCHAINS)}},
    "OpenAI Agents": ITEMS,
    "Converse": {"modelId": "m", "messages": CONVERSE},
    "Converse with its response": {"messages": CONVERSE[:3], "output": {"message": CONVERSE[3]}},
    "a request with its response": {
        "request": {"messages": CONVERSE[:3]},
        "response": {"choices": [{"index": 0, "message": CHAT[-1]}]},
    },
    "Responses with its response": {"request": {"input": ITEMS[:3]}, "response": {"output": ITEMS[3:]}},
    "the AI SDK's model messages": [
        CHAT[0],
        {"role": "assistant", "content": [{"type": "tool-call", "toolName": "price", **CALL}]},
        {"role": "tool", "content": [SDK_RESULT | {"toolName": "price"}]},
        CHAT[-1],
    ],
    "the AI SDK's UI messages": [
        {"id": "1", "role": "user", "parts": [{"type": "text", "text": QUESTION}]},
        {
            "id": "2",
            "role": "assistant",
            "parts": [
                {"type": "step-start"},
                {"type": "tool-price", "state": "output-available", "output": "3 euros", **CALL},
                {"type": "step-start"},
                {"type": "text", "text": ANSWER},
            ],
        },
    ],
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_frameworks_messages_are_read_whole(load, name):
    found, cell = load(json.dumps(FRAMEWORKS[name]))
    assert [(role, text or None, calls) for role, text, calls in said(cell.context())] == PRICED
    assert found.left_out() == (0, 0)
    # Or a redaction of the reply would leave a copy.
    assert json.dumps(ANSWER).encode() not in bytes(found.metadata or b"")


def test_a_prompt_and_a_completion_may_be_messages(load):
    assert load(lines({"prompt": CHAT[:1], "completion": CHAT[-1:]}))[1].context() == [CHAT[0], CHAT[-1]]


def test_a_prompt_of_messages_may_have_two_answers(load):
    bad = {"role": "assistant", "content": "No idea."}
    cell = load(lines({"prompt": CHAT[:1], "chosen": CHAT[-1:], "rejected": [bad]}))[1]
    assert (cell.context(), len(cell.events(all_branches=True))) == ([CHAT[0], CHAT[-1]], 3)


def test_claudes_entries_and_adks_sessions_are_known_without_their_ids(load):
    entries = [{"type": each["type"], "message": each["message"]} for each in spellings.CLAUDE]
    assert said(load(lines(*entries))[1].context()) == said(CHAT)
    event = {
        "invocation_id": "i",
        "author": "user",
        "content": {"role": "user", "parts": [{"text": QUESTION}]},
    }
    assert load(json.dumps({"id": "early", "events": [event]}))[1].context() == CHAT[:1]


def test_calls_with_no_result_and_results_with_no_call_are_counted():
    stray = {"type": "function_call_output", "call_id": "gone", "output": "?"}
    (found,) = read(json.dumps([*ITEMS, stray, ITEMS[1] | {"call_id": "a"}, ITEMS[1] | {"call_id": "b"}]))
    assert found.left_out() == (2, 1)


@pytest.mark.parametrize("name", FILES)
def test_a_file_that_is_cut_short_is_refused_with_its_formats_name(name):
    with pytest.raises(InvalidRequest, match=rf"Line \d+, column \d+: .* read as {name}\.$"):
        read(FILES[name].rstrip()[:-9])


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("conversations.json", FILES["a ChatGPT export"])
    return file.getvalue()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (lines({"conversations": [{"from": "narrator", "value": "x"}]}), "the role 'narrator'.* ShareGPT"),
        (FILES["a Claude Code session"] + "{}", "Line 9: The entry has no type.* Claude Code"),
        (FILES["a ChatGPT export"].replace('"parent": "root"', '"parent": "out"'), "circle.* ChatGPT"),
        (lines({"instruction": "Add", "input": "2, 2", "output": "4"}), "This is an Alpaca data set"),
        (lines(CHAT[0], {"messages": CHAT}), "Line 2: Message 2 has no role"),
        (json.dumps(CHATGPT | {"current_node": "gone"}), "current_node is not.* ChatGPT"),
        (zipped(), "import conversations.json"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_cannot_be_read_whole_is_refused(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(text)
