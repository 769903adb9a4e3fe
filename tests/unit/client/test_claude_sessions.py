"""An imported session of Claude Code has the conversation that Claude finds in its file."""

import asyncio

from cellq_core.api.cells import Redact
from tests.support.claude_sessions import facts, read_by_the_sdk, session
from tests.support.imported import lines
from tests.support.spellings import claude_entries


def texts(cell):
    return [text for _, text in facts(cell.request()["messages"])]


def chat(*words):
    return claude_entries(*((("user", "assistant")[n % 2], word) for n, word in enumerate(words)))


def test_random_sessions_read_as_the_sdk_reads_them(load):
    for seed in range(120):
        entries = session(seed)
        assert facts(load(lines(*entries))[1].request()["messages"]) == asyncio.run(
            read_by_the_sdk(entries)
        ), seed


def test_a_prompt_typed_in_mid_turn_is_the_users(load):
    entries = chat("Fix it.", "On it.", "", "Will do.")
    del entries[2]["message"]
    entries[2] |= {"type": "attachment", "attachment": {"type": "queued_command", "prompt": "And test it."}}
    assert texts(load(lines(*entries))[1]) == ["Fix it.", "On it.", "And test it.", "Will do."]
    # Claude may write the same prompt again as an entry of its own.
    entries[2]["attachment"]["source_uuid"] = "u9"
    again = entries[0] | {"uuid": "u9", "parentUuid": "u3", "message": {"content": "And test it."}}
    assert texts(load(lines(*entries, again))[1]) == ["Fix it.", "On it.", "Will do.", "And test it."]


def test_a_rewind_to_the_first_prompt_leaves_nothing_of_the_old_branch(load):
    entries = chat("Old", "Old answer", "New", "New answer")
    entries[2]["parentUuid"] = None
    assert texts(load(lines(*entries))[1]) == ["New", "New answer"]


def test_a_session_that_ends_with_a_compaction_has_what_that_preserved(load):
    entries = chat("Old", "Old answer", "Kept", "Kept answer", "Summary")
    segment = {"headUuid": "u2", "anchorUuid": "u4", "tailUuid": "u3"}
    boundary = {"type": "system", "subtype": "compact_boundary", "uuid": "b", "parentUuid": None}
    entries[4] |= {"parentUuid": "b", "isCompactSummary": True}
    entries.insert(4, boundary | {"compactMetadata": {"preservedSegment": segment}})
    assert texts(load(lines(*entries))[1]) == ["Summary", "Kept", "Kept answer"]
    assert texts(load(lines(*entries[:2], *entries[4:]))[1]) == ["Summary"]


def test_an_erased_entry_does_not_take_the_older_ones_with_it(load):
    cell = load(lines(*chat("One", "Two", "Secret", "Four")))[1]
    cell.write(Redact([3]))
    assert texts(cell) == ["One", "Two", "Four"]


def test_the_printed_stream_names_no_parents_and_marks_subagents_its_own_way(load):
    entries = [
        {"type": e["type"], "uuid": e["uuid"], "session_id": "s", "message": e["message"]}
        for e in chat("Ask", "Delegating", "Subtask", "Done")
    ]
    entries[2]["parent_tool_use_id"] = "toolu_1"
    assert texts(load(lines(*entries))[1]) == ["Ask", "Delegating", "Done"]


def test_a_subagents_own_file_has_its_conversation(load):
    entries = [entry | {"isSidechain": True, "agentId": "7"} for entry in chat("Task", "Done")]
    assert texts(load(lines(*entries))[1]) == ["Task", "Done"]


def test_entries_whose_parents_run_in_a_circle_are_read_once(load):
    entries = chat("One", "Two")
    entries[0]["parentUuid"] = "u1"
    assert texts(load(lines(*entries))[1]) == ["One", "Two"]
