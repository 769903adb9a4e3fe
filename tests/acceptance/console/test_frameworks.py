"""One conversation, run through each adapter, is the same conversation everywhere."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pydantic_ai
import pytest
from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from google.adk.events import Event
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from playwright.sync_api import expect
from pydantic_ai.conversation import Conversation

from cellq import Client
from cellq.adapters.adk import CellqSessionService
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver
from cellq.adapters.openai_agents import CellqSession
from cellq.adapters.pydantic_ai import CellqConversationStore
from tests.integration.adapters.graphs import chat, on
from tests.support import spellings
from tests.support.sdk_types import assert_anthropic_accepts, assert_openai_accepts
from tests.support.spellings import AHEAD, ANSWER, ARGS, PRICE, QUESTION, STOCK, TOOLS, WRITTEN


def price(item: str) -> str:
    """Tell an item's price."""
    return PRICE


def stock(item: str) -> str:
    """Tell how many are left."""
    return STOCK


async def through_langgraph(url, name):
    calls = [{"id": call_id, "name": tool, "args": ARGS} for call_id, (tool, _) in TOOLS.items()]
    model = GenericFakeChatModel(messages=iter([AIMessage(AHEAD, tool_calls=calls), AIMessage(ANSWER)]))
    graph = StateGraph(MessagesState).add_node("tools", ToolNode([price, stock]))
    graph.add_node("agent", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_edge(START, "agent").add_conditional_edges("agent", tools_condition).add_edge("tools", "agent")
    async with CellqSaver(url) as saver:
        await graph.compile(saver).ainvoke({"messages": [("user", QUESTION)]}, on(name))
        return saver.cell_id(name)


async def through_openai(url, name):
    calls = [function_call(tool, ARGS, call_id=id, item_id=f"item-{id}") for id, (tool, _) in TOOLS.items()]
    model = ScriptedModel(
        [[assistant_message(AHEAD, item_id="1"), *calls], [assistant_message(ANSWER, item_id="2")]]
    )
    agent = Agent(name="Clerk", model=model, tools=[function_tool(price), function_tool(stock)])
    session = CellqSession(name, url)
    await Runner.run(agent, QUESTION, session=session, run_config=RunConfig(tracing_disabled=True))
    return session.cell.id


async def through_claude(url, name):
    """The SDK's agent is a program that needs Anthropic's API, so its entries are the script."""
    store, key = CellqSessionStore(url), {"project_key": "shop", "session_id": name}
    for entry in spellings.CLAUDE:
        await store.append(key, [entry])
    return store.cell_id(key)


def finish(coroutine):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def test_each_adapters_cell_gives_the_same_context_and_reads_the_same(console, stack, name):
    for run in through_langgraph, through_openai, through_claude:
        cell_id = finish(run(stack.url, name))
        with Client(stack.url) as client:
            context, request = (
                client.cell(cell_id).context(),
                client.cell(cell_id).context(format="anthropic"),
            )
        assert (context, request) == (spellings.CHAT, {"system": "", "messages": spellings.ANTHROPIC})
        assert_openai_accepts(context)
        assert_anthropic_accepts(request)
        page = console.open_cell(cell_id)
        expect(page.get_by_role("heading", level=1)).to_have_text(cell_id)
        calls = [f"{tool}{WRITTEN}→ {output}" for tool, output in TOOLS.values()]
        expect(page.locator(".entry .prose, .call summary")).to_have_text([QUESTION, AHEAD, *calls, ANSWER])


def test_a_thread_shows_live_with_its_edits_and_rewinds_from_the_page(console, stack, name):
    with CellqSaver(stack.url) as saver:
        graph = chat(saver)
        graph.invoke({"messages": [HumanMessage("one", id="1")]}, on(name))
        page = console.open_cell(saver.cell_id(name))
        graph.update_state(on(name), {"messages": [HumanMessage("edited", id="1")]})
        expect(page.locator(".entry .prose")).to_have_text(["one", "reply 1", "edited"])
        expect(console.entry(1)).to_contain_text("removed")
        console.entry(2).get_by_role("button", name="Restore to event #2").click()
        page.get_by_role("dialog").get_by_role("button", name="Restore").click()
        console.expect_sequences([1, 2, 5])
        assert [each.content for each in graph.get_state(on(name)).values["messages"]] == ["one", "reply 1"]


def test_reasoning_attachments_and_refusals_are_shown(console, cell):
    image = {"type": "input_image", "image_url": "data:image/png;base64,aGk="}
    cell.append("user_message", {"role": "user", "content": [image]})
    cell.append("item.reasoning", spellings.RESPONSES[1])
    cell.append("agent_message", {"role": "assistant", "content": None, "refusal": "I cannot."})
    console.open_cell(cell.id)
    for sequence, text in enumerate(["image: image/png", spellings.THOUGHT, "I cannot."], 1):
        expect(console.entry(sequence)).to_contain_text(text)


def test_a_restore_is_undone_and_a_fork_of_the_last_event_has_the_later_kv(console, cell, cell_named):
    cell.say("one", "two")
    cell.post("/kv", key="k", value="last")
    page = console.open_cell(cell.id)
    dialog = page.get_by_role("dialog")
    for button, sequences, kv in (
        ("Restore to event #1", [1, 3], {}),
        ("Undo restore #3", [1, 2, 4], {"k": "last"}),
    ):
        page.locator(".entries").get_by_role("button", name=button).click()
        dialog.get_by_role("button", name="Restore").click()
        console.expect_sequences(sequences)
        assert cell.get("/kv")["kv"] == kv
    cell.post("/kv", key="k", value="later")
    for is_checked, value in ((True, "later"), (False, "last")):
        console.open_cell(cell.id)
        console.entry(4).get_by_role("button", name="Fork from event #4").click()
        dialog.get_by_label("Include what was written to KV after this event").set_checked(is_checked)
        dialog.get_by_label("Id of the new cell").fill(f"{cell.id}-{value}")
        dialog.get_by_role("button", name="Fork").click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{cell.id}-{value}")
        assert cell_named(f"{cell.id}-{value}").get("/kv")["kv"] == {"k": value}


def fork_by_default(console, cell_id):
    """The last segment of the id of a fork that the dialog makes when nothing is typed."""
    page = console.open_cell(cell_id)
    console.button("Fork").click()
    console.confirm("Fork")
    expect(page.locator(".summary")).to_contain_text("forked from")
    return page.get_by_role("heading", level=1).text_content().rpartition("/")[2]


def test_adk_loads_a_fork_with_the_default_id(console, stack, name):
    # An id this long is stored as its hash.
    sessions, about = CellqSessionService(stack.url), {"app_name": "shop", "user_id": name}
    session = finish(sessions.create_session(**about, session_id=name * 5, state={"cart": 1}))
    finish(sessions.append_event(session, Event(author="user", invocation_id="first")))
    fork_id = fork_by_default(console, sessions.cell(**about, session_id=session.id).id)
    assert {each.id for each in finish(sessions.list_sessions(**about)).sessions} == {session.id, fork_id}
    fork = finish(sessions.get_session(**about, session_id=fork_id))
    assert (fork.state, [event.invocation_id for event in fork.events]) == ({"cart": 1}, ["first"])


def test_pydantic_ai_loads_a_fork_with_the_default_id(console, stack, name):
    store = CellqConversationStore(stack.url)
    result = finish(pydantic_ai.Agent("test").run("Hi", conversation=Conversation(conversation_id=name)))
    finish(store.save(result))
    fork = finish(store.load(fork_by_default(console, store.cell(name).id)))
    assert fork.messages == finish(store.load(name)).messages != []


def test_a_thread_is_forked_twice_with_the_default_id(console, stack, name):
    with CellqSaver(stack.url) as saver:
        (graph := chat(saver)).invoke({"messages": [("user", "one")]}, on(name))
        for _ in range(2):
            state = graph.get_state(on(fork_by_default(console, saver.cell_id(name))))
            assert [each.content for each in state.values["messages"]] == ["one", "reply 1"]


@pytest.mark.parametrize("between", [0, 150])
def test_a_removed_result_is_marked_however_much_later_it_was_removed(console, stack, name, between):
    call = AIMessage("", id="call", tool_calls=[{"id": "c", "name": "price", "args": {}}])
    messages = [call, ToolMessage("9", tool_call_id="c", id="result"), *[("user", "more")] * between]
    with CellqSaver(stack.url) as saver:
        (graph := chat(saver)).invoke({"messages": messages}, on(name))
        console.open_cell(saver.cell_id(name), at=1)
        expect(summary := console.entry(1).locator("summary")).to_contain_text("→ 9")
        graph.update_state(on(name), {"messages": [RemoveMessage("result")]})
        expect(summary).to_contain_text("result removed")
        console.page.reload()
        expect(summary).to_contain_text("result removed")


@pytest.mark.parametrize("is_described", [False, True])
def test_a_session_that_is_cleared_and_written_again_shows_again(console, stack, name, is_described):
    session = CellqSession(name, stack.url, caller_id="ada" if is_described else None)
    finish(session.add_items([{"role": "user", "content": "before"}]))
    console.allow_failed_requests("404|409")
    page = console.open_cell(session.cell.id)
    expect(console.entry(1)).to_contain_text("before")
    finish(session.clear_session())
    expect(console.entry(1)).to_have_count(0)
    finish(session.add_items([{"role": "user", "content": "after"}]))
    expect(page.locator(".entry .prose")).to_have_text(["after"])
    expect(page.locator(".cell-head")).to_contain_text("deleted or cleared")


@pytest.mark.parametrize(("verb", "word"), [("Restore", "to"), ("Fork", "from")])
def test_a_point_inside_a_threads_step_is_named_as_it_was_taken(console, stack, name, verb, word):
    with CellqSaver(stack.url) as saver:
        graph = chat(saver, lambda _: [AIMessage("first"), AIMessage("second")])
        graph.invoke({"messages": [("user", "one")]}, on(name))
        page = console.open_cell(saver.cell_id(name))
    console.button(f"{verb} {word} event #2").click()
    console.confirm(verb)
    expect(page.locator(".toast")).to_contain_text(f"ed {word} event #1, the nearest point to event #2")
    expect(page.locator(".entry .prose")).to_have_text(["one"])


def test_text_that_a_prune_erases_leaves_an_open_transcript(console, stack, name, cell_named):
    def poll():
        """A page reads again when it comes into sight, which saves the wait for its timer."""
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    with CellqSaver(stack.url) as saver:
        graph, cell = chat(saver, state="delta"), cell_named(saver.cell_id(name))
        graph.invoke({"messages": [HumanMessage("my card is 4111", id="card")]}, on(name))
        graph.update_state(on(name), {"messages": [RemoveMessage("card")]})
        page = console.open_cell(cell.id)
        expect(console.entry(1)).to_contain_text("4111")
        with page.expect_response("**/events?*limit=300"):
            poll()
        saver.prune([name])
    assert cell.get("/events")["events"][0]["payload"] == {"redacted": True}
    poll()
    expect(console.entry(1)).to_contain_text("This payload was redacted.")
