"""A whole small service: a web handler stores a user's message, and a pool of LangGraph agents answers.

Start `cellq up`, then run `python examples/chat_service.py`. It starts the handler and two agents, sends a
message, and kills the agent that is answering it. It needs the `langgraph` extra.
"""

import os
import subprocess
import sys
import threading
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.runnables import RunnableConfig
from langgraph.graph import MessagesState, StateGraph

from cellq import Client, NewEvent
from cellq.adapters.langgraph import CellqSaver

client = Client()
saver = CellqSaver(client)


class Handler(BaseHTTPRequestHandler):
    """`POST /THREAD` with a message. It takes no lock, so it gets in while an agent works."""

    def do_POST(self) -> None:
        thread, text = self.path[1:], self.rfile.read(int(self.headers["Content-Length"])).decode()
        client.cell(saver.cell_id(thread)).append("inbox", {"thread": thread, "text": text}, wake="chat")
        self.send_response(202)
        self.end_headers()


def look_up(state: MessagesState) -> dict[str, Any]:
    return {"messages": [AIMessage("I found your order.")]}


def refund(state: MessagesState, config: RunnableConfig) -> dict[str, Any]:
    """A crash can make this run twice, so the payment has a key that is the same both times."""
    request = next(message for message in reversed(state["messages"]) if message.type == "human")
    # This cell stands in for a payment service that takes idempotency keys.
    payments = client.cell(f"payments/{config['configurable']['thread_id']}")
    payments.append_batch([NewEvent("refund", {"amount": 20}, key=request.id), NewEvent("try", os.getpid())])
    time.sleep(1)
    return {"messages": [AIMessage("You have been refunded.")]}


def agent(queue: str) -> None:
    graph = (
        StateGraph(MessagesState).add_sequence([look_up, refund]).set_entry_point("look_up").compile(saver)
    )
    for job in client.work(queue, ttl_seconds=3, wait_seconds=60):
        try:
            with job as cell:
                answer(graph, cell.events(event_type="inbox"))
        except Exception as error:
            print(f"{job} failed, and will be delivered again: {error!r}")


def answer(graph: Any, inbox: list[Any]) -> None:
    thread = {"configurable": {"thread_id": inbox[0].payload["thread"]}}
    if graph.get_state(thread).next:
        graph.invoke(None, thread, durability="sync")  # Finish what a crashed agent began.
    seen = {message.id for message in graph.get_state(thread).values.get("messages", [])}
    for event in inbox:
        if event.id not in seen:
            graph.invoke(
                {"messages": [HumanMessage(event.payload["text"], id=event.id)]}, thread, durability="sync"
            )


def demonstrate(port: int, agents: dict[int, "subprocess.Popen[bytes]"]) -> None:
    thread = f"order-{uuid4()}"
    web = HTTPConnection("127.0.0.1", port)
    web.request("POST", f"/{thread}", "Please refund my order.")
    web.getresponse().read()
    cell, payments = client.cell(saver.cell_id(thread)), client.cell(f"payments/{thread}")
    with payments.stream(0) as events:
        agents[next(event.payload for event in events if event.event_type == "try")].kill()
    print("Killed the agent in the middle of its refund.")
    with cell.stream(0) as events:
        next(event for event in events if "refunded" in str(event.payload))
    print("Conversation:", " / ".join(message["content"] for message in cell.context()))
    tries, refunds = (len(payments.events(event_type=kind)) for kind in ("try", "refund"))
    print(f"The tool ran {tries} times, and paid {refunds}.")


def main() -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        pool = [subprocess.Popen([sys.executable, __file__, "chat"]) for _ in range(2)]
        try:
            demonstrate(server.server_port, {process.pid: process for process in pool})
        finally:
            for process in pool:
                process.kill()
                process.wait()
            server.shutdown()


if __name__ == "__main__":
    agent(sys.argv[1]) if sys.argv[1:] else main()
