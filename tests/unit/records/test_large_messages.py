"""A thread's message that is too large for an event is still its author's turn."""

from base64 import b64encode

import pytest
from langchain_core.messages import HumanMessage, ToolMessage

from cellq_core import threads
from cellq_core.api.cells import Create
from cellq_core.api.events import ReadEvents
from cellq_core.api.records import Commit
from tests.unit.records.test_thread_records import checkpoint, commit, encode

PDF, TYPE = b"%PDF-1.7" + bytes(13_000_000), "application/pdf"
ENCODED = b64encode(PDF).decode()
ASKED = {"type": "text", "text": "Sum this up."}


@pytest.mark.parametrize(
    "block",
    [
        {"type": "file", "base64": ENCODED, "mime_type": TYPE, "extras": {"filename": "q3.pdf"}},
        {"type": "file", "file": {"filename": "q3.pdf", "file_data": f"data:{TYPE};base64,{ENCODED}"}},
        {
            "type": "document",
            "title": "q3.pdf",
            "source": {"type": "base64", "media_type": TYPE, "data": ENCODED},
        },
        {"document": {"format": "pdf", "name": "q3.pdf", "source": {"bytes": PDF}}},
    ],
)
def test_a_message_with_a_large_file_names_it(world, block):
    cell = world.cell()
    commit(cell, checkpoint(1, encode([HumanMessage([ASKED, block], id="m")])))
    [turn] = cell.read(ReadEvents(as_turns=True))["turns"]
    assert (turn["role"], turn["text"]) == ("user", ASKED["text"])
    assert turn["attachments"] == [{"kind": "file", "media_type": TYPE, "name": "q3.pdf"}]
    told = [{"role": "user", "content": [ASKED, {"type": "text", "text": "[file: q3.pdf]"}]}]
    assert cell.context() == cell.request()["messages"] == told


def test_a_text_that_is_too_long_keeps_its_start(world):
    cell = world.cell()
    commit(cell, checkpoint(1, encode([ToolMessage("line\n" * 4_000_000, tool_call_id="c1")])))
    [result] = cell.read(ReadEvents(as_turns=True))["turns"][0]["results"]
    assert (result["id"], result["text"][:10]) == ("c1", "line\nline\n")
    assert result["text"].endswith(f"[{20_000_000 - 2**20:,} more characters are not shown]")


def test_a_commit_that_0_2_0_logged_replays_to_its_notice(world):
    cell, message = world.cell(), HumanMessage([ASKED, {"type": "file", "base64": ENCODED}], id="m")
    cell.apply(Commit(checkpoint(1, encode([message])), create=Create(kind=threads.KIND), thread=True))
    notice = {"role": "system", "content": "This message is over 16 MiB, and is not shown."}
    assert [(each["event_type"], each["payload"]) for each in cell.events()] == [("system_message", notice)]
