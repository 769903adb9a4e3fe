"""Graphs for the saver's tests. `graphs.py URL THREAD` resumes `review` in a process of its own."""

import operator
import sys
from functools import reduce
from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt

from cellq.adapters.langgraph import CellqSaver


def on(thread_id, **more):
    return {"configurable": {"thread_id": thread_id}, **more}


def add_each(state, writes):
    return reduce(add_messages, writes, state)


# Each way to keep a conversation.
STATES = {
    "list": MessagesState,
    "delta": TypedDict("State", {"messages": Annotated[list, DeltaChannel(add_each, snapshot_frequency=7)]}),
    "transcript": TypedDict("State", {"messages": Annotated[list, TranscriptChannel]}),
}


def count_messages(state):
    return [AIMessage(f"reply {len(state['messages'])}", id=f"r{len(state['messages'])}")]


def chat(saver, reply=count_messages, state="list"):
    graph = StateGraph(STATES[state])
    graph.add_node("reply", lambda state: {"messages": reply(state)})
    return graph.add_edge(START, "reply").compile(checkpointer=saver)


def agent(saver, answer, state="list", remembers=None):
    """A subgraph that looks something up and then answers. The root graph stores both messages at once."""
    inner = StateGraph(MessagesState)
    inner.add_node("look", lambda state: {"messages": [AIMessage("looking")]})
    inner.add_node("answer", lambda state: {"messages": answer(state)})
    inner.add_edge(START, "look").add_edge("look", "answer")
    outer = StateGraph(STATES[state]).add_node("agent", inner.compile(checkpointer=remembers))
    return outer.add_edge(START, "agent").compile(checkpointer=saver)


def extend(state, writes):
    return [*state, *(item for write in writes for item in write)]


class Log(TypedDict):
    log: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]
    never: Annotated[list, DeltaChannel(extend, snapshot_frequency=10_000)]


def deltas(saver):
    graph = StateGraph(Log)
    for node in ("b", "a", "c"):
        graph.add_node(node, lambda state, node=node: {"log": [node], "never": [len(state["log"])]})
        graph.add_edge(START, node)
    return graph.compile(checkpointer=saver)


class Review(MessagesState):
    notes: Annotated[list, operator.add]


def review(saver, midway=lambda: None):
    """Parallel branches, then a subgraph that waits for an answer, then a fan-out."""

    def say(name):
        return lambda state: {"messages": [AIMessage(f"{name} " * 100, id=name)], "notes": [name]}

    def check(state):
        midway()
        return {"notes": ["checked"]}

    inner = StateGraph(Review)
    inner.add_sequence([("draft", say("draft")), ("ask", lambda state: {"notes": [interrupt("Approve?")]})])
    outer = StateGraph(Review)
    outer.add_node("left", say("left")).add_node("right", say("right")).add_node("check", check)
    outer.add_node("approval", inner.add_edge(START, "draft").compile())
    outer.add_node("file", lambda copy: {"notes": [f"filed {copy}"]})
    outer.add_edge(START, "left").add_edge(START, "right").add_edge(["left", "right"], "check")
    outer.add_edge("check", "approval").add_edge("file", END)
    outer.add_conditional_edges("approval", lambda state: [Send("file", copy) for copy in range(3)])
    return outer.compile(checkpointer=saver)


def story(graph, config):
    """A thread's history and its subgraphs', without the ids and times that differ from run to run."""
    states = list(graph.get_state_history(config))
    places = {state.config["configurable"]["checkpoint_id"]: n for n, state in enumerate(states)}
    return [
        (
            state.values,
            state.next,
            state.metadata["step"],
            state.metadata["source"],
            state.parent_config and places.get(state.parent_config["configurable"]["checkpoint_id"]),
            [
                (
                    task.name,
                    task.result,
                    [i.value for i in task.interrupts],
                    task.state and story(graph, task.state),
                )
                for task in state.tasks
            ],
        )
        for state in states
    ]


if __name__ == "__main__":
    review(CellqSaver(sys.argv[1])).invoke(Command(resume="approved"), on(sys.argv[2]))
