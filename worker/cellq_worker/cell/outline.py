"""A cell's *outline*: the little of it that a plain append needs, so that one can be answered with no file.

The usual handler runs, on a cell that has nothing but its header and description. The rows that it adds are
dropped, and are made again when the file is given the same command. A handler that reads anything else raises
`Costly`, and its command goes to the file.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import Self

import apsw
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.base import Write
from cellq_core.api.events import Append
from cellq_worker.cell import costs, registry
from cellq_worker.cell.handling import Applied, handle, result
from cellq_worker.cell.keys import UsedKeys
from cellq_worker.cell.receipts import oldest_position
from cellq_worker.cell.state import CellState, Description, Header, SqlRow, Trashed

# Each round stores the outlines that have changed. One with a longer description is not worth that.
_STORED_DESCRIPTION_BYTES = 4096
_NO_PATH = Path()


class _Fileless(CellState):
    def __init__(self, header: Header, description: Description) -> None:
        self._start(_NO_PATH, header, description)

    @property
    def db(self) -> apsw.Connection:
        raise costs.Costly

    @property
    def run(self) -> Callable[..., apsw.Cursor]:
        raise costs.Costly

    def insert_later(self, statement: str, rows: list[SqlRow], size_bytes: int) -> None:
        pass


def chores_of(cell: CellState, before: dict[str, int]) -> dict[str, int]:
    """A chore that rests on rows stays as it was `before`, since a command with no file changed none."""
    chores = dict(before)
    for name, due_ms in registry.CHORES.items():
        with suppress(costs.Costly):
            if (ms := due_ms(cell)) is None:
                chores.pop(name, None)
            else:
                chores[name] = ms
    return chores


class Outline(Struct, frozen=True, array_like=True, gc=False):
    """It never changes, so any thread may read it."""

    header: Header
    description: Description
    keys: UsedKeys
    # Background work that the cell wants, and when it is due, in ms.
    chores: dict[str, int]

    @classmethod
    def empty(cls, workspace: str, cell_id: str) -> Self:
        return cls(Header(workspace, cell_id), Description(), UsedKeys(), {})

    @staticmethod
    def unpack(packed: bytes) -> "Outline":
        return _unpack(packed)

    def pack(self) -> bytes | None:
        return _pack(self) if self.description.text_bytes <= _STORED_DESCRIPTION_BYTES else None

    @property
    def position(self) -> int:
        return self.header.position

    def cell(self, ms: int) -> CellState:
        """For reading only."""
        cell = _Fileless(self.header, self.description)
        cell.ms = ms
        return cell

    def shown(self) -> bytes:
        """`shapes.Cell` as JSON; empty for a tombstone."""
        return msgspec.json.encode(self.cell(0).shape()) if self.header.incarnation else b""

    def trashed(self) -> Iterator[tuple[Trashed, bytes]]:
        """Each cell in the trash, and its `shapes.Cell` as JSON."""
        for each in self.description.trash:
            yield each, msgspec.json.encode(_Fileless(each.header, each.description).shape())

    def apply(self, position: int, key: str, digest: bytes, op: Write) -> tuple["Outline", Applied]:
        """What the file would give for its next command, and the outline that it would then have."""
        registry.discover()
        cell = _Fileless(copy(self.header), self.description)
        cell.allowance = costs.ALLOWANCE
        cell.begin_command(position, None)
        if cell.expired or self.keys.may_hold(key):
            raise costs.Costly
        applied = handle(cell, key, digest, op)
        keeps_chores = type(op) is Append and cell.description.idle_seconds is None
        chores = self.chores if keeps_chores else chores_of(cell, self.chores)
        return Outline(cell.header, cell.description, self.keys.add(key), chores), applied


class LastAppend(Struct, frozen=True, gc=False):
    """A cell's last command, a plain append whose sender is likely to send it again, as after a takeover."""

    position: int
    key: str
    digest: bytes
    applied: Applied

    def repeat(
        self, outline: Outline, position: int, key: str, digest: bytes
    ) -> tuple[Outline, Applied] | None:
        """What the file would give from its receipt, if this is the same request."""
        cell = _Fileless(copy(outline.header), outline.description)
        cell.begin_command(position, None)
        if (
            (key, digest) != (self.key, self.digest)
            or cell.expired
            or self.position < oldest_position(cell.ms)
        ):
            return None
        return replace(outline, header=cell.header), result(cell, self.applied.body)


_pack = msgspec.msgpack.Encoder().encode
_unpack = msgspec.msgpack.Decoder(Outline).decode
