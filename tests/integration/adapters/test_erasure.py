"""What a user removes through an adapter leaves the workers, Redis and the bucket."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage, RemoveMessage

from cellq import AsyncClient
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.adapters.openai_agents import CellqSession
from tests.integration.adapters.graphs import chat, on
from tests.support.programs import wait_until

REMOVED = ["popped", "cleared", "deleted", "expired", "pruned", "thread", "run", "redacted"]


def secret(name):
    return f"<secret {name}>"


def traces(stack):
    """The secrets that some file still holds."""
    found = set()
    for path in (Path(folder, name) for folder, _, names in os.walk(stack.data) for name in names):
        with suppress(OSError):
            data = path.read_bytes() if path.is_file() else b""
            found |= {name for name in (*REMOVED, "kept") if secret(name).encode() in data}
    return found


@pytest.mark.anyio
async def test_what_is_removed_is_erased_and_the_rest_is_kept(own_stack):
    async with AsyncClient(own_stack.redis_url) as client:
        saver, store, claude = CellqSaver(client), CellqStore(client), CellqSessionStore(client)
        popped, cleared = CellqSession("popped", client), CellqSession("cleared", client)
        key, graph = {"project_key": "p", "session_id": "s"}, chat(saver)
        for session in (popped, cleared):
            await session.add_items(
                [{"role": "user", "content": secret(n)} for n in ("kept", session.session_id)]
            )
        await store.aput(("n",), "deleted", {"text": secret("deleted")})
        await claude.append(key, [{"type": "user", "message": {"content": secret("redacted")}}])
        for thread in ("pruned", "thread", "run"):
            message = HumanMessage(secret(thread), id="1")
            await graph.ainvoke({"messages": [message]}, on(thread, metadata={"run_id": thread}))
        await graph.aupdate_state(on("pruned"), {"messages": [RemoveMessage(id="1")]})
        # A cell of its own, which nothing but the chore will touch again.
        await CellqStore(client, name="ttl").aput(("n",), "k", {"text": secret("expired")}, ttl=2 / 60)
        cells = [client.cell(each.id) for each in await client.list_cells(kind="*")]
        await asyncio.gather(*(cell.backup() for cell in cells))
        assert traces(own_stack) >= {*REMOVED, "kept"} - {"expired"}

        await popped.pop_item()
        await cleared.clear_session()
        await store.adelete(("n",), "deleted")
        await client.cell(claude.cell_id(key)).redact([1])
        await saver.aprune(["pruned"])
        await saver.adelete_thread("thread")
        await saver.adelete_for_runs(["run"])
        await asyncio.to_thread(
            wait_until,
            lambda: traces(own_stack) == {"kept"},
            lambda: f"no more than 'kept' in {traces(own_stack)}",
        )
        assert len(await popped.get_items()) == 1
