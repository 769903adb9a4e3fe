"""One of everything that users can store, and a way to see all of it again."""

import asyncio
import io
import json
from contextlib import suppress

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph

from cellq import LockLost, NewEvent, ops
from cellq.adapters.claude import CellqSessionStore
from cellq.adapters.langgraph import CellqSaver, CellqStore
from cellq.adapters.openai_agents import CellqSession
from tests.support.programs import wait_until

PARTS = "replicated", "queued"


def graph(saver):
    builder = StateGraph(MessagesState).add_node("reply", lambda _: {"messages": [AIMessage("Hello")]})
    return builder.add_edge(START, "reply").compile(checkpointer=saver)


def thread(part):
    return {"configurable": {"thread_id": part}}


def transcript(part):
    return {"project_key": "project", "session_id": part}


def fill(client, part):
    cell = client.create(f"{part}/会话", name="Name", metadata={"b": 1, "a": 2}, caller_id="caller")
    cell.append("user_message", {"content": "a\0b \udc88", "big": 2**64}, turn_id="turn", key="first")
    cell.set("plan", ["look", "fix"])
    cell.set("gone", 1)
    cell.unset("gone")
    checkpoint = cell.checkpoint("before")
    cell.append_batch([NewEvent("agent_message", {"content": "Abandoned"}), NewEvent("note", "secret")])
    cell.redact(sequences=[3])
    cell.restore(checkpoint_id=checkpoint.id)
    cell.append("compaction", {"summary": "So far"})
    cell.commit([ops.append("note", 1.0), ops.put_record(b"\0key", b"\xffvalue")])
    cell.update(name="Renamed")
    cell.wake("frozen")
    cell.wake("frozen", delay_seconds=3 * 10**9)
    child = cell.fork(f"{part}/child")
    child.close("failure")
    child.reopen()
    document = io.BytesIO()
    cell.export_to(document)
    document.seek(0)
    client.import_cell(document, f"{part}/imported")
    client.create(f"{part}/deleted", idle_seconds=3 * 10**9).delete()

    # Branches that are written in turn get tails, and long metadata is quoted by its receipts.
    turns = client.create(f"{part}/turns", metadata={"long": "x" * 5000})
    heads = [turns.append("note", "root").sequence] * 2
    for turn in range(80):
        heads[turn % 2] = turns.append("system_message", turn, parent_sequence=heads[turn % 2]).sequence
        turns.set("turn", turn)

    memory = client.memory("agent")
    edited, forgotten = (memory.remember(f"{part} {text}", tags=["tag"]) for text in ("edit", "forget"))
    branch = memory.create_branch(part)
    memory.on(branch).update(edited, f"{part} prefers dark mode")
    memory.forget(forgotten)
    memory.merge(branch)
    memory.delete_branch(memory.create_branch("deleted"))
    with memory.transaction() as transaction:
        transaction.remember(f"{part} was staged")
    cell.close("success", summary=f"{part} is done")
    wait_until(lambda: memory.memories(session_id=cell.id, caller_id="caller"), "the summary's memory")

    graph(CellqSaver(client)).invoke({"messages": [("user", "Hi")]}, thread(part))
    CellqStore(client, caller_id="caller").put(("users", part), "seat", {"text": "Window"})
    asyncio.run(CellqSession(part, client).add_items([{"role": "user", "content": "Hi"}]))
    asyncio.run(CellqSessionStore(client).append(transcript(part), [{"type": "user", "uuid": "u1"}]))


def fill_with_format_3(client, part):
    """Commands and contents that no earlier format has."""
    locked = client.cell(f"{part}/preempted")
    locked.append_batch([NewEvent("note", "kept"), NewEvent("note", "rewound")])
    with suppress(LockLost), locked.lock():
        locked.restore(sequence=1, preempt=True)
    locked.cancel_wake(locked.wake("cancelled", create=False).id)

    twice = client.cell(f"{part}/twice")
    for text in ("first", "second"):
        twice.append_batch([NewEvent("note", text), NewEvent("note", "secret")])
        twice.delete()
    twice.redact(sequences=[2])
    twice.append("note", "third")
    twice.undelete(deleted_at=client.trash(id_prefix=twice.id)[0].deleted_at, replace=True)

    client.cell(f"{part}/erased").append("note", "hers")
    client.cell(f"{part}/erased").fork(f"{part}/erased-fork")
    client.cell(f"{part}/erased").update(caller_id=f"{part}-erased")
    client.delete_caller(f"{part}-erased")

    memory = client.memory("agent")
    edited = memory.recall(memory.remember(f"{part} has a version"))
    memory.update(edited.id, f"{part} had a version", expected_version=edited.version)

    saver = CellqSaver(client)
    for text in ("One", "Two"):
        graph(saver).invoke({"messages": [("user", text)]}, thread(f"{part}-pruned"))
    saver.prune([f"{part}-pruned"])


def carry(client):
    """Commands that stay in the catalog: above a replica, and in cells that have none."""
    client.cell("replicated/turns").append("note", "above the replica", key="carried")
    for number in range(3):
        client.cell("carried/plain").append("note", number, key=f"carried-{number}")
    cell = client.create("carried/mixed", metadata={"a": 1})
    cell.append_batch([NewEvent("note", "secret"), NewEvent("note", "stays")])
    cell.set("plan", ["look"])
    cell.checkpoint("carried")
    cell.redact(sequences=[1])


def observe(client):
    memory, saver = client.memory("agent"), CellqSaver(client)

    def export(cell):
        document = io.BytesIO()
        client.cell(cell.id).export_to(document)
        return json.loads(document.getvalue())

    def memories(branch):
        found = memory.on(branch).search("dark mode", semantic=False, caller_id="*")
        listed = memory.on(branch).memories(caller_id="*")
        return [[[each.id, each.content, each.tags] for each in some] for some in (found, listed)]

    def history(part):
        states = graph(saver).get_state_history(thread(part))
        return [[message.content for message in state.values["messages"]] for state in states]

    return {
        "cells": {cell.id: export(cell) for cell in client.list_cells(kind="*")},
        "memories": {branch.name: memories(branch) for branch in memory.branches()},
        "threads": [history(part) for part in PARTS],
        "store": [[list(item.namespace), item.value] for item in CellqStore(client).search(("users",))],
        "sessions": [asyncio.run(CellqSession(part, client).get_items()) for part in PARTS],
        "transcripts": [asyncio.run(CellqSessionStore(client).load(transcript(part))) for part in PARTS],
    }
