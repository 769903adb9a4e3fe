"""A thread's checkpoints and writes, from and to records. `cellq_core.threads` has their keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from cellq.adapters.langgraph.pieces import unpack_node
from cellq_core import threads
from cellq_core.api.records import Node, PutRecord, Record
from cellq_core.threads import WRITE, Saved, Written, pack


class Write(NamedTuple):
    """A `Written`, with its channel and its value. These sort as LangGraph applies them."""

    task_path: str
    task_id: str
    number: int
    numbers: list[int]
    channel: str
    piece_key: bytes


class Stored(NamedTuple):
    """A checkpoint or a digest, with its writes in order."""

    key: bytes
    version: int
    node: Node
    writes: list[Write]

    @property
    def saved(self) -> Saved:
        return threads.unpack_saved(self.node.data)

    @property
    def address(self) -> tuple[str, str]:
        """The namespace and the id."""
        return threads.address_in(self.key)


def write_key(owner: bytes, write: Write) -> bytes:
    return WRITE + owner + threads.key_part(write.task_id) + write.number.to_bytes(4, signed=True)


def put_write(owner: bytes, write: Write) -> PutRecord:
    """A task's errors and interrupts, numbered below 0, replace its earlier ones. Its results never do."""
    node = Node(pack(Written(*write[:4])), named={write.channel: write.piece_key})
    return PutRecord(write_key(owner, write), pack(node), if_absent=write.number >= 0, linked=True)


def enclosing(metadata: Mapping[str, Any]) -> dict[str, str]:
    """By namespace, the id of the checkpoint that each graph around a subgraph's checkpoint was at."""
    parents = metadata.get("parents")
    pairs = parents.items() if isinstance(parents, dict) else ()
    return {name: each for name, each in pairs if isinstance(name, str) and isinstance(each, str)}


def gather(records: list[Record]) -> list[Stored]:
    """Checkpoints, from a page in which each is followed by its writes."""
    found: list[Stored] = []
    for record in records:
        node = unpack_node(record.value)
        if record.key.startswith(WRITE):
            ((channel, piece_key),), about = node.named.items(), threads.unpack_written(node.data)
            found[-1].writes.append(
                Write(about.task_path, about.task_id, about.number, about.numbers, channel, piece_key)
            )
        else:
            found.append(Stored(record.key, record.version, node, []))
    for stored in found:
        stored.writes.sort()
    return found


def history_in(ancestors: list[Stored], channels: list[str]) -> tuple[dict[str, bytes], list[Write]]:
    """From a lineage, nearest first: each channel's last stored value, and the writes since, oldest first."""
    seeds: dict[str, bytes] = {}
    for ancestor in reversed(ancestors):
        seeds |= {name: key for name, key in ancestor.node.named.items() if name in channels}
    return seeds, [write for ancestor in reversed(ancestors) for write in ancestor.writes]
