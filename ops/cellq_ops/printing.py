"""Output that keeps users' text as text."""

import json
import re
from collections.abc import Iterable, Sequence

import msgspec
from rich.cells import cell_len

# Control characters, line separators, the controls that reorder text, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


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
