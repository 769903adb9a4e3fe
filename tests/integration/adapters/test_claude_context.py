"""The context of a live session is the conversation that Claude finds in its entries."""

import pytest

from cellq import Client
from cellq.adapters.claude import CellqSessionStore
from tests.support.claude_sessions import facts, read_by_the_sdk, session


@pytest.mark.anyio
async def test_random_sessions_read_as_the_sdk_reads_them(url, name):
    store = CellqSessionStore(url, prefix=name)
    with Client(url) as client:
        for seed in range(200, 212):
            key, entries = {"project_key": "p", "session_id": str(seed)}, session(seed)
            await store.append(key, entries)
            context = client.cell(store.cell_id(key)).context(format="anthropic")
            assert facts(context["messages"]) == await read_by_the_sdk(entries), seed
