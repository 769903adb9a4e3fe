"""`cellq snapshot`: copies of a running cluster, and the ways back from them."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from rich.filesize import decimal

from cellq import AsyncClient, CellExists
from cellq_core.errors import SetupError
from cellq_core.identity import DEFAULT_WORKSPACE, check_id, check_workspace
from cellq_ops.cli.common import JsonOption, bucket_url, fail, redis_url
from cellq_ops.cli.filters import parse_time
from cellq_ops.printing import print_json, print_table, printable
from cellq_ops.progress import counting
from cellq_ops.rendering import count

if TYPE_CHECKING:
    from cellq_worker.snapshots.archive import Archive, Snapshot
    from cellq_worker.snapshots.erasures import LaterErasures
    from cellq_worker.snapshots.restoring import Keys

T = TypeVar("T")
_Later = AbstractAsyncContextManager["LaterErasures | None"]

app = typer.Typer(
    name="snapshot",
    help="Copy a running cluster, and restore it.",
    no_args_is_help=True,
    rich_help_panel="Operate",
)

PlaceArgument = Annotated[
    str, typer.Argument(metavar="URL", help="The snapshots' s3:// or file:// URL, or folder.")
]
DataOption = Annotated[
    Path | None, typer.Option("--data", metavar="DIR", help="The data directory of `cellq up`.")
]
AtOption = Annotated[
    datetime | None,
    typer.Option(
        parser=parse_time, metavar="TIME", help="The last snapshot until then (UTC). By default the latest."
    ),
]


def _as_url(place: str) -> str:
    return place if ":/" in place else Path(place).absolute().as_uri()


@contextmanager
def _archive(place: str, *, may_be_new: bool = False) -> Iterator["Archive"]:
    from cellq_worker.cell import BadCellFile
    from cellq_worker.snapshots.archive import Archive, DamagedFile
    from cellq_worker.storage.bucket import BucketRefusal
    from cellq_worker.storage.opening import is_missing_folder

    if not may_be_new and is_missing_folder(_as_url(place)):
        fail("There are no snapshots at that URL: the folder does not exist.")
    os.umask(0o077)
    try:
        yield Archive(_as_url(place))
    except (DamagedFile, BadCellFile) as error:
        fail(f"The snapshot cannot be read, since {error}: take an earlier one with --at.")
    except BucketRefusal as error:
        fail(f"The store refuses a request, and will until its settings or cellq's change ({error}).")
    except OSError as error:
        fail(f"That was cut short ({error}). Run it again, and it goes on from where it was.")


def _run(work: Awaitable[T]) -> T:
    from cellq_worker import stored

    return stored.run(work)


def _described(snapshot: "Snapshot") -> dict[str, object]:
    shown = "time", "cells", "copied_cells", "copied_bytes", "stale"
    return {name: getattr(snapshot, name) for name in shown} | {"whole": not snapshot.stale}


def _print_stale(snapshot: "Snapshot") -> None:
    if snapshot.stale:
        print(f"The snapshot of {snapshot.time} has these cells in an earlier state, or not at all:")
        print_table(
            ["WORKSPACE", "CELL", "REASON"],
            [[each.workspace, each.id, each.reason] for each in snapshot.stale],
        )


@app.command()
def create(
    place: PlaceArgument,
    keep: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Then remove all but the last N.")
    ] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy every write that has been acknowledged so far. Only cells that the place lacks are sent."""
    from cellq_worker.settings import WorkerSettings
    from cellq_worker.snapshots import taking

    settings = WorkerSettings(redis_url=redis_url(data), bucket_url=bucket_url(data))
    with _archive(place, may_be_new=True) as archive:
        with counting("Copying") as progress:
            snapshot = _run(taking.take(settings, archive, progress))
        removed = _run(taking.prune(archive, keep)) if keep else 0
    if as_json:
        print_json(_described(snapshot) | {"removed_snapshots": removed})
    else:
        copied = f"{snapshot.copied_cells} copied ({decimal(snapshot.copied_bytes)})"
        print(f"Snapshot of {snapshot.time}: {count(snapshot.cells, 'cell')}, {copied}.")
        if removed:
            print(f"Removed {count(removed, 'older snapshot')}.")
        _print_stale(snapshot)
    if snapshot.stale:
        raise typer.Exit(1)


@app.command("list")
def list_snapshots(place: PlaceArgument, data: DataOption = None, as_json: JsonOption = False) -> None:
    """List the snapshots that were finished, from the oldest."""
    with _archive(place) as archive:
        if taken := archive.snapshots():
            archive.cluster_id()
    if as_json:
        print_json({"snapshots": list(map(_described, taken))})
        return
    rows = [
        [each.time, each.cells, each.copied_cells, decimal(each.copied_bytes), "no" if each.stale else "yes"]
        for each in taken
    ]
    print_table(["TIME", "CELLS", "COPIED", "SENT", "WHOLE"], rows)
    for snapshot in taken[-1:]:
        _print_stale(snapshot)


@app.command()
def verify(place: PlaceArgument, at: AtOption = None, as_json: JsonOption = False) -> None:
    """Read and check every file of a snapshot. Exits 1 on damage, which the next snapshot copies anew."""
    from cellq_worker.snapshots import restoring

    with _archive(place) as archive, counting("Verifying") as progress:
        problems = _run(restoring.check(archive, snapshot := archive.at(at), progress))
    if as_json:
        print_json({"time": snapshot.time, "cells": snapshot.cells, "damaged": problems})
    else:
        print(*problems, f"Cells checked: {snapshot.cells}. Damaged: {len(problems) or 'none'}.", sep="\n")
    if problems:
        raise typer.Exit(1)


@app.command()
def restore(
    place: PlaceArgument,
    to: Annotated[
        str | None, typer.Option(metavar="BUCKET_URL", help="An empty bucket, for a new cluster.")
    ] = None,
    cell: Annotated[
        str | None, typer.Option(metavar="ID", help="One cell, into the running cluster.")
    ] = None,
    at: AtOption = None,
    new_id: Annotated[str | None, typer.Option("--id", help="With --cell: the copy's id.")] = None,
    workspace: Annotated[str | None, typer.Option(help="With --cell: its workspace.")] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=1024, help="With --to: another number of shards.")
    ] = None,
    keep_keys: Annotated[
        bool, typer.Option("--keep-keys", help="With --to: keep API keys that may have been revoked since.")
    ] = False,
    with_erased: Annotated[
        bool,
        typer.Option(
            "--with-erased", help="Also bring back what was redacted, or deleted with its caller, since."
        ),
    ] = False,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a new cluster from a snapshot, or bring one cell back into the running one."""
    if (to is None) == (cell is None):
        fail("Give either --to, for a new cluster, or --cell.")
    if (new_id, workspace) != (None, None) if cell is None else shards or keep_keys:
        fail("--id and --workspace go with --cell, and --shards and --keep-keys with --to.")
    with _archive(place) as archive:
        snapshot = archive.at(at)
        later = nullcontext() if with_erased else _later_erasures(archive, snapshot, data)
        if cell is not None:
            where = DEFAULT_WORKSPACE if workspace is None else check_workspace(workspace)
            copy = check_id(cell if new_id is None else new_id)
            erasures = _run(
                _restore_cell(archive, snapshot, redis_url(data), where, check_id(cell), copy, later)
            )
            result: dict[str, object] = {"cell_id": copy}
            lines = [f"Restored {copy} as of {snapshot.time}."]
        else:
            keys, erasures = _run(
                _restore_cluster(archive, snapshot, _as_url(to or ""), shards, data, keep_keys, later)
            )
            result = {"cells": snapshot.cells, "keys_kept": [key.id for key in keys.kept]}
            result["keys_revoked"] = [key.id for key in keys.revoked]
            lines = [f"Restored {count(snapshot.cells, 'cell')} as of {snapshot.time}.", *_tell_of(keys)]
            lines.append("Start workers on that bucket, with an empty Redis.")
    if erasures:
        lines[1:1] = _tell_of_erasures(erasures)
        result["erased_again_cells"], result["erasures_known_until"] = erasures.cells, erasures.known_until
        result["unredacted"] = [{"workspace": where, "id": each} for where, each in erasures.unredacted]
    if as_json:
        print_json({"time": snapshot.time, **result, "stale": snapshot.stale})
    else:
        print(*map(printable, lines), sep="\n")
        _print_stale(snapshot)


def _if_known(find_url: Callable[[Path | None], str], data: Path | None) -> str | None:
    """The cluster that the snapshot is of may be gone."""
    with suppress(SetupError):
        return find_url(data)
    return None


def _later_erasures(archive: "Archive", snapshot: "Snapshot", data: Path | None) -> _Later:
    from cellq_worker.snapshots.erasures import later_erasures

    return later_erasures(archive, snapshot.time, _if_known(redis_url, data), _if_known(bucket_url, data))


async def _restore_cell(
    archive: "Archive", snapshot: "Snapshot", url: str, workspace: str, cell: str, copy: str, later: _Later
) -> "LaterErasures | None":
    from cellq_worker.snapshots import restoring

    async with (
        later as erasures,
        restoring.exported(archive, snapshot, workspace, cell, erasures) as path,
        AsyncClient(url, workspace=workspace) as client,
    ):
        try:
            await client.import_cell(path, copy)
        except CellExists:
            raise CellExists(
                f"The cell {copy!r} exists: name the copy with --id, or delete that first."
            ) from None
    return erasures


async def _restore_cluster(
    archive: "Archive",
    snapshot: "Snapshot",
    url: str,
    shards: int | None,
    data: Path | None,
    keep_keys: bool,
    later: _Later,
) -> "tuple[Keys, LaterErasures | None]":
    from cellq_worker.snapshots import restoring
    from cellq_worker.storage.litestream import find_binary
    from cellq_worker.storage.opening import is_missing_folder, open_bucket

    source = None
    with suppress(SetupError):
        source = None if is_missing_folder(old_url := bucket_url(data)) else open_bucket(old_url)
    async with later as erasures:
        with counting("Restoring") as progress:
            keys = await restoring.restore(
                archive,
                snapshot,
                open_bucket(url, "--to"),
                litestream=find_binary(os.environ.get("CELLQ_LITESTREAM")),
                shards=shards or snapshot.shards,
                source=source,
                keep_keys=keep_keys,
                erasures=erasures,
                progress=progress,
            )
    return keys, erasures


def _tell_of_erasures(erasures: "LaterErasures") -> Iterator[str]:
    if erasures.cells:
        yield f"Later redactions and deletions of callers were repeated in {count(erasures.cells, 'cell')}."
    if erasures.known_until:
        yield f"The old cluster cannot be read, so repeat any such erasure made after {erasures.known_until}."
    if erasures.unredacted:
        yield "These threads hold a message that was redacted since; remove it, prune, and redact it again:"
        yield from (f"  {workspace}  {cell}" for workspace, cell in erasures.unredacted)


def _tell_of(keys: "Keys") -> Iterator[str]:
    for found, fate in (
        (keys.kept, "work in it"),
        (keys.revoked, "are revoked in it, as they were or may have been since"),
    ):
        if found:
            yield f"These API keys {fate}:"
            yield from (f"  {key.id}  {key.workspace}  {key.role}  {key.label}".rstrip() for key in found)
    if keys.revoked and not keys.kept:
        yield "Make new ones with `cellq keys create` once it runs."
