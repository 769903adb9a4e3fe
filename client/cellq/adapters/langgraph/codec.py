"""Values as trees of pieces, cut so that a value shares nearly all of them with the one before it.

- A list of messages, or of other sizeable items, has a piece for each item. These are gathered into chunks
  that end where the hash of an item says so, and chunks into chunks, up to one root. So a change anywhere in
  a list makes only a few new chunks, and equal lists get equal trees in every process.
- A dict that holds such lists is the rest of the dict, and those lists.
- Any other value is what the serializer makes of it, with each long string cut out into a piece of its own.
  So a message's text is stored once, though it comes as input, as a write and as state, with or without id.

Only LangGraph's own msgpack is known to give for a list what it gives for each item. Under any other, and
where that one falls back on pickle, a value is serialized whole. Cutting out strings changes no byte.

Messages are mutable, so identity proves nothing. But `marshal` copies plain data exactly, at a tenth of a
serializer's cost. Such a snapshot finds a message's piece without serializing it, and makes a new message
of a piece without parsing it. Snapshots never leave the process.
"""

import marshal
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.serde.types import _TranscriptRef
from langgraph.types import Send

from cellq.adapters.langgraph.pieces import Memo, Piece, Snapshot
from cellq_core import threads
from cellq_core.threads import BYTES, CHUNKS, DICT, ITEMS, POINTER, VALUE, Typed, pack

_SIZEABLE_BYTES = 64
_MOST_PIECE_BYTES = 2**20
_CHUNK_ITEMS, _MOST_CHUNK_ITEMS = 8, 64
_DICT_LEVELS, _TEXT_LEVELS, _PLAIN_LEVELS = 3, 8, 32
_MISSES = 4
_SERDE_METHODS = "dumps_typed", "loads_typed"

_MESSAGES = HumanMessage, AIMessage, SystemMessage, ToolMessage
_SCALARS = frozenset({str, int, float, bool, type(None)})

_set = object.__setattr__
_unpack_ref = msgspec.msgpack.Decoder(_TranscriptRef).decode
_unpack_indexes = msgspec.msgpack.Decoder(list[int]).decode


def _snapshot(value: Any) -> Snapshot | None:
    kind = type(value)
    if kind in _MESSAGES and not (value.__pydantic_extra__ or value.__pydantic_private__):
        value = value.__dict__
    elif kind is not dict and kind is not str:
        return None
    try:
        # Later versions write an object differently by how often it is referred to.
        return marshal.dumps((_MESSAGES.index(kind) if kind in _MESSAGES else None, value), 2)
    except ValueError:
        return None


def _is_plain(value: Any, levels: int = _PLAIN_LEVELS) -> bool:
    """Not so for bytes, since `marshal` makes bytes of anything with a buffer."""
    kind = type(value)
    if kind is dict:
        value = [*value, *value.values()]
    elif kind is not list and kind is not tuple:
        return kind in _SCALARS
    return levels > 0 and all(type(part) in _SCALARS or _is_plain(part, levels - 1) for part in value)


def _revive(snapshot: Snapshot) -> Any:
    kind, state = marshal.loads(snapshot)
    if kind is None:
        return state
    # What pydantic does to unpickle a model, which needs no validation.
    message = object.__new__(_MESSAGES[kind])
    _set(message, "__dict__", state)
    _set(message, "__pydantic_fields_set__", set(state))
    _set(message, "__pydantic_extra__", {})
    _set(message, "__pydantic_private__", None)
    return message


def _long_texts(value: Any, levels: int = _TEXT_LEVELS) -> Iterator[str]:
    if isinstance(value, BaseMessage):
        value = value.__dict__
    elif isinstance(value, Send):
        value = [value.arg]
    if levels and isinstance(value, dict | list | tuple):
        for part in list(value.values() if isinstance(value, dict) else value):
            if type(part) not in _SCALARS:
                yield from _long_texts(part, levels - 1)
            elif type(part) is str and len(part) >= threads.LONG_TEXT:
                yield part


def _works_as(serde: object, kind: type[SerializerProtocol]) -> bool:
    methods = (
        getattr(getattr(serde, name), "__func__", None) is getattr(kind, name) for name in _SERDE_METHODS
    )
    return isinstance(serde, kind) and all(methods)


def _is_piecewise(serde: Any) -> bool:
    return _works_as(serde.serde if _works_as(serde, EncryptedSerializer) else serde, JsonPlusSerializer)


def _is_text(name: Any) -> bool:
    """Only such keys are sure to come back from a serializer as many as they went in."""
    return type(name) is str and (name.isascii() or name == name.encode(errors="replace").decode())


def items_of(root: Piece) -> list[Piece]:
    return (
        list(root.links) if root.data == ITEMS else [item for link in root.links for item in items_of(link)]
    )


def ref_in(piece: Piece) -> _TranscriptRef | None:
    return _unpack_ref(piece.data[1:]) if piece.data.startswith(POINTER) else None


class _NotPiecewise(Exception):
    """A part was serialized in a way that it would not be within the whole."""


class Codec:
    def __init__(self, serde: SerializerProtocol, memo: Memo) -> None:
        self._serde, self._memo, self._is_piecewise = serde, memo, _is_piecewise(serde)

    def encode(self, value: Any) -> Piece:
        with suppress(_NotPiecewise):
            if self._is_piecewise:
                return self._cut(value, _DICT_LEVELS)
        return self._encode_whole(value, self._serde.dumps_typed(value))

    def _cut(self, value: Any, levels: int) -> Piece:
        if self._is_long_list(value):
            return self.list_of([self._encode_item(item) for item in list(value)])
        if type(value) is dict and self._holds_lists(value, levels):
            rest = dict(value)
            indexes, links = [], []
            for index, (name, part) in enumerate(rest.items()):
                if self._holds_lists(part, levels - 1):
                    indexes.append(index)
                    links.append(self._cut(part, levels - 1))
                    rest[name] = None
            return self._memo.piece(DICT + pack(indexes), [self._encode_part(rest), *links])
        return self._encode_item(value) if isinstance(value, BaseMessage) else self._encode_part(value)

    def encode_bytes(self, data: bytes) -> Piece:
        return self._memo.piece(BYTES + data)

    def decode(self, piece: Piece) -> Any:
        """A new value each time, which the caller may change."""
        kind = piece.data[:1]
        if kind == ITEMS:
            return [self.decode_item(link) for link in piece.links]
        if kind == CHUNKS:
            return [item for link in piece.links for item in self.decode(link)]
        if kind == DICT:
            value = self.decode(piece.links[0])
            names = list(value)
            for index, link in zip(_unpack_indexes(piece.data[1:]), piece.links[1:], strict=True):
                value[names[index]] = self.decode(link)
            return value
        if kind == POINTER:
            return ref_in(piece)
        return self._serde.loads_typed(threads.joined(piece.data, [link.data for link in piece.links]))

    def _is_long_list(self, value: Any) -> bool:
        """Whether its items are worth a record each, going by those at its ends."""
        if type(value) is not list:
            return False
        return any(
            isinstance(item, BaseMessage) or len(self._serde.dumps_typed(item)[1]) >= _SIZEABLE_BYTES
            for item in value[:1] + value[-2:]
            if type(item) is str or type(item) not in _SCALARS
        )

    def _holds_lists(self, value: Any, levels: int) -> bool:
        if type(value) is not dict:
            return self._is_long_list(value)
        parts = list(value.items()) if levels > 0 else []
        return all(_is_text(name) for name, _ in parts) and any(
            self._holds_lists(part, levels - 1) for _, part in parts
        )

    def list_of(self, items: list[Piece]) -> Piece:
        level, kind = items, ITEMS
        while True:
            chunks, start = [], 0
            for end, piece in enumerate(level, 1):
                size = end - start
                if size == _MOST_CHUNK_ITEMS or (size > 1 and not piece.key[-1] % _CHUNK_ITEMS):
                    chunks.append(self._memo.piece(kind, level[start:end]))
                    start = end
            if start < len(level) or not chunks:
                chunks.append(self._memo.piece(kind, level[start:]))
            if len(chunks) == 1:
                return chunks[0]
            level, kind = chunks, CHUNKS

    def _encode_item(self, value: Any) -> Piece:
        snapshot = _snapshot(value)
        if snapshot is None:
            return self._encode_part(value)
        if piece := self._memo.by_snapshot.get(snapshot):
            return piece
        if not _is_plain(marshal.loads(snapshot)[1]):
            return self._encode_part(value)
        # The graph runs on meanwhile, and may change the value, so it is the snapshot that is serialized.
        piece = self._encode_part(_revive(snapshot))
        self._memo.note_snapshot(snapshot, piece)
        return piece

    def decode_item(self, piece: Piece) -> Any:
        if piece.snapshot:
            return _revive(piece.snapshot)
        value = self.decode(piece)
        # A dict may stand in for an object that this serializer would not build, and another would.
        snapshot = _snapshot(value) if self._is_piecewise and isinstance(value, BaseMessage) else None
        if snapshot and _is_plain(marshal.loads(snapshot)[1]):
            piece.snapshot = snapshot
            self._memo.note_snapshot(snapshot, piece)
        return value

    def _encode_part(self, value: Any) -> Piece:
        typed = self._serde.dumps_typed(value)
        if typed[0].partition("+")[0] not in ("msgpack", "null") and type(value) is not bytes:
            raise _NotPiecewise
        return self._encode_whole(value, typed)

    def _encode_whole(self, value: Any, typed: Typed) -> Piece:
        type_name, data = typed[0], bytes(typed[1])
        literals, links = [b""], []

        def cut_out(part: bytes) -> None:
            for start in range(0, len(part), _MOST_PIECE_BYTES):
                links.append(self.encode_bytes(part[start : start + _MOST_PIECE_BYTES]))
                literals.append(b"")

        def keep(part: bytes) -> None:
            if sum_bytes + len(part) > _MOST_PIECE_BYTES:
                cut_out(part)
            else:
                literals[-1] = part

        at = misses = sum_bytes = 0
        for text in _long_texts(value):
            part = text.encode(errors="replace")
            # The pieces are joined again byte for byte, so a wrong guess costs space and no more. In
            # ciphertext every guess is wrong.
            if (found := data.find(part, at)) >= 0:
                keep(data[at:found])
                sum_bytes += len(literals[-1])
                cut_out(part)
                at = found + len(part)
            elif (misses := misses + 1) == _MISSES:
                break
        keep(data[at:])
        return self._memo.piece(VALUE + pack((type_name, literals)), links)
