"""A LangGraph chat whose model answers at once, so that a turn costs only the graph and its checkpoints."""

import asyncio
import random
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, Protocol

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, MessagesState, StateGraph

from cellq_ops.bench.load import for_each, timed
from cellq_ops.bench.workload import make_text

_MESSAGE_CHARACTERS = 1000
_READERS = 8


class Threaded(Protocol):
    """A side of the comparison."""

    # The messages that each thread has acknowledged.
    threads: dict[str, list[str]]

    def saver(self) -> AbstractContextManager[Any]: ...


def _graph(saver: Any, answer: Callable[..., Any]) -> Any:
    builder = StateGraph(MessagesState).add_node("answer", answer).add_edge(START, "answer")
    return builder.compile(checkpointer=saver)


def _answer(script: list[str], state: MessagesState) -> dict[str, list[AIMessage]]:
    return {"messages": [AIMessage(script[len(state["messages"])])]}


def _script(seed: int, turns: int) -> list[str]:
    chance = random.Random(seed)
    return [make_text(chance, _MESSAGE_CHARACTERS) for _ in range(2 * turns)]


def _config(thread: str) -> dict[str, Any]:
    return {"configurable": {"thread_id": thread}}


async def converse(side: Threaded, turns: int) -> list[float]:
    """Run a new thread, and return the seconds that each turn took."""
    script, thread, stop = _script(0, turns), f"thread-{len(side.threads)}", threading.Event()
    acknowledged = side.threads[thread] = []
    latencies: list[float] = []

    def run() -> None:
        with side.saver() as saver:
            graph = _graph(saver, lambda state: _answer(script, state))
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


class Crowd:
    """New threads that take turns on one saver."""

    def __init__(self, side: Threaded, saver: Any, threads: int, turns: int) -> None:
        first = len(side.threads)
        self._scripts = {f"thread-{n}": _script(n, turns) for n in range(first, first + threads)}
        self._side, self._turns, self._graph = side, turns, _graph(saver, self._answer)
        side.threads.update({thread: [] for thread in self._scripts})

    async def _answer(self, state: MessagesState, config: RunnableConfig) -> dict[str, list[AIMessage]]:
        return _answer(self._scripts[config["configurable"]["thread_id"]], state)

    async def connect(self) -> None:
        await self._graph.aget_state(_config(next(iter(self._scripts))))

    async def converse(self, at_once: int) -> list[float]:
        """Give each thread a turn, again and again. Returns the seconds that each turn took."""
        speaking = {thread: asyncio.Lock() for thread in self._scripts}
        latencies: list[float] = []

        async def take_turn(thread: str) -> None:
            async with speaking[thread]:
                acknowledged = self._side.threads[thread]
                texts = self._scripts[thread][len(acknowledged) :][:2]
                turn = self._graph.ainvoke({"messages": [HumanMessage(texts[0])]}, _config(thread))
                latencies.append(await timed(turn))
                acknowledged.extend(texts)

        await for_each([*self._scripts] * self._turns, take_turn, at_once)
        return latencies


def damaged_threads(side: Threaded) -> list[str]:
    with side.saver() as saver, ThreadPoolExecutor(_READERS) as readers:
        graph = _graph(saver, lambda state: {})

        def is_whole(thread: str) -> bool:
            texts, messages = (
                side.threads[thread],
                graph.get_state(_config(thread)).values.get("messages", []),
            )
            return [message.content for message in messages[: len(texts)]] == texts

        verdicts = zip(side.threads, readers.map(is_whole, side.threads), strict=True)
        return [thread for thread, whole in verdicts if not whole]
