"""A thread's context has only the thinking that no change to the thread's messages has made invalid."""

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.integration.adapters.graphs import on
from tests.support.blocks import text, thinking
from tests.support.sdk_types import assert_anthropic_accepts, blocks_of, signature


@pytest.fixture
def url(stack):
    return stack.url


@pytest.mark.parametrize("change", [RemoveMessage("a"), HumanMessage("Edited", id="a")])
def test_a_removal_or_an_edit_ends_the_thinking_before_it(saver, cell, change):
    def thoughts():
        assert_anthropic_accepts(request := cell.context(format="anthropic"))
        blocks = (block for message in request["messages"] for block in blocks_of(message["content"]))
        return "".join(block.get("thinking", "") for block in blocks)

    def model(state):
        signed = thinking(signature(cell.context(format="anthropic")))
        return {"messages": [AIMessage([signed | {"thinking": state["messages"][-1].id}, text("Yes")])]}

    def say(ids):
        for each in ids:
            graph.update_state(on("t"), {"messages": [HumanMessage("Hi", id=each)]}, as_node=START)
            graph.invoke(None, on("t"))

    graph = StateGraph(MessagesState).add_node(model).add_edge(START, "model").compile(saver)
    say("ab")
    assert thoughts() == "ab"
    graph.update_state(on("t"), {"messages": [change]})
    say("cd")
    assert thoughts() == "cd"
