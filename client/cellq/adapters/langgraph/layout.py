"""A thread's records, beside its pieces.

| Key                                    | Node                                                        |
|----------------------------------------|-------------------------------------------------------------|
| CHECKPOINT, namespace, id              | `Saved`; a named link for each channel; its parent          |
| WRITE, a checkpoint's key, task, index | the task's id and path; one named link, to the value        |
| DIGEST, a checkpoint's key             | what delta channels need of its ancestors, once they are gone |

A digest stands as its checkpoint's parent, with the channels' last stored values and the writes since.
"""

from typing import NamedTuple

import msgspec
from msgspec import Struct

from cellq.adapters.langgraph.pieces import pack, unpack_node
from cellq_core.api.records import Node, PutRecord, Record

CHECKPOINT, WRITE, DIGEST = b"c", b"w", b"d"

# What a serializer makes of a value.
Typed = tuple[str, bytes]


class Saved(Struct, array_like=True, gc=False):
    parent_id: str | None
    # Without its channels' values.
    checkpoint: Typed
    metadata: Typed


class Write(NamedTuple):
    """These sort as LangGraph applies them."""

    task_path: str
    task_id: str
    number: int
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
        return _unpack_saved(self.node.data)

    @property
    def address(self) -> tuple[str, str]:
        """The namespace and the id."""
        return address_in(self.key)


_unpack_saved = msgspec.msgpack.Decoder(Saved).decode
_unpack_task = msgspec.msgpack.Decoder(tuple[str, str, int]).decode


def _part(text: str) -> bytes:
    """Parts keep the order of their texts, and none is the start of another."""
    return text.encode(errors="surrogatepass").replace(b"\0", b"\0\1") + b"\0\0"


def namespace_key(namespace: str) -> bytes:
    return CHECKPOINT + _part(namespace)


def checkpoint_key(namespace: str, checkpoint_id: str) -> bytes:
    return namespace_key(namespace) + _part(checkpoint_id)


def address_in(key: bytes) -> tuple[str, str]:
    parts = key.removeprefix(CHECKPOINT).split(b"\0\0", 2)
    namespace, checkpoint_id, _ = (p.replace(b"\0\1", b"\0").decode(errors="surrogatepass") for p in parts)
    return namespace, checkpoint_id


def write_key(owner: bytes, write: Write) -> bytes:
    return WRITE + owner + _part(write.task_id) + write.number.to_bytes(4, signed=True)


def put_write(owner: bytes, write: Write) -> PutRecord:
    """A task's errors and interrupts, numbered below 0, replace its earlier ones. Its results never do."""
    node = Node(pack(write[:3]), named={write.channel: write.piece_key})
    return PutRecord(write_key(owner, write), pack(node), if_absent=write.number >= 0, linked=True)


def gather(records: list[Record]) -> list[Stored]:
    """Checkpoints, from a page in which each is followed by its writes."""
    found: list[Stored] = []
    for record in records:
        node = unpack_node(record.value)
        if record.key.startswith(WRITE):
            ((channel, piece_key),) = node.named.items()
            found[-1].writes.append(Write(*_unpack_task(node.data), channel, piece_key))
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
