"""Chores: work that a cell asks for in its summary, and goes on asking for until a command settles it.

To add one, decorate a function in any module of this package with `@chore`.
"""

import asyncio
import logging
import pkgutil
from collections.abc import Awaitable, Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

from cellq_core.api.adoption import Adopt
from cellq_core.errors import CellqError
from cellq_core.identity import cell_name
from cellq_core.redis.sender import Sender
from cellq_worker import jobs
from cellq_worker.jobs import context, failures
from cellq_worker.settings import WorkerSettings

log = logging.getLogger(__name__)

# Work that calls a model can be slow, so it has a queue and a process of its own, and never delays erasure.
UPKEEP, MODELS = "cellq-upkeep", "cellq-models"

# Takes a sender, a workspace and a cell's id.
Work = Callable[[Sender, str, str], Awaitable[None]]


class Chore(NamedTuple):
    work: Work
    queue: str
    enabled: Callable[[], bool]
    wait_ms: Callable[[WorkerSettings], int]


_CHORES: dict[str, Chore] = {}


def chore(
    name: str,
    queue: str = UPKEEP,
    enabled: Callable[[], bool] = lambda: True,
    wait_ms: Callable[[WorkerSettings], int] = lambda _: 0,
) -> Callable[[Work], Work]:
    """`enabled` is asked once in each process; a worker hands over no chore that is not.

    `wait_ms` comes on top of the time that the cell gives.
    """

    def register(work: Work) -> Work:
        _CHORES[name] = Chore(work, queue, enabled, wait_ms)
        return work

    return register


@cache
def enabled_chores() -> dict[str, Chore]:
    for module in pkgutil.iter_modules(jobs.__path__):
        import_module(f"{jobs.__name__}.{module.name}")
    return {name: found for name, found in _CHORES.items() if found.enabled()}


def run(name: str, cells: list[tuple[str, str]]) -> None:
    done = []
    for (workspace, cell), error in zip(cells, asyncio.run(_run(name, cells)), strict=True):
        if error is None:
            done.append(cell_name(workspace, cell))
        else:
            _tell_of_failure(name, workspace, cell, error)
    failures.note_success(name, done)


def _tell_of_failure(name: str, workspace: str, cell: str, error: Exception) -> None:
    cause, expected = failures.cause_of(error), isinstance(error, CellqError)
    details = {"chore": name, "cell": cell_name(workspace, cell), "cause": cause}
    log.warning(
        "a chore failed, and will be tried again", extra=details, exc_info=None if expected else error
    )
    sentence = f"The background job `{name}` keeps failing ({cell!r} in {workspace!r}): {cause}."
    failures.note_failure(name, cell_name(workspace, cell), sentence)


async def _run(name: str, cells: list[tuple[str, str]]) -> list[Exception | None]:
    """One cell's failure does not keep the others from their turn."""
    found = enabled_chores()[name]
    turns = asyncio.Semaphore(4 if found.queue == MODELS else 32)

    async def run_one(workspace: str, cell: str) -> Exception | None:
        async with turns:
            try:
                await found.work(sender, workspace, cell)
            except Exception as error:
                return error
            return None

    async with Sender(context.settings().redis_url, context.settings().request_seconds) as sender:
        return await asyncio.gather(*(run_one(*cell) for cell in cells))


@chore("adopt")
async def adopt(sender: Sender, workspace: str, cell: str) -> None:
    await sender.send(workspace, cell, Adopt())
