"""Work across cells: a read that makes a *seed*, and then one logged write that carries it."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from cellq_core.api.base import Read, Sends, Write
from cellq_core.api.delivery import FindReceipt
from cellq_core.identity import check_key


class Seed(Struct, omit_defaults=True):
    """Bytes that a write needs from outside its cell: inline when small, else objects in the bucket."""

    expires_ms: int
    inline: bytes = b""
    parts: list[str] = []


# Stands in a seeded write until its seed has been read.
NO_SEED = Seed(expires_ms=0)


class SeedRead(Read, kw_only=True):
    """A read whose result becomes a `Seed` for the cell `target` of the same workspace."""

    slow: ClassVar[bool] = True
    target: str


class SeededWrite(Write, kw_only=True):
    """A write that carries a seed. It applies beside the shard loop, while its cell waits."""

    seed: Seed


async def send_seeded(
    sender: Sends,
    workspace: str,
    cell: str,
    write: SeededWrite,
    key: str | None,
    get_seed: Callable[[], Awaitable[bytes]],
) -> bytes:
    write.check()
    # A repeat must get the first result even if the source has since changed or gone.
    if key is not None and (
        result := await sender.send(workspace, cell, FindReceipt(check_key(key), write.fingerprint()))
    ):
        return result
    seed = msgspec.json.decode(await get_seed(), type=Seed)
    seconds = 10 * sender.request_seconds if seed.parts else None
    return await sender.send(workspace, cell, replace(write, seed=seed), key, seconds)


async def copy(
    sender: Sends, workspace: str, source: str, read: SeedRead, write: SeededWrite, key: str | None
) -> bytes:
    """Read a seed from `source`, and log `write` with it on the read's target."""
    return await send_seeded(
        sender, workspace, read.target, write, key, lambda: sender.send(workspace, source, read)
    )
