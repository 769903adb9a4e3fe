"""Bringing the tables up to date: read the cells that have changed into new parts, then weed the old ones."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile

import msgspec
from msgspec import Struct

from cellq import CellNotFound, Client, CursorExpired, InvalidRequest, TooLarge, Unavailable
from cellq_core.api.changes import FOREIGN, MOST_CHANGES, NOW, has_passed
from cellq_ops.tables import rows
from cellq_ops.tables.files import Format, format_named
from cellq_ops.tables.folder import Folder, open_folder
from cellq_ops.tables.rows import TABLES

# Of rows as JSON. A larger part has fewer files, and takes longer to weed.
PART_BYTES = 64 * 2**20
_CELLS_AT_ONCE = 8

# Takes what is being done, how much of it is, and how much there is.
Progress = Callable[[str, int, int], object]


@dataclass
class Report:
    # In the tables now, read in this run, and found to be gone.
    cells: int = 0
    read: int = 0
    gone: int = 0
    failures: list[str] = field(default_factory=list)


class _Owned(Struct):
    cell_id: str


_owner_of = msgspec.json.Decoder(_Owned).decode


class _Lines:
    """Rows of both tables, on the disk."""

    def __init__(self, work: Path) -> None:
        self.tables = {table: TemporaryFile(dir=work) for table in TABLES}  # noqa: SIM115

    @property
    def size_bytes(self) -> int:
        return sum(file.tell() for file in self.tables.values())

    def add(self, table: str, row: rows.Row) -> None:
        self.tables[table].write(msgspec.json.encode(row) + b"\n")

    def take(self, other: "_Lines") -> None:
        for table, file in other.tables.items():
            file.seek(0)
            shutil.copyfileobj(file, self.tables[table])

    def close(self) -> None:
        for file in self.tables.values():
            file.close()


def _read_cell(client: Client, work: Path, cell_id: str) -> _Lines:
    cell, lines = client.cell(cell_id), _Lines(work)
    try:
        # This read is what gives events to a thread that was stored without.
        cell.events(limit=0)
        lines.add("cells", rows.cell_row(info := cell.info(raw=True)))
        for row in rows.event_rows(cell, info):
            lines.add("events", row)
    except BaseException:
        lines.close()
        raise
    return lines


class _Refresh:
    def __init__(self, client: Client, folder: Folder, form: Format, progress: Progress) -> None:
        self._client, self._folder, self._format, self._progress = client, folder, form, progress
        self._report = Report()

    def run(self) -> Report:
        try:
            self._read_feed()
        except CursorExpired:
            self._folder.start_over()
            self._read_feed()
        except InvalidRequest as error:
            if str(error) != FOREIGN:
                raise
            raise InvalidRequest("These tables were written for another workspace or cluster.") from None
        with closing(_Lines(self._folder.work)) as part:
            self._read_cells(part)
            self._weed(part)
        self._folder.publish()
        self._report.cells = self._folder.count("cells")
        return self._report

    def _read_feed(self) -> None:
        """A busy workspace is never caught up with, so this goes as far as the feed went when it began."""
        began, folder = self._client.changes(NOW).cursor, self._folder
        while True:
            page = self._client.changes(folder.cursor, limit=MOST_CHANGES, raw=True)
            folder.want((change.cell_id for change in page), page.cursor)
            if has_passed(page.cursor, began):
                return

    def _reading(self) -> Generator[tuple[str, "Future[_Lines]"], None, None]:
        ahead: deque[tuple[str, Future[_Lines]]] = deque()
        try:
            with ThreadPoolExecutor(_CELLS_AT_ONCE) as pool:
                for cell_id in self._folder.wanted():
                    # So many failures mean that the server is away.
                    if len(self._report.failures) >= _CELLS_AT_ONCE:
                        break
                    ahead.append((cell_id, pool.submit(_read_cell, self._client, self._folder.work, cell_id)))
                    if len(ahead) >= _CELLS_AT_ONCE:
                        yield ahead.popleft()
                while ahead:
                    yield ahead.popleft()
        finally:
            for _, untaken in ahead:
                if not untaken.exception():
                    untaken.result().close()

    def _read_cells(self, part: _Lines) -> None:
        folder, report, total = self._folder, self._report, self._folder.count("wanted")
        ids: list[str] = []
        gone: list[str] = []
        with closing(self._reading()) as readings:
            for done, (cell_id, reading) in enumerate(readings, 1):
                try:
                    with closing(reading.result()) as lines:
                        part.take(lines)
                    ids.append(cell_id)
                    report.read += 1
                except CellNotFound:
                    gone.append(cell_id)
                    report.gone += 1
                except (Unavailable, TooLarge) as error:
                    folder.failed(cell_id)
                    report.failures.append(f"{cell_id!r} could not be read: {error}")
                if part.size_bytes >= PART_BYTES:
                    self._write(part, ids, [])
                    ids = []
                self._progress("Reading cells", done, total)
        folder.remove(gone)
        # With no file at all, a query would not know the columns.
        if ids or not folder.count("parts"):
            self._write(part, ids, [])

    def _weed(self, part: _Lines) -> None:
        numbers = self._folder.to_rewrite(PART_BYTES // 8)
        replaced: list[int] = []
        for done, number in enumerate(numbers, 1):
            kept = self._folder.cells_in(number)
            for table, kind in TABLES.items() if kept else ():
                lines = self._format.read(self._folder.file(table, number), kind)
                part.tables[table].writelines(line for line in lines if _owner_of(line).cell_id in kept)
            replaced.append(number)
            if part.size_bytes >= PART_BYTES // 2 or done == len(numbers):
                self._write(part, [], replaced)
                replaced = []
            self._progress("Rewriting parts", done, len(numbers))

    def _write(self, part: _Lines, ids: list[str], replaced: list[int]) -> None:
        number, size_bytes = self._folder.next_number(), part.size_bytes
        for table, lines in part.tables.items():
            lines.seek(0)
            self._format.write(lines, TABLES[table], draft := self._folder.draft(table, number))
            with draft.open("r+b") as written:
                os.fsync(written.fileno())
            lines.seek(0)
            lines.truncate()
        self._folder.add_part(size_bytes, ids, replaced)


def refresh(client: Client, path: Path, format_name: str, progress: Progress) -> Report:
    form = format_named(format_name)
    with open_folder(path, format_name) as folder:
        return _Refresh(client, folder, form, progress).run()
