"""One conversation, run through each adapter, is the same conversation everywhere."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from agents import Agent, RunConfig, Runner, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from playwright.sync_api import expect

from cellq import Client
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver
from cellq.adapters.openai_agents import CellqSession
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


def test_each_adapters_cell_gives_the_same_context_and_reads_the_same(console, stack, name):
    # Playwright has this thread's event loop.
    with ThreadPoolExecutor(1) as pool:
        runs = through_langgraph, through_openai, through_claude
        ids = [pool.submit(asyncio.run, run(stack.url, name)).result() for run in runs]
    for cell_id in ids:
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
