"""Other products' files are read whole, or refused with their format's name."""

import io
import json
import zipfile
from contextlib import closing

import pytest

from cellq import InvalidRequest
from cellq_ops.importing.transcripts import read_transcripts
from tests.support import spellings
from tests.support.spellings import ANSWER, CHAT, CHATGPT, QUESTION, RULES, said
from tests.unit.cell.harness import World, event


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(text):
    return list(read_transcripts(io.BytesIO(text if isinstance(text, bytes) else text.encode())))


@pytest.fixture
def load(tmp_path):
    def into_a_cell(text):
        (found,), cell = read(text), world.cell()
        for sequence, new in enumerate(found.events, 1):
            cell.batch(
                [event(new.event_type, bytes(new.payload))], parent_sequence=found.parents.get(sequence)
            )
        return found, cell

    with closing(World(tmp_path)) as world:
        yield into_a_cell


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
        (lines({"instruction": "Add", "input": "2, 2", "output": "4"}), "A transcript is"),
        (lines(CHAT[0], {"messages": CHAT}), "Line 2: Message 2 has no role"),
        (json.dumps(CHATGPT | {"current_node": "gone"}), "current_node is not.* ChatGPT"),
        (zipped(), "import conversations.json"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_cannot_be_read_whole_is_refused(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(text)
