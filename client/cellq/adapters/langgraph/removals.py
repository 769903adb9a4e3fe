"""Taking the text of removed messages out of a delta channel's history.

The channel's value is its seed and its writes, put through a reducer that a saver never sees. So nothing is
left out or moved: a message that a later `RemoveMessage` names stays in its place, with its id and type, and
is only emptied. The same goes for one that a later message replaces, in the channel `messages`. What is
emptied goes for good at the channel's next snapshot.
"""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import BaseMessage, BaseMessageChunk
from langgraph.checkpoint.serde.types import _DeltaSnapshot

from cellq.adapters.langgraph.codec import Codec, items_of
from cellq.adapters.langgraph.pieces import Piece
from cellq_core.threads import CHUNKS, ITEMS, PAIR_ROLES, REMOVE_ALL, USUAL_CHANNEL

# What an emptied message keeps: its id, and what its class cannot be made without.
_KEPT = "id", "type", "role", "tool_call_id"


def _fields(value: Any) -> dict[str, Any] | None:
    """Those of a message, in either of its forms that has an id."""
    if isinstance(value, BaseMessage):
        return value.__dict__
    is_message = isinstance(value, dict) and ("role" in value or "type" in value)
    return value if is_message and ("content" in value or value.get("type") == "remove") else None


def _messages(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _messages(item)
    elif fields := _fields(value):
        yield fields


def _emptied(message: Any, fields: dict[str, Any]) -> Any:
    kept = {name: fields[name] for name in _KEPT if name in fields} | {"content": ""}
    if isinstance(message, dict):
        return kept
    required = {name: fields[name] for name, each in type(message).model_fields.items() if each.is_required()}
    return type(message)(**required | kept)


class _Eraser:
    """It is given the history from its end. Each method returns what it was given if that needs no change."""

    def __init__(self, codec: Codec, replaces: bool) -> None:
        self._codec, self._replaces = codec, replaces
        self._is_cleared = False
        self._removed: set[str] = set()
        self._latest: dict[str, Any] = {}

    def piece(self, piece: Piece) -> Piece:
        if piece.data in (ITEMS, CHUNKS):
            old = items_of(piece)
            new = [self.piece(item) for item in reversed(old)][::-1]
            return piece if new == old else self._codec.list_of(new)
        value = self._codec.decode_item(piece)
        return piece if (changed := self._value(value)) is value else self._codec.encode(changed)

    def _value(self, value: Any) -> Any:
        if isinstance(value, _DeltaSnapshot):
            return value if (inner := self._value(value.value)) is value.value else _DeltaSnapshot(inner)
        if isinstance(value, list):
            is_pair = len(value) == 2 and value[0] in PAIR_ROLES
            new = [self._value(item) for item in reversed(value[is_pair:])][::-1]
            is_same = all(a is b for a, b in zip(new, value[is_pair:], strict=True))
            return value if is_same else [*value[:is_pair], *new]
        if isinstance(value, str) and value and self._is_cleared:
            return ""
        fields = _fields(value)
        if fields and self._has_left(value, fields) and (emptied := _emptied(value, fields)) != value:
            return emptied
        return value

    def _has_left(self, message: Any, fields: dict[str, Any]) -> bool:
        message_id = fields.get("id")
        if not isinstance(message_id, str):
            return self._is_cleared
        if fields.get("type") == "remove":
            self._removed.add(message_id)
            self._is_cleared |= message_id == REMOVE_ALL
            return False
        latest = self._latest.setdefault(message_id, message)
        is_replaced = self._replaces and not isinstance(latest, BaseMessageChunk) and latest != message
        return self._is_cleared or message_id in self._removed or is_replaced


def _keeps_everything(codec: Codec, seed: Piece) -> bool:
    """Whether the channel's last stored value shows that its reducer neither removes nor replaces."""
    messages = list(_messages(codec.decode(seed)))
    ids = [each["id"] for each in messages if isinstance(each.get("id"), str)]
    return len(set(ids)) < len(ids) or any(each.get("type") == "remove" for each in messages)


def erased(
    codec: Codec, channel: str, seed: Piece | None, writes: list[Piece]
) -> tuple[Piece | None, list[Piece]]:
    """The seed and the writes, oldest first, without the text of any message that has left the channel."""
    if seed and _keeps_everything(codec, seed):
        return seed, writes
    eraser = _Eraser(codec, replaces=channel == USUAL_CHANNEL)
    writes = [eraser.piece(write) for write in reversed(writes)][::-1]
    return seed and eraser.piece(seed), writes
