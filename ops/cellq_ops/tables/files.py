"""One part of a table, as JSON Lines or as Parquet. Rows go in and come out as lines of JSON."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from cellq_core.errors import SetupError
from cellq_ops.tables.rows import Row


class Format(Protocol):
    def write(self, lines: IO[bytes], kind: type[Row], path: Path) -> None: ...

    def read(self, path: Path, kind: type[Row]) -> Iterator[bytes]: ...


class JsonLines:
    def write(self, lines: IO[bytes], kind: type[Row], path: Path) -> None:
        with path.open("wb") as file:
            file.writelines(lines)

    def read(self, path: Path, kind: type[Row]) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from file


def format_named(name: str) -> Format:
    if name == "jsonl":
        return JsonLines()
    try:
        from cellq_ops.tables.parquet import Parquet
    except ModuleNotFoundError:
        raise SetupError(
            "Parquet needs the `parquet` extra: in cellq's source folder, run `pip install '.[parquet]'`."
        ) from None
    return Parquet()
