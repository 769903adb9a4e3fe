"""Commands to look at cells, follow them, copy them, rewind them and delete them."""

import os
import sys
from collections.abc import Iterator
from enum import StrEnum
from typing import Annotated

import msgspec
import typer

from cellq import Cell, CellNotFound, Event
from cellq_core import threads
from cellq_core.api.branches import undo_id
from cellq_core.api.events import REWOUND
from cellq_ops import rendering
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import IdArgument, UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import (
    CallerOption,
    OutcomeOption,
    PrefixOption,
    SinceOption,
    UntilOption,
    UpdatedSinceOption,
)
from cellq_ops.printing import print_json, print_table, printable

app = typer.Typer()

_PAGE_EVENTS = 500

CheckpointOption = Annotated[
    str | None, typer.Option("--checkpoint", help="A checkpoint's id, or a label that only one has.")
]
SequenceOption = Annotated[int | None, typer.Option(help="The state just after this event; 0 is the start.")]
BranchOption = Annotated[
    str | None, typer.Option("--branch", metavar="ID", help="A branch's end, with the KV written after it.")
]


class Order(StrEnum):
    created = "created"
    updated = "updated"


def _emit(value: object) -> None:
    print_json(msgspec.json.encode(value))


def _say(*lines: str) -> None:
    print(*map(printable, lines), sep="\n", flush=True)


def _events(cell: Cell, *, since: int = 0, everywhere: bool = False) -> Iterator[Event]:
    while True:
        page = cell.events(
            since=since, limit=_PAGE_EVENTS, branch="all" if everywhere else "active", raw=True
        )
        yield from page
        if not page.has_more:
            return
        since = page[-1].sequence


def _checkpoint_id(cell: Cell, wanted: str | None) -> str | None:
    if wanted is None:
        return None
    labelled = [checkpoint.id for checkpoint in cell.checkpoints() if checkpoint.label == wanted]
    if len(labelled) > 1:
        fail(
            f"{len(labelled)} checkpoints have the label {wanted!r}; give an id, as `cellq show` lists them."
        )
    return labelled[0] if labelled else wanted


def _last_undo_id(cell: Cell) -> str:
    restores = cell.events(event_type=REWOUND, branch="all", order="desc", limit=1, raw=True)
    if not restores:
        fail("The cell has never been restored.")
    return undo_id(restores[0].sequence, restores[0].id)


@app.command()
def ls(
    kind: Annotated[
        str | None,
        typer.Option(help="The kind of cell; '*' for all. By default sessions and LangGraph threads."),
    ] = None,
    prefix: PrefixOption = None,
    caller_id: CallerOption = None,
    outcome: OutcomeOption = None,
    open_only: Annotated[bool, typer.Option("--open", help="Only cells that are not closed.")] = False,
    since: SinceOption = None,
    until: UntilOption = None,
    updated_since: UpdatedSinceOption = None,
    order: Annotated[Order, typer.Option(help="Which time puts the newest first.")] = Order.created,
    forked_from: Annotated[str | None, typer.Option(metavar="ID", help="Only forks of this cell.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many. By default all.")] = None,
    cursor: Annotated[str | None, typer.Option(help="Go on from an earlier listing.")] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """List cells, newest first."""
    with connect(url, workspace) as client:
        cells = client.list_cells(
            kind="session" if kind is None else kind,
            or_kind=threads.KIND if kind is None else None,
            id_prefix=prefix,
            caller_id=caller_id,
            outcome=outcome.value if outcome else None,
            open_only=open_only,
            since=since,
            until=until,
            updated_since=updated_since,
            order=order.value,
            forked_from=forked_from,
            limit=limit,
            cursor=cursor,
            raw=True,
        )
    if json:
        _emit({"cells": list(cells), "next_cursor": cells.next_cursor})
        return
    print_table(
        ["ID", "KIND", "EVENTS", "OUTCOME", "CALLER", "UPDATED", "NAME"],
        [
            [c.id, c.kind, c.event_sequence, c.outcome, c.caller_id, rendering.when(c.updated_at), c.name]
            for c in cells
        ],
    )
    if cells.next_cursor:
        print(f"There are more: add --cursor {cells.next_cursor}", file=sys.stderr)


@app.command()
def show(
    cell_id: IdArgument,
    last: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N events.")] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Print a cell: its active branch as a transcript, its KV, and its tree of branches."""
    with connect(url, workspace) as client:
        cell = client.cell(cell_id)
        info, kv = cell.info(raw=True), cell.kv(raw=True)
        branches, checkpoints = cell.branches(), cell.checkpoints()
        events = reversed(cell.events(order="desc", limit=last, raw=True)) if last else _events(cell)
        holder, wakes = cell.holder(), cell.wakes()
        if json:
            parts: dict[str, object] = {
                "events": list(events),
                "kv": kv,
                "branches": branches,
                "checkpoints": checkpoints,
            }
            parts |= {"lock": holder, "wakes": wakes}
            _emit({"cell": info, **parts})
            return
        _say(*rendering.describe(info), *rendering.describe_duty(holder, wakes), "")
        for event in events:
            _say(*rendering.transcribe(event))
        if kv:
            _say("", "KV", *(f"  {key} = {rendering.compact(value)}" for key, value in kv.items()))
        parents = {event.sequence: event.parent_sequence or 0 for event in _events(cell, everywhere=True)}
        _say("", "Branches", *(f"  {line}" for line in rendering.tree(parents, branches, checkpoints)))


@app.command()
def tail(
    cell_id: IdArgument,
    last: Annotated[int, typer.Option("--last", "-n", min=0, metavar="N", help="Start N events back.")] = 10,
    since: Annotated[int | None, typer.Option(min=0, help="Start after this sequence.")] = None,
    follow: Annotated[bool, typer.Option(help="Wait for more, until the cell is deleted.")] = True,
    event_type: Annotated[
        list[str] | None, typer.Option(help="Only those of this type. May be repeated.")
    ] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Print a cell's events, of every branch, as they happen."""
    with connect(url, workspace) as client:
        cell, since_id = client.cell(cell_id), None
        if since is None:
            try:
                earlier = cell.events(order="desc", limit=last + 1, branch="all", raw=True)[last:]
            except CellNotFound:
                if not follow:
                    raise
                print(printable(f"Waiting for {cell_id!r} to be created."), file=sys.stderr)
                earlier = []
            since, since_id = (earlier[0].sequence, earlier[0].id) if earlier else (0, None)
        for event in (
            cell.stream(since, since_id=since_id, raw=True, event_type=event_type)
            if follow
            else _events(cell, since=since, everywhere=True)
        ):
            if event_type and event.event_type not in event_type:
                continue
            if json:
                _emit(event)
            else:
                _say(*rendering.transcribe(event))
        if follow:
            print("The cell was deleted.", file=sys.stderr)


def _tell_if_earlier(asked: int | None, taken: int) -> None:
    if asked is not None and taken < asked:
        cause = f"One LangGraph checkpoint added event {asked} and later ones"
        print(f"{cause}, so sequence {taken} was taken.", file=sys.stderr)


@app.command()
def fork(
    cell_id: IdArgument,
    new_id: Annotated[
        str | None,
        typer.Argument(help="The copy's id. By default the cell's own, with a UUID after the last slash."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The copy's name.")] = None,
    sequence: SequenceOption = None,
    event_id: Annotated[str | None, typer.Option(help="The state just after this event.")] = None,
    checkpoint: CheckpointOption = None,
    branch: BranchOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Copy a cell up to a point, by default its head, and print the copy's id."""
    with connect(url, workspace) as client:
        cell = client.cell(cell_id)
        checkpoint_id = _checkpoint_id(cell, checkpoint)
        child = cell.fork(
            new_id,
            name=name,
            sequence=sequence,
            event_id=event_id,
            checkpoint_id=checkpoint_id,
            branch_id=branch,
        )
        info = child.info(raw=True)
        _tell_if_earlier(sequence, info.forked_from.sequence if info.forked_from else 0)
        if json:
            _emit({"cell": info})
        else:
            _say(child.id)


@app.command()
def restore(
    cell_id: IdArgument,
    sequence: SequenceOption = None,
    checkpoint: CheckpointOption = None,
    branch: BranchOption = None,
    undo: Annotated[bool, typer.Option("--undo", help="Go back to what the last restore left.")] = False,
    preempt: Annotated[
        bool, typer.Option("--preempt", help="If the cell is locked, end the lock. Its holder is fenced off.")
    ] = False,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Move a cell's head, and its KV, to a point on any branch. Nothing is deleted."""
    if sum(point is not None for point in (sequence, checkpoint, branch)) + undo != 1:
        fail("Give one of --sequence, --checkpoint, --branch and --undo.")
    with connect(url, workspace) as client:
        cell = client.cell(cell_id)
        # Under `cellq lock` or `cellq work`, this command is the holder.
        if os.environ.get("CELL_ID") == cell_id and (token := os.environ.get("CELL_LOCK")):
            cell = cell.fenced(token)
        checkpoint_id = _last_undo_id(cell) if undo else _checkpoint_id(cell, checkpoint)
        target = cell.restore(checkpoint_id, sequence=sequence, branch_id=branch, preempt=preempt)
    _tell_if_earlier(sequence, target)
    if json:
        _emit(
            {
                "status": "restored",
                "target_sequence": int(target),
                "undo_checkpoint_id": target.undo_checkpoint_id,
            }
        )
    else:
        _say(
            f"Restored {cell_id} to sequence {target}.",
            f"To undo that: --checkpoint {target.undo_checkpoint_id}",
        )
