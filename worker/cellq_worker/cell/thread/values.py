"""Messages out of a thread's pieces, with none of LangGraph's code.

LangGraph's serializer writes msgpack, in which an object is an extension that holds its module, its class and
its fields. Only the fields are taken, and nothing is ever imported or built from them.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from cellq_core import limits, threads
from cellq_core.api.records import Node
from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.threads import CHUNKS, ENTRY, ITEMS, POINTER, VALUE, Typed
from cellq_worker.cell import costs, records
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import shortening

_DELTA_SNAPSHOT = 7
_MOST_LEVELS = 24
_ENCRYPTED = "This thread is encrypted, so cellq cannot read its messages."
_UNKNOWN = "This thread is stored by a serializer that cellq cannot read."
_MALFORMED = "cellq cannot read this part of the thread."


class Unreadable(Exception):
    """Its text takes the place of what could not be read."""


def _extension(code: int, data: memoryview) -> Any:
    inner = _unpack(data)
    return inner[2] if code != _DELTA_SNAPSHOT and isinstance(inner, list) and len(inner) > 2 else inner


_unpack = msgspec.msgpack.Decoder(ext_hook=_extension).decode


def loads(typed: Typed) -> Any:
    kind, data = typed
    if kind not in ("msgpack", "json", "null"):
        raise Unreadable(_ENCRYPTED if "+" in kind else _UNKNOWN)
    try:
        return _unpack(data) if kind == "msgpack" else jsontext.loads(data or b"null")
    except (ValueError, TypeError, RecursionError, Refused):
        raise Unreadable(_MALFORMED) from None


def payload_of(message: Any, may_shorten: bool) -> bytes:
    """A message as JSON, without its empty fields. It may be in any form that LangChain takes for one."""
    match message:
        case str():
            message = {"type": "human", "content": message}
        case [str(role), content]:
            message = {"role": role, "content": content}
        case dict():
            message = {k: v for k, v in message.items() if k == "content" or v not in (None, {}, [])}
    try:
        payload = encode(message)
        for length in shortening.LENGTHS:
            if may_shorten and len(payload) > limits.REQUEST_BYTES:
                payload = encode(shortening.shortened(message, length))
        jsontext.check_nesting(payload)
    except (ValueError, TypeError, RecursionError, Refused):
        raise Unreadable(_MALFORMED) from None
    if len(payload) > limits.REQUEST_BYTES:
        raise Unreadable(f"This message is over {limits.REQUEST_BYTES // 2**20} MiB, and is not shown.")
    return payload


class Pieces:
    """One look at a checkpoint. Pieces can link to one another any number of times, so it has a bound."""

    def __init__(self, cell: CellState) -> None:
        self._cell = cell
        self.is_revised = bool(cell.header.thread and cell.header.thread.revised)
        self._left_bytes = 8 * (cell.header.size_bytes + limits.REQUEST_BYTES)

    def node(self, key: bytes) -> Node:
        row = records.get(self._cell, key)
        node = row and records.node_in(row[2])
        self._left_bytes -= costs.ROW_READ + len(row[2]) if row else 0
        if not node or self._left_bytes < 0:
            raise Unreadable(_MALFORMED)
        return node

    def saved(self, node: Node) -> threads.Saved:
        try:
            return threads.unpack_saved(node.data)
        except (ValueError, RecursionError):
            raise Unreadable(_MALFORMED) from None

    def list_at(self, key: bytes) -> bytes | None:
        """The root of the list with a piece for each item, if the value is one."""
        node = self.node(key)
        if node.data.startswith(POINTER) and node.links:
            return node.links[0]
        return key if node.data in (ITEMS, CHUNKS) else None

    def items(self, root: bytes, levels: int = _MOST_LEVELS) -> Iterator[bytes]:
        node = self.node(root)
        if not levels or node.data not in (ITEMS, CHUNKS):
            raise Unreadable(_MALFORMED)
        for link in node.links:
            self._left_bytes -= costs.ROW_READ
            yield from [link] if node.data == ITEMS else self.items(link, levels - 1)

    def added(self, old_root: bytes, new_root: bytes) -> list[bytes] | None:
        """The items that follow the old list's in the new one. None unless it starts with all of those."""
        # What is left of each list, from its end: a key, and whether it is an item's.
        old, new = [(old_root, False)], [(new_root, False)]
        while old:
            if not new or (old[-1] != new[-1] and old[-1][1] and new[-1][1]):
                return None
            if old[-1] == new[-1]:
                del old[-1], new[-1]
                continue
            for rest in (old, new):
                if not rest[-1][1]:
                    node = self.node(rest.pop()[0])
                    self._left_bytes -= costs.ROW_READ * len(node.links)
                    rest += ((link, node.data == ITEMS) for link in reversed(node.links))
        return [item for key, is_item in reversed(new) for item in ([key] if is_item else self.items(key))]

    def value(self, key: bytes) -> Any:
        node = self.node(key)
        if node.data.startswith(ENTRY) and node.links:
            node = self.node(node.links[0])
        if not node.data.startswith(VALUE):
            raise Unreadable(_MALFORMED)
        try:
            typed = threads.joined(node.data, [self.node(link).data for link in node.links])
        except (ValueError, IndexError, RecursionError):
            raise Unreadable(_MALFORMED) from None
        self._cell.spend(costs.BYTE_EXAMINED * len(typed[1]) // 4)
        return loads(typed)
