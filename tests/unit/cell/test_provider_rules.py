"""Each of the providers' rules can be broken, and a history that breaks it gives a context that does not."""

import inspect
import re

import pytest

from tests.support import sdk_types
from tests.support.blocks import (
    CITATION,
    FALLBACK,
    HOUR_MARK,
    JPEG,
    MARK,
    PDF,
    PNG,
    REFERENCE,
    answered,
    assistant,
    calling,
    compaction,
    image,
    image_url,
    result,
    server_result,
    server_use,
    system,
    text,
    thinking,
    tool,
    use,
    user,
)
from tests.support.sdk_types import anthropic_faults, openai_faults, signature
from tests.unit.cell.test_cell_transcript import store

HI = user("Hi")
_FIRST = assistant(thinking(signature({"system": "", "messages": [HI]})), "Yes")
_OTHER = assistant(thinking("another"), "Yes")
_SECOND = assistant(thinking(signature({"system": "", "messages": [HI, _FIRST, HI]})), "Yes")
_CALLER = {"type": "code_execution_20250825", "tool_id": "srvtoolu_gone"}
_FOUND = {"type": "search_result", "source": "s", "title": "t", "content": [text("Tea")]}


def _round(**fields):
    return [HI, assistant(use()), user(result(**fields))]


OPENAI = [
    ("no lone surrogate", [user("a\ud83d")]),
    ("no lone surrogate", answered("a\ud83d", "a\ud83e")),
    ("the SDK's types", [user({"type": "input_audio", "input_audio": {"data": PNG, "format": "ogg"}})]),
    ("the SDK's types", [user({"type": "image_url", "image_url": {"url": "https://a.test", "detail": 1}})]),
    ("a result answers a call of the message before it", [HI, tool("a")]),
    ("a call's result follows it directly", [calling("a"), HI]),
    ("a call's result follows it directly", [HI, calling("a")]),
    ("only the assistant calls", [calling("a") | HI, tool("a")]),
    ("a message has 1 to 128 calls, if any", [assistant("Yes") | {"tool_calls": []}]),
    ("a message has 1 to 128 calls, if any", answered(*map(str, range(129)))),
    ("a tool's name", answered("a", name="db.search")),
    ("a tool's name", answered("a", name="f" * 65)),
    ("an id has 1 to 40 characters", answered("a" * 41, "a" * 42)),
    ("an id comes once in a message", [calling("a" * 40, "a" * 40), tool("a" * 40)]),
    ("a speaker's name", [HI | {"name": "Ada Lovelace"}]),
    ("a speaker's name", [HI | {"name": "a" * 65}]),
    ("a message has content or calls", [HI, {"role": "assistant", "content": None}]),
    ("content is not an empty list", [calling("a") | {"content": []}, tool("a")]),
    ("content is not an empty list", [calling("a"), tool("a", [])]),
    (
        "an image is on the web, or is a PNG, JPEG, GIF or WebP",
        [user(image_url("data:image/bmp;base64,Qk0="))],
    ),
    ("data is base64", [user(image_url("data:image/png;base64,<omitted>"))]),
    (
        "a file is a PDF with a name",
        [user({"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}})],
    ),
    (
        "a file is a PDF with a name",
        [user({"type": "file", "file": {"filename": "a.csv", "file_data": "data:text/csv;base64,aGk="}})],
    ),
]
ANTHROPIC = [
    ("no lone surrogate", [user("a\ud83d")]),
    ("the SDK's types", [user(text("Hi", index=0))]),
    ("the SDK's types", [user(text("Hi", cache_control=True))]),
    ("the SDK's types", [user(image(media_type="image/jpg"))]),
    ("the SDK's types", [user(image() | {"index": 0})]),
    ("the SDK's types", [HI, assistant(server_use() | {"partial_json": "{}"}, server_result())]),
    ("the SDK's types", [HI, assistant(text("Yes", citations=[CITATION | {"document_index": "0"}]))]),
    ("the SDK's types", [HI, assistant(server_use() | {"name": "google_search"}, server_result())]),
    ("the roles are user and assistant", [HI, system("Rules")]),
    ("no message is empty", [HI, assistant(), HI]),
    ("no text is blank", [user("Hi", " \n")]),
    ("no text is blank", _round(content=[text("")])),
    ("a block is in its role's message", [HI, assistant(image())]),
    ("a block is in its role's message", [user(thinking(), "Hi")]),
    ("the assistant's last words do not end in a space", [HI, assistant("Yes ")]),
    ("each call has one result, in the next message", [HI, assistant(use()), HI]),
    ("each call has one result, in the next message", [HI, assistant(use())]),
    ("each call has one result, in the next message", [user(result())]),
    ("results come first", [HI, assistant(use()), user("Here", result())]),
    ("an id's characters", [HI, assistant(use("f:0")), user(result("f:0"))]),
    ("an id's characters", [HI, assistant(use("a" * 65)), user(result("a" * 65))]),
    ("an id comes once in a request", _round() * 2),
    ("an id comes once in a request", [HI, assistant(server_use(), server_result())] * 2),
    ("a tool's name", [HI, assistant(use(name="db.search")), user(result())]),
    ("a failed result says something", _round(content="", is_error=True)),
    ("a failed result is only text", _round(content=[image()], is_error=True)),
    ("tool references and search results stand alone", _round(content=[text("Loaded"), REFERENCE])),
    ("tool references and search results stand alone", _round(content=[_FOUND, text("More")])),
    ("a server tool's use has its result", [HI, assistant(server_use()), HI]),
    ("a server tool's result has its use", [HI, assistant(server_result(), "Yes")]),
    ("a server tool's id is Anthropic's", [HI, assistant(server_use("ws_1"), server_result("ws_1"))]),
    ("a call's caller is there", [HI, assistant(use(caller=_CALLER)), user(result())]),
    ("a URL is https", [user({"type": "image", "source": {"type": "url", "url": "http://a.test/a.png"}})]),
    ("data is base64", [user(image("<omitted>"))]),
    ("data is base64", [user(image(f"data:image/png;base64,{PNG}"))]),
    ("an image is of its media type", [user(image(JPEG))]),
    ("an image has at most 10 MiB", [user(image("A" * (10 * 2**20 + 4)))]),
    ("what is cited is there", [HI, assistant(text("Yes", citations=[CITATION]))]),
    ("at most four cache marks", [user(text("Hi", cache_control=MARK))] * 5),
    ("at most four cache marks", _round(content=[text("Hi", cache_control=MARK)] * 5)),
    (
        "an hour's cache mark is before any shorter",
        [user(text("Hi", cache_control=each)) for each in (MARK, HOUR_MARK)],
    ),
    ("a compaction is not empty", [HI, assistant(compaction(""), "Yes")]),
    ("one compaction at most", [HI, assistant(compaction(), "Yes")] * 2),
    ("a signed compaction is first", [HI, assistant(compaction(signature="signed")), HI]),
    ("thinking is signed", [HI, assistant(thinking(""), "Yes")]),
    ("no message ends in thinking", [HI, assistant("Yes", thinking()), HI]),
    ("no thinking or call before a fallback", [HI, assistant(thinking(), FALLBACK, "Yes")]),
    ("no thinking or call before a fallback", [HI, assistant(use(), FALLBACK, "Yes"), user(result())]),
]
# No history is known to break these when it is stored: only what cellq does to one can.
BOUND = [
    ("what came before thinking is unchanged", [user("Ho"), _FIRST]),
    ("no thinking is missing between other thinking", [HI, _OTHER, HI, _SECOND]),
]


@pytest.mark.parametrize(("rule", "messages"), OPENAI)
def test_a_rule_of_openai(cell, rule, messages):
    assert openai_faults(messages, own_fields=True) == {rule}
    store(cell, *messages)
    assert openai_faults(cell.context(), own_fields=True) == anthropic_faults(cell.request()) == set()


@pytest.mark.parametrize(("rule", "messages"), ANTHROPIC)
def test_a_rule_of_anthropic(cell, rule, messages):
    assert anthropic_faults({"system": "", "messages": messages}) == {rule}
    store(cell, *messages)
    assert anthropic_faults(cell.request()) == openai_faults(cell.context(), own_fields=True) == set()


@pytest.mark.parametrize(("rule", "messages"), BOUND)
def test_thinking_is_bound_to_what_came_before_it(rule, messages):
    assert anthropic_faults({"system": "", "messages": messages}) == {rule}
    assert not anthropic_faults({"system": "", "messages": [HI, _FIRST, HI, _SECOND]})
    assert not anthropic_faults({"system": "", "messages": [HI, assistant("Yes"), HI, _SECOND]})


def test_every_rule_has_a_case():
    rules = re.findall(r'yield \(?\s*"([^"]+)"', inspect.getsource(sdk_types))
    assert set(rules) == {rule for rule, _ in OPENAI + ANTHROPIC + BOUND}
