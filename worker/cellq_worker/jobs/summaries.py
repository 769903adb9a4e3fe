"""The chores that summarize a closed cell, and have its memory follow its summary on every branch."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import cache

import msgspec

from cellq_core.api.base import Asked
from cellq_core.api.memory.errors import BranchNotFound
from cellq_core.api.memory.names import TRUNK, TRUNK_ID, branch_cell
from cellq_core.api.summaries import (
    FollowSummary,
    HasSummary,
    ReadSummaryChange,
    ReadTranscript,
    ReadUnchecked,
    Summarized,
    SummaryFiled,
    SummaryState,
    Transcript,
)
from cellq_core.api.trash import ReadTrashTime
from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable
from cellq_core.identity import cell_name
from cellq_core.memory.branches import Branches
from cellq_core.positions import ms_of, now_ms
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.chores import MODELS, chore
from cellq_worker.jobs.summarizer import Summarizer

log = logging.getLogger(__name__)

# Cells closed longer ago are left alone, so that naming a summarizer does not send it a cluster's whole past.
_RECENT_MS = 3 * 86_400_000
_AT_ONCE = 8
_STATE = msgspec.json.Decoder(SummaryState)


@cache
def _settings() -> ModelSettings:
    return ModelSettings()


@cache
def _summarizer() -> Summarizer:
    return Summarizer(_settings())


@chore("summarize", MODELS, enabled=lambda: _settings().summary_url is not None)
async def summarize(sender: Sender, workspace: str, cell: str) -> None:
    transcript = msgspec.json.decode(await sender.send(workspace, cell, ReadTranscript()), type=Transcript)
    if not transcript.wanted:
        return
    summary = None
    if transcript.text and now_ms() - ms_of(transcript.wanted) < _RECENT_MS:
        summary = await _summarizer().summarize(transcript.text)
    if isinstance(summary, Rejected):
        details = {"cell": cell_name(workspace, cell), "cause": str(summary)}
        log.warning("a cell gets no summary, as the model refuses its transcript", extra=details)
        summary = None
    await sender.send(workspace, cell, Summarized(transcript.wanted, transcript.erased_position, summary))


async def _read_change(sender: Sender, workspace: str, source: str) -> FollowSummary:
    state = _STATE.decode(await sender.send(workspace, source, ReadSummaryChange()))
    # The trash's time is the worker's setting, and the job may have been given another.
    asked = Asked(sender, workspace, source, None)
    return FollowSummary(source, state, int(await asked.ask_owner(ReadTrashTime())) if state.trashed else 0)


@chore("file_summary")
async def file_summary(sender: Sender, workspace: str, cell: str) -> None:
    """It needs no model, as it may be an erasure. The memory's vectors follow by each branch's own chore."""
    follow = await _read_change(sender, workspace, cell)
    if follow.state.position:
        if msgspec.json.decode(await sender.send(workspace, TRUNK, follow)):
            await _follow_on_branches(sender, workspace, follow)
        await sender.send(workspace, cell, SummaryFiled(follow.state.position))


async def _follow_on_branches(sender: Sender, workspace: str, follow: FollowSummary) -> None:
    async def follow_on(branch: str) -> None:
        with suppress(BranchNotFound):
            if msgspec.json.decode(await sender.send(workspace, branch, HasSummary(follow.source))):
                await sender.send(workspace, branch, follow)

    branches = Branches(sender, workspace)
    ids = {each.id for each in await branches.all()}
    await _each(follow_on, map(branch_cell, ids - {TRUNK_ID}))
    if any(each.id not in ids for each in await branches.all(with_reserved=True)):
        raise Unavailable("A branch is being forked, and may have copied the summary as it was.")


@chore("check_summaries")
async def check_summaries(sender: Sender, workspace: str, cell: str) -> None:
    async def check(source: str) -> None:
        await sender.send(workspace, cell, await _read_change(sender, workspace, source))

    after = ""
    while sources := msgspec.json.decode(await sender.send(workspace, cell, ReadUnchecked(after))):
        await _each(check, sources)
        after = sources[-1]


async def _each(work: Callable[[str], Awaitable[None]], cells: Iterable[str]) -> None:
    """A cell that fails does not hold up the others. Its error is raised at the end."""
    turns = asyncio.Semaphore(_AT_ONCE)

    async def in_turn(cell: str) -> None:
        async with turns:
            await work(cell)

    for result in await asyncio.gather(*map(in_turn, cells), return_exceptions=True):
        if result is not None:
            raise result
