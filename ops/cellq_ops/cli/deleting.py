"""Commands to delete cells and users, to take that back, and to have idle cells expire."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from operator import methodcaller
from typing import Annotated

import msgspec
import typer

from cellq import Cell, CellExists, CellNotFound, Client, Conflict
from cellq_core.api.shapes import Cause
from cellq_ops import rendering
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import CallerOption, PrefixOption, parse_time
from cellq_ops.printing import print_json, print_table
from cellq_ops.rendering import count

app = typer.Typer()

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}

IdsArgument = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The cells' ids.")]


DeletedAtOption = Annotated[
    datetime | None,
    typer.Option(parser=parse_time, metavar="TIME", help="The copy that `cellq trash` shows with this time."),
]
_PASSED_OVER: dict[Cause, str] = {"ttl": "whose TTL has run out", "caller": "of deleted users"}


def _each(
    client: Client,
    ids: list[str],
    work: Callable[[Cell], object],
    did: str,
    as_json: bool,
    passed_over: dict[Cause, list[str]] | None = None,
) -> list[str]:
    """Reports what it did, even if that is cut short. Returns the ids that were not found."""
    done: list[str] = []
    try:
        for cell in [client.cell(cell_id) for cell_id in dict.fromkeys(ids)]:
            with suppress(CellNotFound):
                work(cell)
                done.append(cell.id)
    finally:
        if as_json:
            print_json({did: done} if passed_over is None else {did: done, "passed_over": passed_over})
        else:
            print(f"{did.capitalize()} {count(len(done), 'cell')}.")
            for cause, some in (passed_over or {}).items():
                if some:
                    print(f"Passed over {count(len(some), 'cell')} {_PASSED_OVER[cause]}.")
    return sorted(set(ids).difference(done))


def _named(ids: list[str]) -> str:
    return ", ".join(map(repr, ids))


@app.command()
def rm(
    cell_ids: IdsArgument = None,
    caller_id: Annotated[
        str | None, typer.Option(help="Delete this end user's cells, store items and memories.")
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="For good, and not into the trash.")] = False,
    deleted_at: DeletedAtOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Delete cells. For a while, `cellq undelete` brings them back."""
    if bool(cell_ids) == (caller_id is not None):
        fail("Give either ids or --caller-id.")
    if deleted_at and not (now and len(cell_ids or ()) == 1):
        fail("A --deleted-at goes with one id and --now.")
    if caller_id == "":
        fail("The --caller-id is empty.")
    with connect(url, workspace) as client:
        if caller_id is None:
            delete = methodcaller("delete", now=now, deleted_at=deleted_at)
            if missing := _each(client, cell_ids or [], delete, "deleted", json):
                fail(f"There is no cell {_named(missing)}.")
            return
        gone = client.delete_caller(caller_id, now=now)
    if json:
        print_json({"deleted": gone.cells, "store_items": gone.store_items, "memories": gone.memories})
    else:
        memories = f"{gone.memories} {'memory' if gone.memories == 1 else 'memories'}"
        cells, items = count(len(gone.cells), "cell"), count(gone.store_items, "store item")
        print(f"Deleted {cells}, {items} and {memories}.")


@app.command()
def undelete(
    cell_ids: IdsArgument = None,
    every: Annotated[
        bool, typer.Option("--all", help="All that the trash has, or that the filters leave.")
    ] = False,
    prefix: PrefixOption = None,
    caller_id: CallerOption = None,
    deleted_at: DeletedAtOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="If the id is in use, move that cell to the trash.")
    ] = False,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Bring deleted or expired cells back from the trash.

    A cell whose TTL has run out comes back only by its id, and a deleted user's also by --caller-id.
    """
    if bool(cell_ids) == (every or prefix is not None or caller_id is not None):
        fail("Give either ids, or --all, --prefix or --caller-id.")
    if deleted_at and len(cell_ids or ()) != 1:
        fail("A --deleted-at goes with one id.")
    unless: list[Cause] = [] if cell_ids else ["ttl"] if caller_id else ["ttl", "caller"]
    copies = dict.fromkeys(cell_ids or (), deleted_at)
    passed_over: dict[Cause, list[str]] = {cause: [] for cause in _PASSED_OVER}
    in_use: list[str] = []

    def bring_back(cell: Cell) -> None:
        try:
            cell.undelete(deleted_at=copies[cell.id], replace=replace, unless=unless)
        except CellExists:
            in_use.append(cell.id)
            raise CellNotFound from None
        except Conflict:
            # The cell decides, since a TTL may run out, or a user be deleted, after the listing.
            causes = (c.cause for c in client.trash(id_prefix=cell.id, raw=True) if c.id == cell.id)
            passed_over["caller" if "caller" in unless and "caller" in causes else "ttl"].append(cell.id)
            raise CellNotFound from None

    with connect(url, workspace) as client:
        listed = [] if cell_ids else client.trash(id_prefix=prefix, caller_id=caller_id, raw=True)
        # Each id's latest copy. Those whose time ends first go first.
        for each in {each.id: each for each in reversed(listed)}.values():
            if each.cause in unless:
                passed_over[each.cause].append(each.id)
            else:
                copies[each.id] = each.deleted_at
        left = _each(client, list(copies), bring_back, "undeleted", json, None if cell_ids else passed_over)
    causes = []
    if gone := sorted(set(left).difference(in_use, *passed_over.values())):
        causes.append(f"The trash has no {'such copy of' if deleted_at else 'cell'} {_named(gone)}.")
    if in_use:
        causes.append(f"The id {_named(in_use)} is in use. With --replace, that cell goes to the trash.")
    if causes:
        fail(" ".join(causes))


@app.command()
def trash(
    prefix: PrefixOption = None,
    caller_id: CallerOption = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """List the cells that can be undeleted, from the one that was deleted last."""
    with connect(url, workspace) as client:
        cells = client.trash(id_prefix=prefix, caller_id=caller_id, raw=True)
    if json:
        print_json(msgspec.json.encode({"cells": list(cells)}))
        return
    rows = [
        [
            c.id,
            c.kind,
            c.event_sequence,
            c.caller_id,
            c.cause,
            c.deleted_at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            rendering.when(c.undelete_until),
        ]
        for c in cells
    ]
    print_table(["ID", "KIND", "EVENTS", "CALLER", "CAUSE", "DELETED", "UNTIL"], rows)


@app.command()
def retention(
    idle: Annotated[
        str | None,
        typer.Argument(metavar="[TIME]", help="Such as 30d, 12h or 90s; or `off`. Without it, show it."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Do not ask, even if cells would expire at once.")
    ] = False,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Show or set how long a cell of the workspace may be idle before it expires."""
    given = re.fullmatch(r"([0-9]{1,12})([smhd]?)", idle or "")
    if not given and idle not in (None, "off"):
        fail("Give a time such as 30d, 12h, 15m or 90s, or `off`.")
    seconds = int(given[1]) * _UNITS[given[2]] if given else None
    with connect(url, workspace) as client:
        found = client.retention(seconds)
        if given:
            print(f"That would expire {count(found.expiring_cells, 'cell')} now.", file=sys.stderr)
            if (
                found.expiring_cells
                and not yes
                and not (sys.stdin.isatty() and typer.confirm("Go on?", err=True))
            ):
                fail("Nothing was changed. To go ahead without being asked, add --yes.")
        if idle is not None:
            found = client.set_retention(seconds)
    if json:
        print_json(found)
    elif found.idle_seconds is None:
        print("Cells are kept however long they are idle, unless they have an idle time of their own.")
    else:
        print(f"Cells expire after {found.idle_seconds:,} seconds without a write.")
