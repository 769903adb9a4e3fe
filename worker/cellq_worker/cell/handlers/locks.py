"""Taking, renewing and releasing a cell's lock. None of it needs the file, or changes `updated_at`."""

from msgspec.structs import replace

from cellq_core.api import shapes
from cellq_core.api.cells import Create
from cellq_core.api.locks import Acquire, ReadLock, Release, Renew, Terms, to_ms
from cellq_core.errors import CellLocked
from cellq_core.positions import rfc3339
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.duty import Lock
from cellq_worker.cell.handlers.lifecycle import DONE, create
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState


def new_lock(cell: CellState, terms: Terms, claim: str) -> Lock:
    """Its token comes from the command's position, so a cell's tokens rise, and none comes twice."""
    ttl_ms = to_ms(terms.ttl_seconds)
    return Lock(cell.new_id(), terms.holder, ttl_ms, cell.ms + ttl_ms, claim)


def shown(lock: Lock, *, erased: bool = False) -> shapes.Lock:
    return shapes.Lock(lock.token, None if erased else lock.holder, rfc3339(lock.expires_ms))


def _answer(lock: Lock) -> Answer:
    erased = encode(shapes.LockResult(shown(lock, erased=True))) if lock.holder else None
    return Answer(encode(shapes.LockResult(shown(lock))), erased=erased)


@writes(Acquire, checks_first=True, metered=True)
def acquire(cell: CellState, op: Acquire) -> Answer:
    if held := (duty := cell.duty).lock:
        if op.claim and op.claim == held.claim:
            return _answer(held)
        raise CellLocked(
            f"The cell is locked until {rfc3339(held.expires_ms)}, unless its holder renews that."
        )
    if not cell.header.incarnation:
        create(cell, op.create or Create())
    cell.duty = replace(duty, lock=(lock := new_lock(cell, op.terms, op.claim)))
    return _answer(lock)


@writes(Renew, checks_first=True, metered=True)
def renew(cell: CellState, op: Renew) -> Answer:
    lock = cell.require_lock(op.token)
    ttl_ms = to_ms(op.ttl_seconds) if op.ttl_seconds else lock.ttl_ms
    lock = replace(lock, ttl_ms=ttl_ms, expires_ms=cell.ms + ttl_ms)
    cell.duty = replace(cell.duty, lock=lock)
    return _answer(lock)


@writes(Release, checks_first=True, metered=True)
def release(cell: CellState, op: Release) -> Answer:
    cell.require_lock(op.token)
    cell.duty = cell.duty.freed(cell.ms, op.done)
    if op.resets_idle:
        cell.reset_idle()
    return Answer(DONE)


@reads(ReadLock)
def read_lock(cell: CellState, op: ReadLock) -> bytes:
    lock = cell.duty.lock
    holder = shapes.Holder(lock.holder, rfc3339(lock.expires_ms), lock.queue or None) if lock else None
    return encode(shapes.HolderResult(holder))
