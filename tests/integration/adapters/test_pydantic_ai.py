"""Pydantic AI's conversation store, against its own and through a real agent."""

import asyncio
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from pydantic_ai import Agent, DeferredToolRequests, Tool
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict, InMemoryConversationStore
from pydantic_ai.exceptions import UserError
from pydantic_ai.messages import (
    BinaryImage,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    UserPromptPart,
)
from pydantic_ai.models.function import FunctionModel

from cellq import AsyncClient, LockLost
from cellq.adapters.pydantic_ai import CellqConversationStore
from examples import pydantic_ai_conversation as example
from tests.support.programs import ROOT

pytestmark = pytest.mark.anyio


@pytest.fixture
async def store(stack, name):
    """In a workspace of its own."""
    async with AsyncClient(stack.redis_url, workspace=name) as client:
        yield CellqConversationStore(client)


def turn(text):
    return [ModelRequest([UserPromptPart(text)]), ModelResponse([TextPart(f"re: {text}")])]


def texts(conversation):
    return [message.parts[-1].content for message in conversation.messages]


async def test_an_agent_resumes_in_a_second_process_and_its_cell_reads_as_a_conversation(
    stack, name, monkeypatch, capsys
):
    monkeypatch.setenv("CELLQ_URL", stack.redis_url)
    await example.main(name)
    assert "shown 3 messages" in capsys.readouterr().out
    command = sys.executable, ROOT / "examples/pydantic_ai_conversation.py", name
    second = subprocess.run(command, env=stack.env, capture_output=True, text=True, timeout=180)
    assert "shown 7 messages" in second.stdout, second.stderr
    store = CellqConversationStore(stack.url)
    assert (await store.load(name)).usage.requests == 4
    context = await (cell := store.cell(name)).context()
    assert context[:2] == [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "How is the weather in Oslo?"},
    ]
    assert [message["role"] for message in context[1:]] == ["user", "assistant", "tool", "assistant"] * 2
    assert context[2]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert (context[3]["content"], (await cell.info()).caller_id) == ("Sunny in Oslo", "ada")
    assert (len(await cell.search('"sunny in oslo"')), await cell.search("prompt")) == (2, [])


class Side:
    """A store, the conversations that were last loaded from it, and its entries' ids in the order saved."""

    def __init__(self, store):
        self.store, self.loaded, self.ids = store, {}, []

    def number(self, entry_id):
        return entry_id and self.ids.index(entry_id)

    def shown(self, value):
        if isinstance(value, list):
            return [*map(self.shown, value)]
        if isinstance(value, Conversation):
            return replace(value, revision=None)
        if hasattr(value, "parent_id"):
            return self.number(value.id), self.number(value.parent_id), value.message
        if hasattr(value, "head_id"):
            ids = {name: self.number(getattr(value, name)) for name in ("head_id", "forked_at")}
            paused = {self.number(tip): each for tip, each in value.branch_deferred_tool_requests.items()}
            ids |= {"branches": [*map(self.number, value.branches)], "branch_deferred_tool_requests": paused}
            return replace(value, revision="", updated_at=None, **ids)
        return value

    async def act(self, seed, messages):
        rng, store = random.Random(seed), self.store
        name, other = rng.sample(["a", "b/../%", "c" * 600], 2)
        scope, limit = rng.choice([None, None, None, "ada", "ada", "*"]), rng.choice([None, None, 0, 1, 3])
        point = {"at": rng.randrange(4)}
        if (record := await store.read_record(name)) and record.branches and rng.random() < 0.6:
            point = {"from_entry": rng.choice(record.branches)}
        action = rng.choice(
            ["save"] * 5 + ["load"] * 3 + ["branch", "branch", "fork", "update", "list", "delete"]
        )
        held = self.loaded.setdefault(name, Conversation(conversation_id=name))
        if action == "save":
            if rng.random() < 0.2:
                held.messages, held.new_message_index = held.messages[: rng.randrange(3)], None
            held.messages = [*held.messages, *messages]
            held.usage.requests += 1
            held.deferred_tool_requests = rng.choice(
                [None, DeferredToolRequests(approvals=[ToolCallPart("pay", {"n": seed}, "id")])]
            )
            entries = await store.save(held, scope=scope)
            self.ids += [entry.id for entry in entries]
            return entries
        if action == "load":
            self.loaded[name] = await store.load(name, limit=limit) or Conversation(conversation_id=name)
            return [self.loaded[name], await store.load_entries(name, limit=limit, scope=scope)]
        if action == "branch":
            self.loaded[name] = await store.branch(
                name, **point, expected_revision=held.revision, scope=scope
            )
            return self.loaded[name]
        if action == "fork":
            await store.delete(other) if rng.random() < 0.7 else None
            self.loaded[other] = await store.fork(
                name, **point, new_conversation_id=other, scope=scope, source_scope=None
            )
            return self.loaded[other]
        if action == "update":
            details = rng.choice([{"title": f"t{seed}"}, {"title": None}, {"metadata": {"n": seed}}])
            return await store.update(
                name, **details, **rng.choice([{}, {"expected_title": None}]), scope=scope
            )
        if action == "list":
            return await store.list_conversations(scope=scope, limit=limit)
        return await store.delete(name, scope=scope)


@pytest.mark.parametrize("seed", range(2))
async def test_it_answers_as_the_in_memory_store_does(store, seed):
    sides, rng, seen = (Side(store), Side(InMemoryConversationStore())), random.Random(seed), set()
    for step in range(1000 * seed, 1000 * seed + 200):
        picture = BinaryImage(b"\xff\x00", media_type="image/png")
        lead = ModelRequest([SystemPromptPart("Be brief."), UserPromptPart([str(step), picture])])
        messages = rng.choice(
            [turn(str(step)), [lead], [ModelRequest(lead.parts[:1])], [ModelRequest([])], []]
        )
        results = []
        for side in sides:
            try:
                result = side.shown(await side.act(step, messages))
            except UserError as error:
                seen.add(result := type(error))
            results.append((result, side.shown(await side.store.list_conversations())))
        assert results[0] == results[1], step
        seen |= {
            name for record in results[0][1] for name in ("branches", "forked_at") if getattr(record, name)
        }
    assert seen == {UserError, ConversationConflict, "branches", "forked_at"}


async def test_of_rival_saves_one_wins_and_a_title_disturbs_none(store):
    await store.save(Conversation(conversation_id="c", messages=turn("first")))
    rivals = [await store.load("c") for _ in range(4)]
    for number, rival in enumerate(rivals):
        rival.messages += turn(str(number))
    titling = (store.update("c", title=f"Title\n{n}", expected_title=None) for n in range(3))
    done = await asyncio.gather(
        *map(store.save, rivals), *titling, store.cell("c").append("note", 1), return_exceptions=True
    )
    lost = [isinstance(each, ConversationConflict) for each in done]
    assert (sum(lost[:4]), sum(lost[4:])) == (3, 2)
    assert await store.load("c") == rivals[lost.index(False)]
    assert (await store.cell("c").info()).name == f"Title {lost.index(False, 4) - 4}"


async def test_a_branch_a_restore_a_fork_and_a_redaction_are_the_same_to_both(store):
    conversation, cell = Conversation(conversation_id="c", messages=[*turn("a"), *turn("b")]), store.cell("c")
    entries = await store.save(conversation, scope="ada")
    branched = await store.branch("c", at=2, expected_revision=conversation.revision)
    assert ([each["content"] for each in await cell.context()], len(await cell.branches())) == (
        ["a", "re: a"],
        2,
    )
    assert await store.read_entry(entries[3].id) == entries[3]
    assert await store.read_history(entries[2].id) == entries[:3]

    await cell.restore(sequence=3)
    with pytest.raises(ConversationConflict):
        await store.save(branched)
    await cell.fork(store.cell("copy").id)
    await store.fork("c", new_conversation_id="bobs", scope="bob", source_scope="ada")
    assert sorted(await cell.redact([1])) == [store.cell("bobs").id, store.cell("copy").id]
    for name, scope, first in ("c", "ada", []), ("copy", "ada", ["a"]), ("bobs", "bob", ["a"]):
        loaded = await store.load(name, scope=scope)
        loaded.messages += turn("more")
        await store.save(loaded)
        assert texts(await store.load(name)) == [*first, "re: a", "b", "more", "re: more"]
        assert (await store.cell(name).info()).caller_id == scope
    await store.delete("c")
    assert [record.conversation_id for record in await store.list_conversations(scope="ada")] == ["copy"]
    await cell.undelete()
    assert len((await store.load("c")).messages) == 4
    with pytest.raises(KeyError):
        await store.read_entry("none")


async def test_a_run_that_waits_for_approval_goes_on_after_a_load(store):
    tools = [Tool(example.weather, requires_approval=True)]
    agent = Agent(FunctionModel(example.script), tools=tools, output_type=[str, DeferredToolRequests])
    await store.save(await agent.run("Weather?", conversation=Conversation(conversation_id="c")))
    loaded = await store.load("c")
    approved = loaded.deferred_tool_requests.build_results(approve_all=True)
    assert "sunny" in (await agent.run(conversation=loaded, deferred_tool_results=approved)).output


async def test_a_lost_lock_stores_nothing_and_a_given_caller_owns_every_scope(client, name):
    store = CellqConversationStore(client, caller_id=name, idle_seconds=600)
    conversation, cell = Conversation(conversation_id=name, messages=turn("a")), store.cell(name)

    async def run():
        async with store.lock(name):
            await store.save(conversation, scope=f"room-{name}")
            await cell.delete()
            await cell.undelete()
            conversation.messages += turn("late")
            await store.save(conversation)

    with pytest.raises(LockLost):
        await run()
    assert (texts(await store.load(name)), (await cell.info()).idle_seconds) == (["a", "re: a"], 600)
    assert len(await store.list_conversations(scope=f"room-{name}")) == 1
    assert (client.delete_caller(name).cells, await store.load(name)) == ([cell.id], None)
