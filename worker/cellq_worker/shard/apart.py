"""A cell's writes that apply apart from the worker, in a runner: the costly ones, and the doubted ones.

A command is *doubted* if it was in the catalog or the log when an owner went without a handover. It may be
what killed that owner, so it stays doubted until a replica covers it. Thus no worker has to note what it is
about to try, and no command is blamed for a worker's death. One is at fault only if it kills a runner that
was given no other.
"""

import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from typing import IO, NamedTuple

from cellq_core.api.seeds import Seed, SeededWrite
from cellq_core.redis.wire import Envelope, decode_envelope
from cellq_worker.cell import Applied, CellFile, Costly, Outline
from cellq_worker.cell.costs import QUICK_MESSAGE_BYTES
from cellq_worker.protocol.ledger import Command
from cellq_worker.runners import work
from cellq_worker.runners.pool import Deadly
from cellq_worker.shard.services import Services, in_thread


class Outcome(NamedTuple):
    position: int
    envelope: Envelope
    applied: Applied
    # The result, if it came as a file.
    body: IO[bytes] | None = None
    # Of a costly command.
    seconds: float = 0
    had_seed: bool = False


async def apply_apart_to_outline(
    services: Services, outline: Outline, commands: list[Command]
) -> tuple[Outline, list[Applied]]:
    """Apply doubted commands as far as they need no file. After any failure the file gets them all."""
    try:
        async with services.runners.quick_lanes:
            return await services.runners.call(work.apply_some_to_outline, outline, commands)
    except Exception:
        return outline, []


async def apply_apart(
    services: Services, name: str, file: CellFile, commands: list[Command], doubted: bool
) -> Iterator[Outcome]:
    """Apply and commit the first command, and if they are `doubted` perhaps more. A failure is the first's.

    The file is shared and committed, and nothing else writes to it meanwhile.
    """
    try:
        if not doubted or len(commands[0][1]) > QUICK_MESSAGE_BYTES:
            raise Costly
        outcomes = await _apply_quick_ones(services, file.path, commands)
    except Costly:
        outcomes = iter([await _apply_costly(services, name, file, commands[0], doubted)])
    file.reload()
    return outcomes


async def _apply_quick_ones(services: Services, path: Path, commands: list[Command]) -> Iterator[Outcome]:
    count = len(commands)
    while True:
        try:
            async with services.runners.quick_lanes:
                results = await services.runners.call(work.apply_quick_ones, path, commands[:count])
            break
        except Deadly:
            if count == 1:
                raise
            count //= 2
    return (
        Outcome(position, decode_envelope(message), applied)
        for (position, message), applied in zip(commands, results, strict=False)
    )


async def _apply_costly(
    services: Services, name: str, file: CellFile, command: Command, doubted: bool
) -> Outcome:
    runners, position, envelope = services.runners, command[0], decode_envelope(command[1])
    async with AsyncExitStack() as stack:
        seed_path = None
        if seed := _seed_for(file, position, envelope):
            seed_path = file.path.with_name("seed")
            stack.push_async_callback(in_thread, seed_path.unlink, True)
            await in_thread(services.seeds.fetch, name, seed, seed_path)
        async with runners.doubted_lane if doubted else runners.costly_lanes:
            began = time.monotonic()
            body, applied = await runners.run(
                services.spool.fill, work.apply_costly, file.path, *command, seed_path
            )
    return Outcome(position, envelope, applied, body, time.monotonic() - began, seed is not None)


def _seed_for(file: CellFile, position: int, envelope: Envelope) -> Seed | None:
    # No command with a seed is that long.
    op = work.write_in(envelope) if len(envelope.op) <= QUICK_MESSAGE_BYTES else None
    return op.seed if isinstance(op, SeededWrite) and file.needs_seed(position, envelope.key, op) else None
