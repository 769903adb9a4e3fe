"""`CellqSessionStore` against the Claude Agent SDK's own suite, and what that leaves unchecked."""

import asyncio
import json
from itertools import pairwise
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk.testing import run_session_store_conformance

from cellq import AsyncClient
from cellq.adapters.claude import CellqSessionStore

pytestmark = pytest.mark.anyio

KEY = {"project_key": "project", "session_id": "session"}


@pytest.fixture
def store(url, name):
    return CellqSessionStore(url, prefix=name)


def prompt(text, **more):
    return {"type": "user", "uuid": text, "message": {"role": "user", "content": text}, **more}


async def assert_holds(store, entries, key=KEY):
    assert await store.load(key) == entries
    summaries = {each["session_id"]: each["data"] for each in await store.list_session_summaries("project")}
    assert summaries[key["session_id"]] == sdk.fold_session_summary(None, key, entries)["data"]


async def test_the_sdks_suite_passes_with_no_optional_contract_skipped(url):
    # The suite passes over a method that the store leaves to its base.
    assert {"list_sessions", "list_session_summaries", "delete", "list_subkeys"} <= set(
        vars(CellqSessionStore)
    )
    await run_session_store_conformance(lambda: CellqSessionStore(url, prefix=uuid4().hex))


async def test_the_sdk_moves_a_local_session_in(store, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    key, entries = {**KEY, "session_id": str(uuid4())}, [prompt("a"), prompt("b", parentUuid="a")]
    (folder := tmp_path / "projects" / "project").mkdir(parents=True)
    (folder / f"{key['session_id']}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in entries))
    await sdk.import_session_to_store(key["session_id"], store)
    await assert_holds(store, entries, key)


async def test_a_retried_entry_is_stored_and_summarised_once(store):
    old, new, title = prompt("a", gitBranch="old"), prompt("b", gitBranch="new"), {"type": "tag", "tag": "t"}
    for key in ({**KEY, "subpath": "subagents/1"}, KEY):
        for batch in ([old, old], [new, title], [old, title]):
            await store.append(key, batch)
        assert await store.load(key) == [old, new, title, title]
    await assert_holds(store, [old, new, title, title])


async def test_appends_keep_their_order_and_two_processes_one_summary(url, name, store):
    other = CellqSessionStore(url, prefix=name)
    ours, theirs = ([prompt(f"{who}{n}", gitBranch=f"{who}{n}") for n in range(6)] for who in "ab")
    await asyncio.gather(*(store.append(KEY, [e]) for e in ours), *(other.append(KEY, [e]) for e in theirs))
    loaded = await store.load(KEY)
    assert ([e for e in loaded if e in ours], [e for e in loaded if e in theirs]) == (ours, theirs)
    await assert_holds(store, loaded)


async def test_listing_summaries_reads_no_transcript(store, monkeypatch):
    await store.append(KEY, [prompt("hello")])
    await store.append(KEY, [prompt("hello"), prompt("again")])
    monkeypatch.delattr("cellq.cell.history.History.events")
    (summary,) = await store.list_session_summaries("project")
    assert summary["data"]["first_prompt"] == "hello"


async def test_a_redaction_during_an_append_is_not_undone_by_its_summary(url, store, monkeypatch):
    await store.append(KEY, [prompt("my secret")])
    read_summary, redactions = store._summary, []
    async with AsyncClient(url) as client:
        cell = client.cell(store.cell_id(KEY))

        async def redact_after_the_read(*arguments):
            summary = await read_summary(*arguments)
            if not redactions:
                redactions.append(await cell.redact([1]))
            return summary

        monkeypatch.setattr(store, "_summary", redact_after_the_read)
        await store.append(KEY, [prompt("later")])
        assert "my secret" not in str((await cell.info()).metadata)
    await assert_holds(store, [prompt("later")])


async def test_claude_resumes_with_what_came_before_a_redacted_entry(url, store):
    key = {"project_key": sdk.project_key_for_directory(), "session_id": str(uuid4())}
    texts = [None, "one", "secret", "two", "three"]
    await store.append(key, [prompt(text, parentUuid=parent) for parent, text in pairwise(texts)])
    async with AsyncClient(url) as client:
        cell = client.cell(store.cell_id(key))
        await cell.redact([2])
        resumed = await sdk.get_session_messages_from_store(store, key["session_id"])
        assert [each.message for each in resumed] == await cell.context()
    assert [each.uuid for each in resumed] == ["one", "two", "three"]


async def test_fork_restore_and_redact_show_in_the_session_and_its_summary(url, store):
    entries, child = [prompt(text, customTitle=text) for text in "abc"], KEY | {"session_id": "child"}
    await store.append(KEY, entries)
    async with AsyncClient(url) as client:
        cell = client.cell(store.cell_id(KEY))
        await cell.fork(store.cell_id(child), sequence=1)
        await assert_holds(store, entries[:1], child)
        await cell.restore(sequence=2)
        await assert_holds(store, entries[:2])
        await store.append(KEY, [prompt("d")])
        await cell.redact([1])
        await assert_holds(store, [entries[1], prompt("d")])


async def test_any_key_works(store):
    odd = ["a/b", "a", "b", ".", "\0\udc88", "x" * 300, "%=a"]
    entry = {"type": "\n", "uuid": "u" * 600, "text": "\udc88"}
    for part in odd:
        await store.append({"project_key": "a/b", "session_id": part}, [entry])
        await store.append({"project_key": "a", "session_id": "b", "subpath": part}, [entry, entry])
    assert sorted(each["session_id"] for each in await store.list_sessions("a/b")) == sorted(odd)
    assert await store.list_subkeys({"project_key": "a", "session_id": "b"}) == sorted(odd)
    assert await store.list_sessions("a") == []
    assert await store.load({"project_key": "a", "session_id": "b", "subpath": odd[4]}) == [entry]


async def test_the_sdks_session_functions_work_on_it(store, tmp_path):
    folder, session_id = str(tmp_path), str(uuid4())
    key = {"project_key": sdk.project_key_for_directory(folder), "session_id": session_id}
    await store.append(key, [prompt("Hello", uuid=str(uuid4()), parentUuid=None, sessionId=session_id)])
    await sdk.rename_session_via_store(store, session_id, "Greetings", directory=folder)
    fork = await sdk.fork_session_via_store(store, session_id, directory=folder, title="Copy")
    listed = await sdk.list_sessions_from_store(store, directory=folder)
    assert sorted((each.summary, each.first_prompt) for each in listed) == [
        ("Copy", "Hello"),
        ("Greetings", "Hello"),
    ]
    await sdk.delete_session_via_store(store, session_id, directory=folder)
    assert [each["session_id"] for each in await store.list_sessions(key["project_key"])] == [fork.session_id]
