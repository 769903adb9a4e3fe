"""A cell's writes that apply apart from the worker, in a runner: the costly ones, and the inherited ones.

A command is *inherited* if it was in the catalog or the log when this worker took the shard. It may be what
killed the last owner, so none is trusted. Thus no worker has to note what it is about to try, and no command
is blamed for a worker's death. One is at fault only if it kills a runner that was given no other.
"""

from collections.abc import Iterator
from contextlib import AsyncExitStack
from itertools import accumulate, takewhile
from pathlib import Path
from typing import IO

from cellq_core.commands.base import Seed, SeededWrite
from cellq_core.wire import Envelope, decode_envelope
from cellq_worker.cell import Applied, CellFile, Costly
from cellq_worker.cell.costs import QUICK_MESSAGE_BYTES
from cellq_worker.protocol.tenure import Command
from cellq_worker.runners import work
from cellq_worker.runners.pool import Deadly
from cellq_worker.shard.services import Services, in_thread

BATCH_COMMANDS = 256

# A command's position and envelope, what it did, and its result if that came as a file.
Outcome = tuple[int, Envelope, Applied, IO[bytes] | None]


async def apply_apart(
    services: Services, name: str, file: CellFile, commands: list[Command], inherited: bool
) -> Iterator[Outcome]:
    """Apply and commit the first command, and if they are `inherited` perhaps more. A failure is the first's.

    The file is committed, and nothing else uses it meanwhile.
    """
    try:
        if not inherited or len(commands[0][1]) > QUICK_MESSAGE_BYTES:
            raise Costly
        outcomes = await _apply_quick_ones(services, file.path, commands)
    except Costly:
        outcomes = iter([await _apply_costly(services, name, file, commands[0], inherited)])
    file.reload()
    return outcomes


async def _apply_quick_ones(services: Services, path: Path, commands: list[Command]) -> Iterator[Outcome]:
    sizes = accumulate(len(message) for _, message in commands)
    count = sum(1 for _ in takewhile(lambda size: size <= QUICK_MESSAGE_BYTES, sizes))
    while True:
        try:
            async with services.runners.quick_lanes:
                empty, results = await services.runners.run(
                    services.spool.fill, work.apply_quick_ones, path, commands[:count]
                )
            break
        except Deadly:
            if count == 1:
                raise
            count //= 2
    empty.close()
    return (
        (position, decode_envelope(message), applied, None)
        for (position, message), applied in zip(commands, results, strict=False)
    )


async def _apply_costly(
    services: Services, name: str, file: CellFile, command: Command, inherited: bool
) -> Outcome:
    runners, position, envelope = services.runners, command[0], decode_envelope(command[1])
    async with AsyncExitStack() as stack:
        seed_path = None
        if seed := _seed_for(file, position, envelope):
            seed_path = file.path.with_name("seed")
            stack.push_async_callback(in_thread, seed_path.unlink, True)
            await in_thread(services.seeds.fetch, name, seed, seed_path)
        async with runners.inherited_lane if inherited else runners.costly_lanes:
            body, applied = await runners.run(
                services.spool.fill, work.apply_costly, file.path, *command, seed_path
            )
    return position, envelope, applied, body


def _seed_for(file: CellFile, position: int, envelope: Envelope) -> Seed | None:
    # No command with a seed is that long.
    op = work.write_in(envelope) if len(envelope.op) <= QUICK_MESSAGE_BYTES else None
    return op.seed if isinstance(op, SeededWrite) and file.needs_seed(position, envelope.key, op) else None
