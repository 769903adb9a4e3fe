"""The messages of a checkpoint: which channel has them, and what a delta channel's writes come to."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from cellq_core import threads
from cellq_core.api.records import Node
from cellq_core.json.values import Value
from cellq_core.threads import PAIR_ROLES, REMOVE_ALL, USUAL_CHANNEL, WRITE
from cellq_core.transcript.reading import event_type_by_role
from cellq_worker.cell import costs, records
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread.values import Pieces, Unreadable, loads, payload_of

_NO_CONVERSATION = "__start__", "__end__", "__pregel_tasks"
_CHANNEL_CHARACTERS = 200


class Message(NamedTuple):
    payload: bytes
    # The piece that holds it, and whether that holds nothing else.
    piece: bytes
    is_own: bool = False
    id: str | None = None

    @property
    def digest(self) -> bytes:
        return blake2b(self.payload, digest_size=8).digest()


class Change(NamedTuple):
    """One step of `add_messages`. With no message it removes the one with that id, or with no id all."""

    id: str | None
    message: Message | None


def notice(cause: Unreadable, piece: bytes = b"") -> Message:
    return Message(encode({"role": "system", "content": str(cause)}), piece)


def _message(pieces: Pieces, value: Any, piece: bytes, is_own: bool = False) -> Message:
    message_id = value.get("id") if isinstance(value, dict) else None
    try:
        payload = payload_of(value, pieces.is_revised)
        return Message(payload, piece, is_own, message_id if isinstance(message_id, str) else None)
    except Unreadable as cause:
        return notice(cause, piece)


def item(pieces: Pieces, key: bytes) -> Message:
    try:
        return _message(pieces, pieces.value(key), key, is_own=True)
    except Unreadable as cause:
        return notice(cause, key)


def in_value(pieces: Pieces, key: bytes) -> Iterator[Message]:
    if root := pieces.list_at(key):
        return (item(pieces, each) for each in pieces.items(root))
    value = pieces.value(key)
    return (_message(pieces, each, key) for each in (value if isinstance(value, list) else []))


def _delta_channels(pieces: Pieces, checkpoint: Node) -> list[str]:
    """Raises `Unreadable` for an encrypted checkpoint."""
    metadata = loads(pieces.saved(checkpoint).metadata)
    counters = metadata.get("counters_since_delta_snapshot") if isinstance(metadata, dict) else None
    return [name for name in counters if name not in checkpoint.named] if isinstance(counters, dict) else []


def channel_of(pieces: Pieces, checkpoint: Node, last: str) -> str:
    """The usual channel, else the one that had messages `last`, else the first whose list starts with one."""
    present = [*checkpoint.named, *_delta_channels(pieces, checkpoint)]
    if found := next((name for name in (USUAL_CHANNEL, last) if name in present), ""):
        return found
    for name, key in sorted(checkpoint.named.items()):
        with suppress(Unreadable):
            if (
                name not in _NO_CONVERSATION
                and len(name) <= _CHANNEL_CHARACTERS
                and (root := pieces.list_at(key))
            ):
                first = pieces.value(next(pieces.items(root), b""))
                if (
                    isinstance(first, dict)
                    and "content" in first
                    and event_type_by_role(Value(payload_of(first, pieces.is_revised)))
                ):
                    return name
    return ""


def _changes(pieces: Pieces, key: bytes) -> Iterator[Change]:
    """What one write does."""
    root = pieces.list_at(key)
    written = [(pieces.value(each), each) for each in pieces.items(root)] if root else []
    if not root:
        value = pieces.value(key)
        if (
            isinstance(value, dict)
            and (value.keys() == {"__overwrite__"} or "value" in value)
            and "content" not in value
        ):
            yield Change(None, None)
            value = value.get("__overwrite__", value.get("value"))
        is_pair = isinstance(value, list) and len(value) == 2 and value[0] in PAIR_ROLES
        written = [(each, key) for each in (value if isinstance(value, list) and not is_pair else [value])]
    for value, piece in written:
        message = _message(pieces, value, piece, is_own=bool(root))
        if isinstance(value, dict) and value.get("type") == "remove":
            yield Change(None if message.id == REMOVE_ALL else message.id or "", None)
        else:
            yield Change(message.id, message)


def written_to(cell: CellState, pieces: Pieces, owner: bytes, channel: str) -> list[Change]:
    """What a checkpoint's writes do to a channel, in the order that LangGraph applies them."""
    found = []
    for _, _, value in records.scan(cell, records.with_prefix(WRITE + owner)):
        if (node := records.node_in(value)) and channel in node.named:
            with suppress(ValueError, RecursionError):
                write = threads.unpack_written(node.data)
                found.append(
                    (write.task_path, write.task_id, write.number, bool(write.numbers), node.named[channel])
                )
    keys = [each for *_, several, key in sorted(found) for each in (pieces.items(key) if several else [key])]
    return [change for key in keys for change in _changes(pieces, key)]


def replayed(cell: CellState, pieces: Pieces, checkpoint: Node, channel: str) -> list[Message]:
    """A delta channel's value. Its reducer is the graph's own, and is taken to work like `add_messages`."""
    lineage: dict[bytes, None] = {}
    while channel not in checkpoint.named and (key := checkpoint.parent) and key not in lineage:
        if not records.version_of(cell, key):
            break
        lineage[key], checkpoint = None, pieces.node(key)
    seed = in_value(pieces, checkpoint.named[channel]) if channel in checkpoint.named else ()
    state: dict[str | int, Message] = {each.id or number: each for number, each in enumerate(seed)}
    count = len(state)
    for owner in reversed(lineage):
        for message_id, message in written_to(cell, pieces, owner, channel):
            cell.spend(costs.ROW_READ)
            if message:
                state[message_id or (count := count + 1)] = message
            elif message_id is None:
                state.clear()
            else:
                state.pop(message_id, None)
    return list(state.values())
