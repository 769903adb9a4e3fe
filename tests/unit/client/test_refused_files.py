"""What cellq cannot read is refused with its name and its place, unless it is to be kept as it is."""

import json

import pytest

from cellq import InvalidRequest
from tests.support.imported import lines, read
from tests.support.spellings import CLAUDE, CODEX

HI = {"role": "user", "content": "Hi"}
TEXT = [{"type": "text", "text": "Hi"}]


def user(*texts):
    return {"role": "user", "content": [{"type": "text", "text": text} for text in texts]}


OTHERS = {
    "a Gemini CLI session": [
        {"sessionId": "s", "projectHash": "p", "messages": [{"type": "gemini", "content": "Hi"}]}
    ],
    "a Qwen Code session": [CLAUDE[0] | {"message": {"role": "user", "parts": [{"text": "Hi"}]}}],
    "a Cursor transcript": [{"role": "user", "message": {"content": TEXT}}],
    "the history of Cline": [[user("<task>Fix</task>"), user("[read_file for 'a.py'] Result:", "pass")]],
    "the screen log of Cline": [[{"ts": 1, "type": "say", "say": "text", "text": "Hi"}]],
    "a Claude.ai export": [[{"uuid": "c", "name": "Hi", "chat_messages": []}]],
    "a Copilot CLI session": [{"type": "session.start", "data": {"sessionId": "s"}}],
    "a Copilot chat": [{"responderUsername": "GitHub Copilot", "requests": []}],
    "a Continue session": [{"sessionId": "s", "history": [{"message": HI}]}],
    "an opencode session": [{"info": {"id": "s"}, "messages": [{"info": {"role": "user"}, "parts": TEXT}]}],
    "an OpenHands trajectory": [[{"id": 0, "source": "user", "action": "message", "message": "Hi"}]],
    "a SWE-agent trajectory": [{"trajectory": [], "history": [HI]}],
    "a Factory Droid session": [{"type": "message", "session_id": "s", "role": "user", "text": "Hi"}],
    "a session of Pi": [{"type": "session", "id": "s", "timestamp": "t"}, {"type": "message", "message": HI}],
    "a message of Strands Agents": [{"message": HI, "message_id": 0}],
    "the output of codex exec": [{"type": "thread.started", "thread_id": "t"}],
}
PLACES = {
    r"Line 1: Message 2 has a part of the type 'text'": [
        {
            "system": "Be brief.",
            "messages": [HI, {"role": "user", "content": [{"type": "text", "value": "Hi"}]}],
        }
    ],
    r"Line 2: Message 2 has the role 'narrator'": [HI, {"role": "narrator", "content": "Hi"}],
    r"Message 1 has no role": [[{"speaker": "bot", "parts": [{"text": "Hi"}]}]],
    r"Line 8: The entry has a part of the type 'chart' \(part 2\).* Claude Code": [
        *CLAUDE,
        CLAUDE[0] | {"message": {"role": "user", "content": [*TEXT, {"type": "chart"}]}},
    ],
    r"Line 8: The entry has the type 'tool_call'": [*CLAUDE, {"type": "tool_call", "session_id": "s"}],
    r"Line 2: The entry has an item of the type 'dream'.* Codex": [
        CODEX[0],
        {"type": "response_item", "payload": {"type": "dream"}},
    ],
    r"Line 8: The entry has the type 'human'": [*CLAUDE, CLAUDE[0] | {"type": "human"}],
    r"The file: It has no message, and an entry of the type 'click'": [{"type": "click", "session_id": "s"}],
    r"The file: Its prompts are only in event_msg entries": [
        CODEX[0],
        {"type": "event_msg", "payload": {"type": "user_message", "message": "Hi"}},
    ],
    r"Line 8: The entry has a result in the form of iFlow": [
        *CLAUDE,
        CLAUDE[0] | {"message": {"content": [{"tool_use_id": "c", "content": {"responseParts": {}}}]}},
    ],
    r"Line 2: The entry has the role 'critic'": [
        CODEX[0],
        {"type": "response_item", "payload": {"type": "message", "role": "critic", "content": "Hi"}},
    ],
    # Each has a field that one of the formats has, and is none of them.
    r"Line 1: .* the fields 'input', 'answer', in no format": [{"input": "2 + 2?", "answer": "4"}],
    r"the fields 'path', 'contents', in no format": [{"path": "a.py", "contents": "pass"}],
    r"the fields 'mapping', in no format": [{"mapping": {"a": 1}}],
    r"the fields 'data', in no format": [{"data": [{"type": "row"}]}],
    r"the fields 'conversations', in no format": [{"conversations": [{"title": "Hi"}]}],
}


@pytest.mark.parametrize("cause", [*OTHERS, *PLACES])
def test_it_is_refused_by_name_or_else_kept_whole(cause):
    text = lines(*(OTHERS | PLACES)[cause])
    with pytest.raises(InvalidRequest, match=cause) as refusal:
        read(text)
    assert "--keep-unread" in str(refusal.value)
    (found,) = read(text, keep_unread=True)
    kept = [json.loads(bytes(event.payload)) for event in found.events]
    first, *others = given = (OTHERS | PLACES)[cause]
    if not others and isinstance(first, list):
        assert kept == first
    elif "system" in first:
        assert kept[1:] == first["messages"]
    else:
        assert kept == given


@pytest.mark.parametrize(
    ("start", "name"),
    [(b"\n# aider chat started at 2025", "Aider"), (b"SQLite format 3\0", "SQLite"), (b"<!DOCTYPE", "HTML")],
)
def test_a_file_that_is_no_json_is_named(start, name):
    with pytest.raises(InvalidRequest, match=name):
        read(start, keep_unread=True)
