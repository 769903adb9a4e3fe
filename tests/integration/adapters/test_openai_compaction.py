"""A compaction shortens the session, keeps the cell's history, and brings back nothing that was erased."""

import asyncio
from types import SimpleNamespace

import pytest
from agents.extensions.memory import EncryptedSession
from agents.memory import OpenAIResponsesCompactionSession

from cellq import AsyncClient, Conflict, Unavailable
from cellq.adapters.openai_agents import CellqSession
from tests.integration.adapters.test_openai_agents import ask, said

pytestmark = pytest.mark.anyio

SUMMARY = {"type": "compaction", "encrypted_content": "summary"}


class Subclass(CellqSession):
    pass


def compacting(session, *, automatic=False, meanwhile=lambda: asyncio.sleep(0)):
    """As OpenAI does, it answers with the user's messages and one encrypted item."""

    async def compact(model, input):
        await meanwhile()
        return SimpleNamespace(output=[*(i for i in input if i.get("role") == "user"), SUMMARY], usage=None)

    return OpenAIResponsesCompactionSession(
        "s",
        session,
        client=SimpleNamespace(responses=SimpleNamespace(compact=compact)),
        compaction_mode="input",
        should_trigger_compaction=lambda _: automatic,
    )


WAYS = {
    "plain": lambda name, client, **how: compacting(CellqSession(name, client), **how),
    "subclass": lambda name, client, **how: compacting(Subclass(name, client), **how),
    "encrypted inside": lambda name, client, **how: compacting(
        EncryptedSession("s", CellqSession(name, client), "a key"), **how
    ),
    "encrypted outside": lambda name, client, **how: EncryptedSession(
        "s", compacting(CellqSession(name, client), **how), "a key"
    ),
}


@pytest.fixture
async def client(stack):
    async with AsyncClient(stack.url) as opened:
        yield opened


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("automatic", [True, False])
async def test_the_history_and_its_checkpoints_stay_until_the_user_clears_them(client, name, way, automatic):
    session, cell = WAYS[way](name, client, automatic=automatic), client.cell(name)
    await session.add_items(said("first"))
    checkpoint, before = await cell.checkpoint(), await cell.events()
    await ask(session, "Oslo")
    if not automatic:
        await session.run_compaction({"force": True})
    assert await session.get_items() == [*said("first", "And Oslo?"), SUMMARY]
    events = await cell.events()
    assert (events[0], len(events), events[-1].event_type) == (before[0], 6, "compaction")
    if "encrypted" not in way:
        assert [turn.text for turn in await cell.turns() if turn.role in ("user", "assistant")] == [
            "first",
            "And Oslo?",
            "",
            "Sunny.",
        ]
    await cell.restore(checkpoint.id)
    assert await session.get_items() == said("first")
    await session.clear_session()
    assert not await cell.exists()


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize("erasure", ["caller", "clear", "redact"])
async def test_what_is_erased_while_openai_compacts_stays_erased(client, name, way, automatic, erasure):
    cell = await client.create(name, caller_id=name)
    erase = {
        "caller": lambda: client.delete_caller(name, now=True),
        "clear": cell.clear,
        "redact": lambda: cell.redact([1]),
    }
    session = WAYS[way](name, client, automatic=automatic, meanwhile=erase[erasure])
    await session.add_items(said("secret"))
    try:
        await ask(session, "Oslo")
        if not automatic:
            await session.run_compaction({"force": True})
    except Conflict as error:
        assert "erased" in str(error)  # noqa: PT017
    items = await session.get_items()
    assert (len(items), "secret" in str(items)) == (4 if erasure == "redact" else 0, False)


async def test_an_item_that_comes_while_openai_compacts_is_kept(client, name):
    rival = EncryptedSession("s", CellqSession(name, client), "a key")
    session = WAYS["encrypted inside"](name, client, meanwhile=lambda: rival.add_items(said("late")))
    await session.add_items(said("first"))
    await session.run_compaction({"force": True})
    assert await session.get_items() == [*said("first"), SUMMARY, *said("late")]


@pytest.mark.parametrize("way", WAYS)
async def test_a_compaction_whose_write_fails_changes_nothing(client, name, way, monkeypatch):
    session, cell = WAYS[way](name, client), client.cell(name)
    await session.add_items(said("a", "b"))
    before = await cell.events()

    async def fail(*_, **__):
        raise Unavailable("Away.")

    monkeypatch.setattr("cellq.cell.records.Records.commit", fail)
    with pytest.raises(Unavailable):
        await session.run_compaction({"force": True})
    assert (await cell.events(), await session.get_items()) == (before, said("a", "b"))


async def test_a_redaction_reaches_the_compactions_that_were_made_from_its_event(client, name):
    session, cell = WAYS["plain"](name, client), client.cell(name)
    for text in "first", "secret", "last":
        await session.add_items(said(text))
        await session.run_compaction({"force": True})
    await cell.redact([3])
    assert "secret" not in str(await cell.export())
    assert await cell.search("secret") == []
    assert await session.get_items() == [*said("first"), SUMMARY, *said("last")]


async def test_popping_goes_through_a_compaction_and_reveals_nothing_that_it_replaced(client, name):
    session = CellqSession(name, client)
    await session.add_items(said(*"abcd"))
    await (await session._get_compaction_snapshot(9)).replace_suffix(2, said("x", "y"))
    await (await session._get_compaction_snapshot(9)).replace_suffix(3, said("z"))
    assert await session.get_items(3) == said(*"bxz")
    assert [await session.pop_item() for _ in range(5)] == [*said(*"zxba"), None]
