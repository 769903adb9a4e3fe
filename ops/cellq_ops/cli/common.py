"""What the commands share: their options, the way to Redis, and output that keeps users' text as text."""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import msgspec
import typer
from rich.cells import cell_len

from cellq_core.errors import SetupError
from cellq_core.settings import Settings
from cellq_ops.data_dir import DEFAULT_DATA, DataDir

DataOption = Annotated[
    Path | None,
    typer.Option("--data", metavar="DIR", help="The data directory of a running `cellq up`."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]

# Control characters, line separators, the controls that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def redis_url(data: Path | None) -> str:
    """The Redis of the `cellq up` in `data`; else CELLQ_REDIS_URL; else that of the default directory."""
    if data is None and os.environ.get("CELLQ_REDIS_URL"):
        return Settings().redis_url
    directory = DataDir(data or DEFAULT_DATA)
    if directory.in_use():
        return directory.redis_url
    advice = "start it" if data else "start it, name its directory with --data, or set CELLQ_REDIS_URL"
    raise SetupError(f"No `cellq up` is running in {directory.path}: {advice}.")


def printable(text: str) -> str:
    """One line that a terminal shows and does not act on. Control characters appear as JSON escapes."""
    return _UNPRINTABLE.sub(lambda found: json.dumps(found[0])[1:-1].replace("\x7f", r"\u007f"), text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, a line to a row, never cut or wrapped. None is shown as `-`."""
    lines = [[printable("-" if value is None else str(value)) for value in row] for row in (headers, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        print("  ".join(padded).rstrip())


def print_json(value: object) -> None:
    """One line of JSON. Takes structs and plain values, or `bytes` that are JSON already."""
    if isinstance(value, bytes):
        # Outside its strings, JSON has control characters only as white space.
        text = re.sub(r"[\t\r\n]", "", value.decode())
    else:
        text = json.dumps(value, ensure_ascii=False, default=msgspec.to_builtins)
    print(printable(text), flush=True)


def fail(sentence: str, status: int = 1) -> NoReturn:
    print(printable(sentence), file=sys.stderr)
    sys.exit(status)
