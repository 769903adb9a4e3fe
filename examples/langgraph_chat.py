"""A LangGraph chat that keeps its thread and its memories in cellq, and waits for a person's approval.

Start `cellq up`, then run `python examples/langgraph_chat.py`. It needs the `langgraph` extra.
"""

from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from cellq.adapters.langgraph import CellqSaver, CellqStore

PROFILE = ("users", "ada")


def book(state: MessagesState) -> dict[str, Any]:
    """Stands in for a model with a booking tool."""
    seat = get_store().get(PROFILE, "seat")
    answer = interrupt(f"Book a {seat.value['kind'] if seat else 'middle'} seat?")
    return {"messages": [AIMessage("Booked." if answer == "yes" else "Not booked.")]}


def build() -> Any:
    graph = StateGraph(MessagesState).add_node(book).add_edge(START, "book")
    return graph.compile(checkpointer=CellqSaver(), store=CellqStore())


def main() -> None:
    thread: RunnableConfig = {"configurable": {"thread_id": f"trip-{uuid4()}"}}
    CellqStore().put(PROFILE, "seat", {"kind": "window"})
    paused = build().invoke({"messages": [("user", "Get me to Oslo on Friday.")]}, thread)
    print("Asked:", paused["__interrupt__"][0].value)

    # A new graph with a new saver, as another process would have, goes on where that one stopped.
    done = build().invoke(Command(resume="yes"), thread)
    print("Conversation:", " / ".join(message.content for message in done["messages"]))


if __name__ == "__main__":
    main()
