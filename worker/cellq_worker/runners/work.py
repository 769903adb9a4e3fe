"""Applying logged commands to a file or an outline: one as a quick try, or several in a runner."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from cellq_core.api import op_decoder
from cellq_core.api.base import Write
from cellq_core.api.seeds import SeededWrite
from cellq_core.redis.wire import COMMAND_VERSION, Envelope, decode_envelope
from cellq_worker.cell import Applied, CellFile, Costly, Outline
from cellq_worker.cell.costs import QUICK_MESSAGE_BYTES
from cellq_worker.protocol.ledger import Command

T = TypeVar("T")

# Streams read events that are larger than this together, and are only told of them.
LIVE_BYTES = 64 * 2**10
_RESULTS_BYTES = 2**20
_decode_op = op_decoder().decode


class UnknownCommand(Exception):
    def __str__(self) -> str:
        return "a command is newer than this worker: upgrade cellq"


def write_in(envelope: Envelope) -> Write:
    try:
        op = _decode_op(envelope.op)
    except msgspec.DecodeError:
        raise UnknownCommand from None
    if envelope.version > COMMAND_VERSION or not isinstance(op, Write):
        raise UnknownCommand
    return op


def _quick_write_in(envelope: Envelope) -> Write:
    if len(envelope.op) > QUICK_MESSAGE_BYTES or isinstance(op := write_in(envelope), SeededWrite):
        raise Costly
    return op


def apply_quickly(file: CellFile, position: int, envelope: Envelope) -> Applied:
    """Raises `Costly`, with nothing changed, for a command that may take long or need much memory."""
    return file.apply(position, envelope.key, envelope.digest, _quick_write_in(envelope), None, True)


def apply_to_outline(outline: Outline, position: int, envelope: Envelope) -> tuple[Outline, Applied]:
    """Raises `Costly` for a command that needs the file."""
    return outline.apply(position, envelope.key, envelope.digest, _quick_write_in(envelope))


def apply_some_to_outline(outline: Outline, commands: list[Command]) -> tuple[Outline, list[Applied]]:
    """Apply the first commands, as far as they need no file."""
    results: list[Applied] = []
    with suppress(Costly, UnknownCommand):
        for position, message in commands:
            outline, applied = apply_to_outline(outline, position, decode_envelope(message))
            results.append(applied)
    return outline, results


def apply_costly(
    path: Path, position: int, message: bytes, seed: Path | None
) -> Generator[bytes, None, Applied]:
    """Apply one command and commit it. Its result is yielded, and left out of what is returned."""
    envelope = decode_envelope(message)
    with closing(CellFile(path, envelope.workspace, envelope.cell)) as file:
        applied = file.apply(position, envelope.key, envelope.digest, write_in(envelope), seed)
        file.commit()
    if sum(len(data) for _, _, data in applied.events) > LIVE_BYTES:
        applied.events = ()
    if not applied.code:
        yield applied.body
        applied.body = b""
    return applied


def apply_quick_ones(path: Path, commands: list[Command]) -> list[Applied]:
    """Apply and commit one or more of the first commands. What it raises is about the very first."""
    results: list[Applied] = []
    first = decode_envelope(commands[0][1])
    room_bytes = _RESULTS_BYTES
    try:
        with closing(CellFile(path, first.workspace, first.cell)) as file:
            for position, message in commands:
                results.append(applied := apply_quickly(file, position, decode_envelope(message)))
                if (room_bytes := room_bytes - len(applied.body)) < 0:
                    break
            file.commit()
    except Exception:
        if len(results) in (0, len(commands)):
            raise
        return apply_quick_ones(path, commands[: len(results)])
    return results


def returning(work: Callable[..., T], *arguments: object) -> Generator[bytes, None, T]:
    """For a runner: a plain function's call."""
    yield from ()
    return work(*arguments)
