"""A LangGraph chat whose model answers at once, so that a turn costs only the graph and its checkpoints."""

import asyncio
import random
import threading
from time import perf_counter
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.graph import START, MessagesState, StateGraph

from cellq_ops.bench.side import Side
from cellq_ops.bench.workload import make_text

_MESSAGE_CHARACTERS = 1000


def _chat(saver: Any, script: list[str]) -> Any:
    def answer(state: MessagesState) -> dict[str, list[AIMessage]]:
        return {"messages": [AIMessage(script[len(state["messages"])])]}

    return StateGraph(MessagesState).add_node(answer).add_edge(START, "answer").compile(checkpointer=saver)


def _config(thread: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread}}


async def converse(side: Side, turns: int) -> list[float]:
    """Run a new thread, and return the seconds that each turn took."""
    chance, thread, stop = random.Random(0), f"thread-{len(side.threads)}", threading.Event()
    script = [make_text(chance, _MESSAGE_CHARACTERS) for _ in range(2 * turns)]
    acknowledged = side.threads[thread] = []
    latencies: list[float] = []

    def run() -> None:
        with side.saver() as saver:
            graph = _chat(saver, script)
            # The first read connects.
            graph.get_state(_config(thread))
            while len(latencies) < turns and not stop.is_set():
                said, began = len(acknowledged), perf_counter()
                graph.invoke({"messages": [HumanMessage(script[said])]}, _config(thread))
                latencies.append(perf_counter() - began)
                acknowledged.extend(script[said : said + 2])

    try:
        await asyncio.to_thread(run)
    finally:
        stop.set()
    return latencies


def damaged_threads(side: Side) -> list[str]:
    damaged = []
    with side.saver() as saver:
        for thread, texts in side.threads.items():
            messages = _chat(saver, []).get_state(_config(thread)).values.get("messages", [])
            if [message.content for message in messages[: len(texts)]] != texts:
                damaged.append(thread)
    return damaged
