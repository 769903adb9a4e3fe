"""Which function handles which command. Every module of `handlers` is imported, and registers its own.

A write handler is a plain function of a cell and a command, so one handler can run others through `write`.
It refuses by raising `Refused`, and all it did is undone. Refusals are kept in receipts and outlive the
cell, so their messages hold none of a user's text.

A handler may be tried on the worker's loop, under an allowance (see `costs`). A writer that is not `metered`
is taken to go over its whole file. A reader pays for whatever it passes over without adding to its result.
"""

import pkgutil
from collections.abc import Callable, Iterator
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from msgspec import Struct

from cellq_core.api.adoption import NotAdopted
from cellq_core.api.base import Read, Write
from cellq_worker.cell.state import CellState, Header

W = TypeVar("W", bound=Write)
R = TypeVar("R", bound=Read)
Result = bytes | Iterator[bytes]


class Answer(Struct, gc=False):
    """A write's result, and what its receipt keeps of it."""

    body: bytes
    # With a `form`, the receipt keeps `memo` in place of the body, and that form's function in `repeats`
    # renders the body again.
    form: str | None = None
    memo: bytes = b""
    # If what the receipt keeps has a user's bytes in it: what takes its place when the cell is deleted.
    erased: bytes | None = None
    # Long values that the memo leaves out, by field, for `quotes` to keep.
    quotes: dict[str, bytes] | None = None


class Writer(Struct):
    handle: Callable[[CellState, Any], Answer]
    checks_first: bool
    metered: bool


class Reader(Struct):
    handle: Callable[[CellState, Any], Result]
    needs_cell: bool
    scans: Callable[[Header, Any], int] | None
    shows_thread: bool


# Takes the cell, the repeated command if it is at hand, and the position and memo of the first.
Repeater = Callable[[CellState, Any, int, bytes], bytes]

WRITERS: dict[type[Write], Writer] = {}
READERS: dict[type[Read], Reader] = {}
REPEATERS: dict[str, Repeater] = {}
CHORES: dict[str, Callable[[CellState], int | None]] = {}


def writes(
    kind: type[W], *, checks_first: bool = False, metered: bool = False
) -> Callable[[Callable[[CellState, W], Answer]], Callable[[CellState, W], Answer]]:
    """A handler that `checks_first` neither refuses nor pays after it has changed something, and so needs no
    savepoint. One that is `metered` pays for all work beyond one pass over its command.
    """

    def register(handle: Callable[[CellState, W], Answer]) -> Callable[[CellState, W], Answer]:
        WRITERS[kind] = Writer(handle, checks_first, metered)
        return handle

    return register


def reads(
    kind: type[R],
    *,
    needs_cell: bool = True,
    scans: Callable[[Header, R], int] | None = None,
    shows_thread: bool = False,
) -> Callable[[Callable[[CellState, R], Result]], Callable[[CellState, R], Result]]:
    """`scans` estimates how many entries the read may pass over with little or nothing to show for them.

    One that `shows_thread` would give too little of a thread that has not been adopted.
    """

    def register(handle: Callable[[CellState, R], Result]) -> Callable[[CellState, R], Result]:
        READERS[kind] = Reader(handle, needs_cell, scans, shows_thread)
        return handle

    return register


def repeats(form: str) -> Callable[[Repeater], Repeater]:
    return lambda render: REPEATERS.setdefault(form, render)


def chore(name: str) -> Callable[[Callable[[CellState], int | None]], Callable[[CellState], int | None]]:
    """Registers background work. The function says when it is due, in ms, or None.

    No append changes that, except in a cell with an idle time.
    """
    return lambda due_ms: CHORES.setdefault(name, due_ms)


@cache
def discover() -> None:
    package = import_module("cellq_worker.cell.handlers")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        # These register nothing, and load numpy.
        if not module.name.endswith(".scoring"):
            import_module(module.name)


def write(cell: CellState, op: Write) -> Answer:
    writer = WRITERS[type(op)]
    if not writer.metered:
        cell.spend_on_file()
    return writer.handle(cell, op)


def read(cell: CellState, op: Read, now_ms: int) -> Result:
    cell.ms = now_ms
    reader = READERS[type(op)]
    if reader.needs_cell:
        cell.require()
    if reader.shows_thread and cell.awaits_adoption and cell.exists:
        raise NotAdopted("The thread has not been made readable yet; read it again.")
    return reader.handle(cell, op)
