"""The chores that summarize a closed cell, and keep a memory equal to a cell's summary."""

import logging
from functools import cache

import msgspec

from cellq_core.api.memory.names import TRUNK
from cellq_core.api.summaries import (
    FileSummary,
    ReadSummaryChange,
    ReadTranscript,
    Summarized,
    SummaryChange,
    SummaryFiled,
    Transcript,
)
from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable
from cellq_core.identity import cell_name
from cellq_core.positions import ms_of, now_ms
from cellq_core.redis.sender import Sender
from cellq_worker.jobs.chores import MODELS, chore
from cellq_worker.jobs.summarizer import Summarizer

log = logging.getLogger(__name__)

# Cells closed longer ago are left alone, so that naming a summarizer does not send it a cluster's whole past.
_RECENT_MS = 3 * 86_400_000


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
        try:
            summary = await _summarizer().summarize(transcript.text)
        except Unavailable as error:
            log.warning("a cell is waiting for its summary", extra={"cause": str(error)})
            return
    if isinstance(summary, Rejected):
        details = {"cell": cell_name(workspace, cell), "cause": str(summary)}
        log.warning("a cell gets no summary, as the model refuses its transcript", extra=details)
        summary = None
    await sender.send(workspace, cell, Summarized(transcript.wanted, transcript.erased_position, summary))


@chore("file_summary")
async def file_summary(sender: Sender, workspace: str, cell: str) -> None:
    """It needs no model, as it may be an erasure. The memory's vectors follow by the trunk's own chore."""
    change = msgspec.json.decode(await sender.send(workspace, cell, ReadSummaryChange()), type=SummaryChange)
    if change.position:
        await sender.send(workspace, TRUNK, FileSummary(cell, change))
        await sender.send(workspace, cell, SummaryFiled(change.position))
