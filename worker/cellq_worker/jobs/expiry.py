"""The chores that end cells: at their own time, at their workspace's, and after their time in the trash."""

import asyncio

from msgspec.structs import replace

from cellq_core.api.base import Asked
from cellq_core.api.cells import Expire, GetCell
from cellq_core.api.listing import CellFilter, ListCells, each_id
from cellq_core.api.retention import RetentionApplied, idle_for, read_retention
from cellq_core.api.trash import Purge, ReadTrashTime
from cellq_core.errors import CellNotFound, CellqError
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.chores import chore

# A job takes so many pages and is then handed over again, so that erasure never waits long behind it.
_PAGES_A_JOB = 10


@chore("expire")
async def expire(sender: Sender, workspace: str, cell: str) -> None:
    await sender.send(workspace, cell, Expire())


@chore("purge", wait_ms=lambda settings: settings.trash_ms)
async def purge(sender: Sender, workspace: str, cell: str) -> None:
    """It goes by the workers' setting, as an undeletion does."""
    trash_ms = int(await Asked(sender, workspace, cell, None).ask_owner(ReadTrashTime()))
    await sender.send(workspace, cell, Purge(trash_ms))


async def _kept_by_their_sessions(sender: Sender, workspace: str, idle: CellFilter) -> set[str]:
    """The idle transcripts of Claude's subagents whose sessions exist. An id starts with its session's."""
    kept: set[str] = set()
    async for ids in each_id(
        sender, workspace, ListCells(replace(idle, kind="transcript"), 0, order="updated")
    ):
        sessions = {each: "/".join(each.split("/")[:3]) for each in ids if each.count("/") > 2}
        asked = {session: sender.send(workspace, session, GetCell()) for session in set(sessions.values())}
        answers = dict(zip(asked, await asyncio.gather(*asked.values(), return_exceptions=True), strict=True))
        kept |= {each for each, session in sessions.items() if not isinstance(answers[session], CellNotFound)}
    return kept


@chore("retain")
async def apply_retention(sender: Sender, workspace: str, cell: str) -> None:
    seconds, pages = await read_retention(sender, workspace), 0
    if seconds is None:
        return
    kept = await _kept_by_their_sessions(sender, workspace, idle := idle_for(seconds))
    async for ids in each_id(sender, workspace, ListCells(idle, 0, order="updated")):
        # Whoever has set it by mistake may be taking that back.
        if await read_retention(sender, workspace) != seconds:
            return
        sent = (sender.send(workspace, each, Expire(seconds)) for each in ids if each not in kept)
        # A parked cell must not keep the others.
        outcomes = await asyncio.gather(*sent, return_exceptions=True)
        if (
            not all(isinstance(outcome, CellqError) for outcome in outcomes)
            and (pages := pages + 1) == _PAGES_A_JOB
        ):
            break
    await sender.send(workspace, cell, RetentionApplied(has_more=pages == _PAGES_A_JOB))
