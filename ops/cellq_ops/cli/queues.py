"""Commands for queues, wake-ups and locks."""

import asyncio
import os
import sys
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import typer

from cellq import AsyncCell, Client, LockLost
from cellq_core.api.locks import TTL_SECONDS
from cellq_core.errors import InvalidRequest
from cellq_ops import rendering
from cellq_ops.cli.common import JsonOption
from cellq_ops.cli.connect import IdArgument, UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import parse_time
from cellq_ops.printing import print_json, print_table, printable

app = typer.Typer()

QueueArgument = Annotated[str, typer.Argument(metavar="QUEUE", help="The queue's name.")]
CommandArgument = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")]
TtlOption = Annotated[
    float, typer.Option("--ttl", metavar="SECONDS", help="How long a crash keeps the lock.")
]
WaitOption = Annotated[
    float | None, typer.Option("--wait", metavar="SECONDS", help="Give up after this. By default never.")
]
_STOP_SECONDS = 5


@app.command()
def queues(
    queue: Annotated[str | None, typer.Argument(help="Only this one, with its failed cells.")] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Count each queue's cells."""
    with connect(url, workspace) as client:
        one = None if queue is None else client.queue(queue)
        found = [one] if one else client.queues()
    if json:
        print_json(one or {"queues": found})
        return
    print_table(
        ["QUEUE", "DUE", "SCHEDULED", "RUNNING", "FAILED", "OLDEST WAIT"],
        [[q.queue, q.due, q.scheduled, q.running, q.failed, f"{q.oldest_wait_seconds:.1f} s"] for q in found],
    )
    for cell_id in one.failed_cells if one else ():
        print(printable(f"Failed: {cell_id}"))


@app.command()
def wake(
    cell_id: IdArgument,
    queue: QueueArgument,
    at: Annotated[
        datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Then (UTC).")
    ] = None,
    delay: Annotated[float | None, typer.Option(metavar="SECONDS", help="So long from now.")] = None,
    create: Annotated[bool, typer.Option(help="Create the cell if it is missing.")] = True,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel its wake-ups in the queue instead.")
    ] = False,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Make a cell due in a queue, by default now."""
    if cancel and (at or delay is not None):
        raise InvalidRequest("--cancel takes neither --at nor --delay.")
    with connect(url, workspace) as client:
        cell = client.cell(cell_id)
        if not cancel:
            made = cell.wake(queue, at=at, delay_seconds=delay, create=create)
            print_json({"wake": made}) if json else print(f"Due in {queue} at {rendering.when(made.at)}.")
            return
        ids = [each.id for each in cell.wakes() if each.queue == queue]
        for each in ids:
            cell.cancel_wake(each)
    print_json({"cancelled": ids}) if json else print(f"Cancelled: {len(ids)}.")


class _Failed(Exception):
    """The command ended with this status."""


async def _run(command: list[str], cell: AsyncCell, **more: str) -> None:
    """It is stopped if the lock is lost."""
    env = os.environ | {"CELL_ID": cell.id, "CELL_LOCK": cell.lock_token or "", **more}
    try:
        process = await asyncio.create_subprocess_exec(*command, env=env)
    except OSError as error:
        raise InvalidRequest(f"Cannot run {command[0]!r}: {error.strerror}.") from None
    try:
        if status := await process.wait():
            raise _Failed(status if status > 0 else 128 - status)
    finally:
        with suppress(ProcessLookupError):
            process.terminate()
            await asyncio.wait([asyncio.ensure_future(process.wait())], timeout=_STOP_SECONDS)
            process.kill()


@app.command()
def lock(
    cell_id: IdArgument,
    command: CommandArgument,
    ttl: TtlOption = TTL_SECONDS,
    wait: WaitOption = None,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Run a command while holding a cell's lock. It gets CELL_ID, and the token as CELL_LOCK."""

    async def run(client: Client) -> None:
        async with client.cell(cell_id).lock(ttl_seconds=ttl, wait_seconds=wait) as cell:
            await _run(command, cell)

    with connect(url, workspace) as client:
        try:
            asyncio.run(run(client))
        except _Failed as failure:
            raise typer.Exit(failure.args[0]) from None


@app.command()
def work(
    queue: QueueArgument,
    command: CommandArgument,
    ttl: TtlOption = TTL_SECONDS,
    wait: WaitOption = None,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Run a command for each due cell, as `lock` does, with CELL_ATTEMPT too. Status 0 means done."""

    async def run(client: Client) -> None:
        async for job in client.work(queue, ttl_seconds=ttl, wait_seconds=wait):
            try:
                async with job as cell:
                    await _run(command, cell, CELL_ATTEMPT=str(job.attempt))
            except (_Failed, LockLost) as error:
                cause = error if isinstance(error, LockLost) else f"The command ended with status {error}."
                print(printable(f"{job.cell_id}, attempt {job.attempt}: {cause}"), file=sys.stderr)

    with connect(url, workspace) as client:
        asyncio.run(run(client))
