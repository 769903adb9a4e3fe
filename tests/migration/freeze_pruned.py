"""Freezes threads as 0.2.0 left them: `python PATH/freeze_pruned.py FOLDER`, from a checkout of 0.2.0.

The folder gets a snapshot, and an export of each thread. Never write it again: users have data like it.
"""

import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, "")

from langchain_core.messages import HumanMessage, RemoveMessage

from cellq import Client, ops
from cellq.adapters.langgraph import CellqSaver
from tests.integration.adapters.graphs import chat, on
from tests.support.stack import Stack


def fill(client, saver, thread):
    graph, cell = (
        chat(saver, state="delta" if thread == "delta" else "list"),
        client.cell(saver.cell_id(thread)),
    )
    for text in ("one", "two"):
        graph.invoke({"messages": [HumanMessage(f"<{text}>", id=text)]}, on(thread))
    if thread == "records":
        for value in (b"draft", b"signed"):
            cell.commit([ops.put_record(b"contract.pdf", value)])
    if thread in ("restored", "records"):
        cell.restore(sequence=2)
    else:
        cell.checkpoint()
    graph.invoke({"messages": [HumanMessage("<three>", id="three")]}, on(thread))
    if thread == "delta":
        graph.update_state(on(thread), {"messages": [RemoveMessage("three")]})
    # 0.2.0 cannot prune a thread that has such a record.
    if thread != "records":
        saver.prune([thread])
    return cell.export()


def freeze(folder):
    folder.mkdir()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Stack(Path(scratch, "data"), CELLQ_SHARDS="1") as stack,
        Client(stack.url) as client,
    ):
        for thread in ("checkpointed", "restored", "delta", "records"):
            (folder / f"{thread}.json").write_text(
                json.dumps(fill(client, CellqSaver(client), thread)) + "\n"
            )
        stack.cli("snapshot", "create", str(folder / "snapshot")).check_returncode()


if __name__ == "__main__":
    freeze(Path(sys.argv[1]).absolute())
