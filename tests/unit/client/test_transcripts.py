import io
import json

import pytest

from cellq import InvalidRequest
from cellq_ops.importing.transcripts import read_transcripts

MESSAGES = [
    {"role": "developer", "content": "Be brief.\u2028"},
    {"role": "user", "content": "Où?"},
    {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "name": "count"}]},
    {"role": "tool", "tool_call_id": "c", "content": 2**64},
]
SESSIONS = [{"id": "a", "messages": MESSAGES}, {"messages": MESSAGES[:2]}]
LINES = "".join(json.dumps(session, ensure_ascii=False) + "\n" for session in SESSIONS)


def read(text):
    data = text.encode() if isinstance(text, str) else text
    return [
        (found.id, [(event.event_type, json.loads(bytes(event.payload))) for event in found.events])
        for found in read_transcripts(io.BytesIO(data))
    ]


def test_each_message_is_one_event_of_its_roles_type():
    types = ["system_message", "user_message", "agent_message", "tool_result"]
    assert read(LINES)[0] == ("a", list(zip(types, MESSAGES, strict=True)))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + LINES,
        LINES.replace("\n", "\r\n"),
        "\n \n" + LINES.replace("\n", "\n\t\n"),
        LINES.rstrip(),
        "\n".join(json.dumps(session, sort_keys=True) for session in SESSIONS),
        json.dumps(SESSIONS, indent=2),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(text):
    assert read(text) == read(LINES)


def test_an_id_from_the_content_depends_on_nothing_else():
    forms = [
        json.dumps(MESSAGES),
        json.dumps(MESSAGES, indent=1),
        json.dumps({"messages": MESSAGES}, indent=1),
    ]
    assert len({read(form)[0][0] for form in forms}) == 1
    assert read(json.dumps(MESSAGES[1:]))[0][0] != read(forms[0])[0][0]


def test_a_lone_surrogate_is_kept():
    assert read('[{"role":"user","content":"\\udc88"}]')[0][1][0][1]["content"] == "\udc88"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LINES + '\n{"messages": [\n' + LINES, r"Line 4, column \d+: .*not valid JSON"),
        ('{"messages": [\n' + LINES, r"Line 1, column \d+"),
        ('\n[\n {"role": "user"},\n {"role" "user"}\n]', "Line 4, column 10"),
        (LINES + '{"messages": [{"role": "user", "content": NaN}]}', "Line 3: NaN"),
        (LINES + '{"messages": [{"role": "user"}, {"role": "bot"}]}', "Line 3: Message 2 has the role 'bot'"),
        (LINES + '{"messages": ["hi"]}', "Line 3: Message 1 has no role"),
        (LINES + '{"id": "..", "messages": []}', "Line 3: A cell id cannot"),
        (LINES + '{"id": true, "messages": []}', "Line 3: The id must"),
        (LINES + '{"role": "user"}', "Line 3: A transcript is"),
        (LINES + "[" * 5000 + "]" * 5000, "Line 3: .* nested"),
        (LINES.encode() + b'{"id": "\xe9", "messages": []}', "Line 3 is not UTF-8"),
        (LINES.encode("utf-16"), "Line 1 is not UTF-8"),
        (" \n", "empty"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_broken_is_named_by_its_line(text, cause):
    with pytest.raises(InvalidRequest, match=cause):
        read(text)
