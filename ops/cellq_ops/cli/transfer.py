"""`cellq import` and `cellq export`."""

import asyncio
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import IO, Annotated, Literal

import typer
from rich import progress

from cellq import Cell, Client
from cellq_core.exports import exported_id
from cellq_core.identity import check_id
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import UrlOption, WorkspaceOption, connect
from cellq_ops.importing.loading import Report, load
from cellq_ops.importing.reimport import load_export
from cellq_ops.importing.transcripts import read_transcripts
from cellq_ops.printing import print_json, printable
from cellq_ops.progress import progress_bar
from cellq_ops.rendering import count
from cellq_ops.tables.refresh import refresh

app = typer.Typer()


class Format(StrEnum):
    json = "json"
    sqlite = "sqlite"
    parquet = "parquet"
    jsonl = "jsonl"


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """The file is read more than once, so a pipe is first saved."""
    try:
        source = sys.stdin.buffer if str(path) == "-" else path.open("rb")
    except OSError as error:
        fail(f"Cannot read {path}: {error.strerror}.")
    with source:
        if source.seekable():
            yield source
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(source, copy)
            copy.seek(0)
            yield copy


def _import_transcripts(client: Client, file: IO[bytes], cell_id: str | None, keep_unread: bool) -> Report:
    with progress_bar(progress.MofNCompleteColumn()) as bar:
        task = bar.add_task("Checking", total=None)
        # Reading all of it first means that a broken file stores nothing.
        total = calls = results = 0
        for found in read_transcripts(file, keep_unread=keep_unread):
            left_out = found.left_out()
            total, calls, results = total + 1, calls + left_out.calls, results + left_out.results
        if cell_id is not None and total > 1:
            fail(f"--id names one cell, and the file holds {total} transcripts.")
        bar.update(task, description="Importing", total=total)
        # The first reading has refused what it must, and this one need not look again.
        again = read_transcripts(file, keep_unread=True)
        transcripts = (replace(found, id=cell_id or found.id) for found in again)
        report = asyncio.run(load(client.as_async(), transcripts, lambda: bar.advance(task)))
        return replace(report, calls_left_out=calls, results_left_out=results)


def _import_export(client: Client, file: IO[bytes], cell_id: str) -> Report:
    with progress_bar(progress.DownloadColumn()) as bar:
        task = bar.add_task("Importing", total=os.fstat(file.fileno()).st_size)
        return load_export(client, file, cell_id, lambda size: bar.update(task, completed=size))


@app.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(help="An export or conversations; - for standard input.")],
    cell_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The cell's id, if the file holds one cell.")
    ] = None,
    keep_unread: Annotated[
        bool,
        typer.Option("--keep-unread", help="Store as it is what cellq cannot read, and do not refuse it."),
    ] = False,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Load an export, or another product's conversations. Loading a file again adds nothing."""
    if cell_id is not None:
        check_id(cell_id)
    with connect(url, workspace) as client, _seekable(file) as source:
        if (own_id := exported_id(source)) is None:
            report = _import_transcripts(client, source, cell_id, keep_unread)
        else:
            report = _import_export(client, source, cell_id or own_id)
    if json:
        print_json(asdict(report))
    else:
        held = f"; {count(report.unchanged, 'cell')} already there" if report.unchanged else ""
        where = f" into {report.ids[0]}" if report.cells == len(report.ids) == 1 else ""
        print(
            printable(
                f"Imported {count(report.cells, 'cell')} and {count(report.events, 'event')}{where}{held}."
            )
        )
        if report.calls_left_out or report.results_left_out:
            print(
                f"A context leaves out {count(report.calls_left_out, 'call')} with no result"
                f" and {count(report.results_left_out, 'result')} with no call."
            )
    for conflict in report.conflicts:
        print(printable(conflict), file=sys.stderr)
    if report.conflicts:
        raise typer.Exit(1)


def _export_cell(cell: Cell, path: Path | None, format: Literal["json", "sqlite"]) -> None:
    if path is None and sys.stdout.isatty():
        if format == "sqlite":
            fail("A SQLite file is no text; name a file for it with -o.")
        # JSON can hold characters that a terminal acts on.
        cell.export_to(document := io.BytesIO())
        print_json(document.getvalue())
        return
    with progress_bar(progress.FileSizeColumn()) as bar:
        task = bar.add_task("Exporting", total=None)
        file = path or sys.stdout.buffer
        cell.export_to(file, format=format, progress=lambda size: bar.update(task, completed=size))


def _export_tables(client: Client, path: Path, format: Format, json: bool) -> None:
    with progress_bar(progress.MofNCompleteColumn()) as bar:
        task = bar.add_task("Reading changes", total=None)
        report = refresh(
            client,
            path,
            format,
            lambda what, done, total: bar.update(task, description=what, completed=done, total=total),
        )
    if json:
        print_json(asdict(report))
    else:
        print(
            printable(
                f"{path} has {count(report.cells, 'cell')}: {report.read} read now, {report.gone} gone."
            )
        )
    if report.failures:
        print(*map(printable, report.failures), sep="\n", file=sys.stderr)
        fail("The tables are not up to date; run this again.")


@app.command()
def export(
    cell_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="The cell's id.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, standard output.")
    ] = None,
    folder: Annotated[
        Path | None, typer.Option("--all", metavar="DIR", help="Keep tables of every cell in this folder.")
    ] = None,
    format: Annotated[
        Format | None,
        typer.Option(help="For a cell, json (default) or sqlite; else parquet (default) or jsonl."),
    ] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a cell as a document that `cellq import` takes, or as its file; or all cells as tables."""
    if (cell_id is None) == (folder is None) or (folder and output):
        fail("Give a cell's id, and perhaps -o FILE; or else --all DIR.")
    if format and (format in (Format.parquet, Format.jsonl)) != bool(folder):
        fail("One cell is exported as json or sqlite, and --all as parquet or jsonl.")
    path = None if str(output) == "-" else output
    with connect(url, workspace) as client:
        try:
            if folder:
                _export_tables(client, folder, format or Format.parquet, json)
            else:
                _export_cell(
                    client.cell(cell_id or ""), path, "sqlite" if format is Format.sqlite else "json"
                )
        except BrokenPipeError:
            raise
        except OSError as error:
            fail(f"Cannot write {folder or path or 'the export'}: {error.strerror or error}.")
