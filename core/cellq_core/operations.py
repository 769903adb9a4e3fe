"""Work that takes more than one command: a read, then one logged write."""

from collections.abc import Awaitable, Callable
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from cellq_core import jsontext
from cellq_core.commands.base import Seed, SeededWrite, SeedRead
from cellq_core.commands.cells import FindReceipt, Fork, Import, Point, ReadForkSeed
from cellq_core.commands.history import Redact
from cellq_core.commands.shard import CellFilter, SealSeed, StagePart
from cellq_core.errors import OutcomeUnknown, Unavailable
from cellq_core.identity import cell_name, check_key, new_key, shard_of
from cellq_core.listing import list_cells
from cellq_core.sender import Sender
from cellq_core.shapes import CellPage, Redacted
from cellq_core.wire import digest_of

# Stands in a seeded write until its seed has been read.
NO_SEED = Seed(expires_ms=0)

_SEED = msgspec.json.Decoder(Seed)
_CELLS = msgspec.json.Decoder(CellPage)
_CELLS_A_STEP = 200


async def _send_seeded(
    sender: Sender,
    workspace: str,
    cell: str,
    write: SeededWrite,
    key: str | None,
    get_seed: Callable[[], Awaitable[bytes]],
) -> bytes:
    write.check()
    # A repeat must get the first result even if the source has since changed or gone.
    if key is not None and (
        result := await sender.send(workspace, cell, FindReceipt(check_key(key), digest_of(write)))
    ):
        return result
    seed = _SEED.decode(await get_seed())
    seconds = 10 * sender.request_seconds if seed.parts else None
    return await sender.send(workspace, cell, replace(write, seed=seed), key, seconds)


async def copy(
    sender: Sender, workspace: str, source: str, read: SeedRead, write: SeededWrite, key: str | None
) -> bytes:
    """Read a seed from `source`, and log `write` with it on the read's target."""
    return await _send_seeded(
        sender, workspace, read.target, write, key, lambda: sender.send(workspace, source, read)
    )


async def fork(
    sender: Sender, workspace: str, source: str, child: str, point: Point, name: str | None, key: str | None
) -> bytes:
    """Answers `CellResult`."""
    write = Fork(source, point, name, seed=NO_SEED)
    return await copy(sender, workspace, source, ReadForkSeed(point, target=child), write, key)


async def stage_part(sender: Sender, workspace: str, cell: str, data: bytes) -> str:
    """Store the next piece of an export document, cut anywhere, and return the part's name."""
    shard = shard_of(cell_name(workspace, cell), await sender.shards())
    return (await sender.ask(shard, workspace, StagePart(cell, data))).decode()


async def import_parts(sender: Sender, workspace: str, cell: str, parts: list[str], key: str | None) -> bytes:
    """Create a cell from the export document that these staged parts make up. Answers `CellResult`."""
    shard = shard_of(cell_name(workspace, cell), await sender.shards())
    # A part's name ends in the hash of its bytes, so the same document staged again is the same request.
    digest = blake2b(jsontext.dumps([part.rpartition("-")[2] for part in parts]), digest_size=16).digest()
    write = Import(digest, seed=NO_SEED)
    return await _send_seeded(
        sender, workspace, cell, write, key, lambda: sender.ask(shard, workspace, SealSeed(cell, parts))
    )


async def redact(sender: Sender, workspace: str, cell: str, write: Redact, key: str | None) -> bytes:
    """Answers `Redacted`."""
    key = new_key() if key is None else key
    await sender.send(workspace, cell, write, key)
    try:
        return msgspec.json.encode(Redacted(await _descendants(sender, workspace, cell)))
    except Unavailable as error:
        raise OutcomeUnknown(
            f"The redaction applied, but its forks could not be listed. {error}", key
        ) from None


async def _descendants(sender: Sender, workspace: str, cell: str) -> list[str]:
    """The ids of the cell's forks, of theirs, and so on. Ids are used again, so these can run in a circle."""
    found, seen, asked = [cell], {cell}, 0
    while parents := found[asked : asked + _CELLS_A_STEP]:
        asked += len(parents)
        wanted, cursor = CellFilter("*", descends_from=parents), None
        while True:
            pieces = [piece async for piece in list_cells(sender, workspace, wanted, _CELLS_A_STEP, cursor)]
            page = jsontext.decode(_CELLS, b"".join(pieces))
            found += [fork.id for fork in page.cells if fork.id not in seen]
            seen.update(fork.id for fork in page.cells)
            if (cursor := page.next_cursor) is None:
                break
    return found[1:]
