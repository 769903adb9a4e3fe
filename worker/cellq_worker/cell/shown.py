"""Results that show the cell itself, and what their receipts keep of its name, metadata and summary."""

from collections.abc import Callable
from io import BytesIO

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from cellq_core.api import shapes
from cellq_core.json import jsontext
from cellq_core.json.jsonstream import JsonStream
from cellq_worker.cell import quotes
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import Answer, repeats
from cellq_worker.cell.state import CellState

REDACTED = b'{"redacted":true}'

_COPIED_BYTES = 4096
_BLANKS = {"name": "", "metadata": Raw(b"{}"), "summary": None}


class _Memo(Struct, omit_defaults=True):
    """A `CellResult`, in which the fields named `quoted` are blank."""

    cell: shapes.Cell
    quoted: list[str] = []


_MEMO = msgspec.json.Decoder(_Memo)


def answer_with_cell(cell: CellState) -> Answer:
    shape, about = cell.shape(), cell.description
    erased = replace(
        shape, name=cell.id, metadata=Raw(REDACTED), kind="session", caller_id=None, summary=None
    )
    answer = Answer(encode(_Memo(shape)), erased=encode(_Memo(erased)))
    fields = {
        "name": about.name.encode(),
        "metadata": about.metadata,
        "summary": (about.summary or "").encode(),
    }
    if long := {field: value for field, value in fields.items() if len(value) > _COPIED_BYTES}:
        blanked = replace(shape, **{field: _BLANKS[field] for field in long})
        answer.form, answer.memo, answer.quotes = "cell", encode(_Memo(blanked, list(long))), long
    return answer


@repeats("cell")
def repeat_cell(cell: CellState, op: object, position: int, packed: bytes) -> bytes:
    memo = jsontext.decode(_MEMO, packed)
    for field in memo.quoted:
        value = quotes.find(cell, field, position)
        setattr(memo.cell, field, Raw(value) if field == "metadata" else value.decode())
    return encode(_Memo(memo.cell))


def rewrite_metadata(cell: CellState, change: Callable[[bytes], bytes]) -> None:
    """Change the metadata that the cell has, and all that its receipts show it to have had."""
    if (metadata := change(cell.description.metadata)) != cell.description.metadata:
        cell.description = replace(cell.description, metadata=metadata)
    quotes.rewrite(cell, "metadata", change)
    _rewrite_shown(cell, lambda shown: replace(shown, metadata=Raw(change(bytes(shown.metadata)))))


def without_derived(metadata: bytes) -> bytes:
    # The name may be spelled with escapes.
    may_have = b'"derived"' in metadata or rb"\u00" in metadata
    if may_have and (stream := JsonStream(BytesIO(metadata))).peek() == b"{":
        members = [(name, stream.value()) for name in stream.keys()]  # noqa: SIM118
        kept = [b"%b:%b" % (jsontext.dumps(name), value) for name, value in members if name != "derived"]
        if len(kept) < len(members):
            return b"{%b}" % b",".join(kept)
    return metadata


def forget_summary(cell: CellState) -> None:
    """Take the summary out of the cell, and out of all that its receipts show."""
    cell.description = replace(cell.description, summary=None)
    quotes.rewrite(cell, "summary", lambda _: b"")
    _rewrite_shown(cell, lambda shown: replace(shown, summary=None))


def _rewrite_shown(cell: CellState, change: Callable[[shapes.Cell], shapes.Cell]) -> None:
    key = ""
    while row := cell.run(
        "SELECT key, body FROM receipts WHERE key > ? AND substr(erased, 1, 8) = ? ORDER BY key LIMIT 1",
        (key, b'{"cell":'),
    ).get:
        key, memo = row[0], jsontext.decode(_MEMO, row[1])
        if (changed := change(memo.cell)) != memo.cell:
            memo.cell = changed
            cell.run("UPDATE receipts SET body = ? WHERE key = ?", (encode(memo), key))
