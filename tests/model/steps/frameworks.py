"""The other frameworks' adapters. Each step tells a story on a cell of its own, and then erases its user."""

import asyncio
from types import SimpleNamespace

import pytest
from agents.memory import OpenAIResponsesCompactionSession
from pydantic_ai.conversation import Conversation
from pydantic_ai.conversation_store import ConversationConflict

from cellq import background
from cellq.adapters.adk import CellqSessionService
from cellq.adapters.openai_agents import CellqSession
from cellq.adapters.pydantic_ai import CellqConversationStore
from tests.integration.adapters import test_adk, test_openai_agents, test_pydantic_ai
from tests.model.step import EITHER, step
from tests.model.values import words_in

_USER = "eve"


def _erase_the_user(s, cell_id):
    assert s.client.delete_caller(_USER, now=True).cells == [cell_id]


@step(1, EITHER, slow=True)
def compact_an_openai_session(s):
    """The model is then shown the summary, and the user still has the history."""
    items, summary = test_openai_agents.said(s.values.text(), s.values.text()), test_openai_agents.said("all")
    session, handle = CellqSession("openai", s.client, caller_id=_USER), s.client.cell("openai")

    async def compact(model, input):
        return SimpleNamespace(output=summary, usage=None)

    openai = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    compacting = OpenAIResponsesCompactionSession(handle.id, session, client=openai, compaction_mode="input")
    background.run(compacting.add_items(items))
    checkpoint = handle.checkpoint()
    background.run(compacting.run_compaction({"force": True}))
    assert background.run(session.get_items()) == summary
    assert words_in(handle.events()) == words_in(items)
    handle.restore(checkpoint.id)
    assert background.run(session.get_items()) == items
    _erase_the_user(s, handle.id)


@step(1, EITHER, slow=True)
def append_at_once_to_an_adk_session(s):
    service, key = CellqSessionService(s.client), {"app_name": "app", "user_id": _USER, "session_id": "s"}
    events = [test_adk.said(s.values.text(), delta={"user:turn": number}) for number in range(2)]

    async def append():
        session = await service.create_session(**key)
        await asyncio.gather(*(service.append_event(session, event) for event in events))
        await service.append_event(session, events[-1])
        return await service.get_session(**key)

    stored = background.run(append())
    assert (test_adk.texts(stored.events), stored.state) == (test_adk.texts(events), {"user:turn": 1})
    _erase_the_user(s, service.cell(**key).id)
    s.client.cell("adk-state/app").delete(now=True)


@step(1, EITHER, slow=True)
def save_a_pydantic_ai_conversation(s):
    """Its first save keeps the cell's name, and one after its user's erasure stores nothing."""
    store, name = CellqConversationStore(s.client), s.values.text()
    handle = s.client.create(store.cell("chat").id, name=name)
    conversation = Conversation(conversation_id="chat", messages=test_pydantic_ai.turn(s.values.text()))
    background.run(store.save(conversation, scope=_USER))
    assert handle.info().name == name
    loaded = background.run(store.load("chat", scope=_USER))
    assert loaded.messages == conversation.messages
    _erase_the_user(s, handle.id)
    with pytest.raises(ConversationConflict):
        background.run(store.save(loaded, scope=_USER))
    assert not handle.exists()
