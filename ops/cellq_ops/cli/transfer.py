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
from pathlib import Path
from typing import IO, Annotated

import typer
from rich import progress
from rich.console import Console

from cellq import Client
from cellq_core.exports import exported_id
from cellq_core.identity import check_id
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import IdArgument, UrlOption, WorkspaceOption, connect
from cellq_ops.importing.loading import Report, load
from cellq_ops.importing.reimport import load_export
from cellq_ops.importing.transcripts import read_transcripts
from cellq_ops.printing import print_json, printable
from cellq_ops.rendering import count

app = typer.Typer()


def _bar(amount: progress.ProgressColumn) -> progress.Progress:
    """Shown on standard error, if that is a terminal."""
    return progress.Progress(
        *("{task.description}", progress.BarColumn(), amount, progress.TimeElapsedColumn()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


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


def _import_transcripts(client: Client, file: IO[bytes], cell_id: str | None) -> Report:
    with _bar(progress.MofNCompleteColumn()) as bar:
        task = bar.add_task("Checking", total=None)
        # Reading all of it first means that a broken file stores nothing.
        total = sum(1 for _ in read_transcripts(file))
        if cell_id is not None and total > 1:
            fail(f"--id names one cell, and the file holds {total} transcripts.")
        bar.update(task, description="Importing", total=total)
        transcripts = (replace(found, id=cell_id or found.id) for found in read_transcripts(file))
        return asyncio.run(load(client.as_async(), transcripts, lambda: bar.advance(task)))


def _import_export(client: Client, file: IO[bytes], cell_id: str) -> Report:
    with _bar(progress.DownloadColumn()) as bar:
        task = bar.add_task("Importing", total=os.fstat(file.fileno()).st_size)
        return load_export(client, file, cell_id, lambda size: bar.update(task, completed=size))


@app.command("import")
def import_file(
    file: Annotated[Path, typer.Argument(help="An export or conversations; - for standard input.")],
    cell_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="The cell's id, if the file holds one cell.")
    ] = None,
    json: JsonOption = False,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Load an export, or another product's conversations. Loading a file again adds nothing."""
    if cell_id is not None:
        check_id(cell_id)
    with connect(url, workspace) as client, _seekable(file) as source:
        if (own_id := exported_id(source)) is None:
            report = _import_transcripts(client, source, cell_id)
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
    for conflict in report.conflicts:
        print(printable(conflict), file=sys.stderr)
    if report.conflicts:
        raise typer.Exit(1)


@app.command()
def export(
    cell_id: IdArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, standard output.")
    ] = None,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
) -> None:
    """Write a cell, with all its branches, as one JSON document that `cellq import` takes."""
    path = None if str(output) == "-" else output
    with connect(url, workspace) as client:
        cell = client.cell(cell_id)
        if path is None and sys.stdout.isatty():
            # JSON can hold characters that a terminal acts on.
            cell.export_to(document := io.BytesIO())
            print_json(document.getvalue())
            return
        with _bar(progress.FileSizeColumn()) as bar:
            task = bar.add_task("Exporting", total=None)
            try:
                cell.export_to(path or sys.stdout.buffer, progress=lambda n: bar.update(task, completed=n))
            except BrokenPipeError:
                raise
            except OSError as error:
                fail(f"Cannot write {path or 'the export'}: {error.strerror}.")
