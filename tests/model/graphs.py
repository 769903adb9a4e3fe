"""One graph for each shape of thread. A run's `configurable` has its `replies`, and what to do `midway`."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from tests.integration.adapters.graphs import STATES


def _reply(number):
    def reply(state, config):
        if number == 0:
            config["configurable"]["midway"]()
        id, text = config["configurable"]["replies"][number]
        return {"messages": [AIMessage(text, id=id)]}

    return reply


def _two_replies(state):
    graph = StateGraph(state).add_sequence([("first", _reply(0)), ("second", _reply(1))])
    return graph.add_edge(START, "first")


def build_graphs(saver):
    outer = StateGraph(MessagesState).add_node("agent", _two_replies(MessagesState).compile())
    return {
        "flat": _two_replies(MessagesState).compile(saver),
        "subgraph": outer.add_edge(START, "agent").compile(saver),
        "delta": _two_replies(STATES["delta"]).compile(saver),
    }


def thread_of(cell_id):
    return cell_id.removeprefix("langgraph/")


def shape_of(cell_id):
    return thread_of(cell_id).partition("-")[0]


def config_of(cell_id, **configurable):
    return {"configurable": {"thread_id": thread_of(cell_id), **configurable}}
