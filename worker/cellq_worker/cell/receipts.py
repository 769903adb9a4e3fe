"""Receipts: what each command answered, by its key, for a day of log time.

Whether a receipt counts depends only on positions, never on whether it has been swept away yet. So sweeping
can follow commits, which differ from one replay to the next, and needs no index by age.
"""

from typing import NamedTuple

import msgspec

from cellq_core import limits
from cellq_core.api.base import Write
from cellq_core.errors import IdempotencyMismatch, error_for
from cellq_core.positions import ms_of, position_at
from cellq_worker.cell import quotes
from cellq_worker.cell.registry import REPEATERS, Answer
from cellq_worker.cell.state import ROW_BYTES, SWEEP_PART, CellState, read_part, write_part

_KEEP = "INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?, ?, ?)"
_SWEEP_ROWS = 64


class Receipt(NamedTuple):
    position: int
    digest: bytes
    code: str | None
    form: str | None
    erased: bytes | None
    body: bytes


def oldest_position(ms: int) -> int:
    """The lowest position whose receipt still counts at that time."""
    return position_at(ms - limits.RECEIPT_MS)


def find(cell: CellState, key: str, ms: int) -> Receipt | None:
    if cell.highest_key is None:
        cell.highest_key = cell.run("SELECT max(key) FROM receipts").get or ""
    # The keys that cellq makes rise with time, so most commands need no look.
    if key > cell.highest_key:
        return None
    row = cell.run(
        "SELECT position, digest, code, form, erased, body FROM receipts WHERE key = ?", (key,)
    ).get
    return None if row is None or row[0] < oldest_position(ms) else Receipt(*row)


def repeat(cell: CellState, receipt: Receipt, digest: bytes, op: Write | None) -> bytes:
    """Return or raise what the first command with this key did."""
    if digest != receipt.digest:
        raise IdempotencyMismatch("This idempotency key was already used for a different request.")
    if receipt.code:
        raise error_for(receipt.code, receipt.body.decode())
    cell.echoed_bytes = 0
    body = receipt.erased if receipt.erased is not None and cell.expired else receipt.body
    return REPEATERS[receipt.form](cell, op, receipt.position, body) if receipt.form else body


def keep(cell: CellState, key: str, digest: bytes, answer: Answer, code: str | None = None) -> None:
    body = answer.memo if answer.form else answer.body
    row = key, cell.header.position, digest, code, answer.form, answer.erased, body
    cell.insert_later(_KEEP, [row], ROW_BYTES + len(body))
    if answer.quotes:
        quotes.keep(cell, answer.quotes, oldest_position(cell.ms))
    if cell.highest_key is not None and key > cell.highest_key:
        cell.highest_key = key


def scrub(cell: CellState) -> None:
    cell.run("UPDATE receipts SET body = erased, erased = NULL WHERE erased IS NOT NULL")


def sweep(cell: CellState, commands: int) -> None:
    """Remove the expired among the next few receipts, going round faster than `commands` added them."""
    stored = read_part(cell.db, SWEEP_PART)
    start = msgspec.msgpack.decode(stored) if stored else ""
    end = cell.run(
        "SELECT key FROM receipts WHERE key >= ? ORDER BY key LIMIT 1 OFFSET ?",
        (start, _SWEEP_ROWS + 4 * commands),
    ).get
    oldest = oldest_position(ms_of(cell.header.position))
    quotes.sweep(cell, oldest)
    # Any blob sorts after all text.
    cell.run(
        "DELETE FROM receipts WHERE key >= ? AND key < ifnull(?, x'') AND position < ?",
        (start, end, oldest),
    )
    if (end or "") != start:
        write_part(cell.db, SWEEP_PART, end or "")
