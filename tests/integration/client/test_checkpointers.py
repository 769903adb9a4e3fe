import asyncio

import pytest

from cellq import (
    AgentState,
    AsyncCheckpointer,
    AsyncClient,
    CellExists,
    Checkpointer,
    Client,
    InMemoryCheckpointer,
    InvalidRequest,
    Todo,
)
from tests.integration.client.conftest import Driven


@pytest.fixture(params=["blocking", "async", "in memory"])
def checkpointer(request, stack):
    with Client(stack.url) as client, asyncio.Runner() as runner:
        yield {
            "blocking": Checkpointer(client),
            "async": Driven(AsyncCheckpointer(AsyncClient(stack.redis_url)), runner),
            "in memory": InMemoryCheckpointer(),
        }[request.param]


def test_a_thread_is_saved_listed_loaded_and_deleted(checkpointer, name):
    assert checkpointer.load_state(name) is None
    checkpointer.delete_thread(name)
    checkpointer.save_state(name, AgentState())
    state = AgentState(
        todos=[Todo("Plan", "completed"), {"content": "Act", "status": "in_progress"}],
        files={"a.txt": "\0\udc88"},
        scratchpad={"n": 2**64},
        pending_interrupts=[{"tool": "pay"}],
    )
    checkpointer.save_state(name, state)
    assert checkpointer.load_state(name) == state
    state.files.clear()
    assert checkpointer.load_state(name).files
    assert name in checkpointer.list_threads()
    checkpointer.delete_thread(name)
    assert checkpointer.load_state(name) is None
    assert name not in checkpointer.list_threads()


def test_a_state_that_could_not_be_loaded_is_not_saved(checkpointer, name):
    for state in AgentState(todos=[Todo("Plan", "someday")]), AgentState(scratchpad={"n": float("nan")}):
        with pytest.raises(InvalidRequest):
            checkpointer.save_state(name, state)
    assert name not in checkpointer.list_threads()


def test_a_session_with_a_threads_id_is_left_alone(stack, name):
    with Client(stack.url) as client:
        client.cell(name).set("agent_state", "its own")
        checkpointer = Checkpointer(client)
        with pytest.raises(CellExists):
            checkpointer.save_state(name, AgentState())
        checkpointer.delete_thread(name)
        assert checkpointer.load_state(name) is None
        assert client.cell(name).kv() == {"agent_state": "its own"}
