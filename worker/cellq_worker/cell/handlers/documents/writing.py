"""Storing, deleting and expiring documents. Reads pass over an expired one; a chore then erases it."""

from itertools import islice

import msgspec

from cellq_core.api.documents import KIND, Expired, ExpireDocuments, NewDocument, WriteDocuments
from cellq_core.errors import InvalidRequest
from cellq_worker.cell import records
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.handlers.documents import layout
from cellq_worker.cell.handlers.documents.layout import CALLER, DOCUMENT, EXPIRY, NAMESPACE, VECTORS, Stored
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, chore, writes
from cellq_worker.cell.state import CellState

_EXPIRE_AT_ONCE = 200
_VERSIONS_A_REFRESH = 2


def _save(cell: CellState, name: bytes, stored: Stored) -> None:
    """Store the document, with its TTL running from now."""
    if stored.expires_ms is not None:
        records.delete_key(cell, layout.expiry_key(name, stored.expires_ms), erase=False)
    stored.expires_ms = None if stored.ttl_ms is None else cell.ms + stored.ttl_ms
    if stored.expires_ms is not None:
        records.put(cell, layout.expiry_key(name, stored.expires_ms), b"")
    # With no caller it is stored as in format 1, whose commands must give the same bytes when replayed.
    fields = msgspec.structs.astuple(stored)
    records.put(cell, DOCUMENT + name, msgspec.msgpack.encode(fields if stored.caller else fields[:-1]))


def _give(cell: CellState, name: bytes, stored: Stored, caller: bytes) -> None:
    """What an earlier caller put here is erased now, since their deletion would not find it."""
    if stored.caller and stored.caller != caller:
        records.delete_key(cell, CALLER + stored.caller + name)
    if caller and stored.caller != caller:
        if cell.description.kind != KIND:
            raise InvalidRequest(f"A document has a caller_id only in a cell of the kind {KIND!r}.")
        records.put(cell, CALLER + caller + name, b"")
    stored.caller = caller


def remove_callers(cell: CellState, caller_id: str) -> int:
    """Erase this caller's documents, and count them."""
    return remove_marked(cell, layout.caller_mark(caller_id))


def remove_marked(cell: CellState, mark: bytes) -> int:
    """Takes a `caller_mark`."""
    prefix, count = CALLER + mark, 0
    while key := records.first_key(cell, records.with_prefix(prefix)):
        if stored := layout.load(cell, name := key.removeprefix(prefix)):
            count += stored.is_live(cell.ms)
            _remove(cell, name, stored)
        records.delete_key(cell, key)
    return count


def _remove(cell: CellState, name: bytes, stored: Stored) -> None:
    for key in (DOCUMENT + name, VECTORS + name, *layout.order_keys(name, stored)):
        records.delete_key(cell, key)
    if stored.expires_ms is not None:
        records.delete_key(cell, layout.expiry_key(name, stored.expires_ms))
    _give(cell, name, stored, b"")
    path, _ = layout.split_name(name)
    if records.first_key(cell, layout.in_namespace(path)) is None:
        records.delete_key(cell, NAMESPACE + path)


def _put(cell: CellState, new: NewDocument) -> None:
    name = layout.name_of(new.namespace, new.key)
    stored = layout.load(cell, name)
    if stored and not stored.is_live(cell.ms):
        _remove(cell, name, stored)
        stored = None
    if stored is None:
        namespace = NAMESPACE + layout.path_of(new.namespace)
        if not records.version_of(cell, namespace):
            records.put(cell, namespace, b"")
        stored = Stored(0, cell.ms, cell.ms, None, None, b"")
    else:
        for key in layout.order_keys(name, stored):
            records.delete_key(cell, key, erase=False)
    stored.created_ms = stored.created_ms if new.created_ms is None else new.created_ms
    stored.updated_ms = cell.ms if new.updated_ms is None else new.updated_ms
    stored.ordinal, stored.ttl_ms, stored.value = cell.header.record_version, new.ttl_ms, new.value
    records.put(cell, layout.order_keys(name, stored)[0], name)
    _give(cell, name, stored, layout.caller_mark(new.caller_id))
    _save(cell, name, stored)
    if new.vectors:
        records.put(cell, VECTORS + name, msgspec.msgpack.encode(new.vectors))
    else:
        records.delete_key(cell, VECTORS + name, erase=False)


def _refresh(cell: CellState, names: list[bytes]) -> None:
    """Only the first and last mention of a name rewrite its document. Those between just use up versions."""
    last = {name: index for index, name in enumerate(names)}
    running: dict[bytes, bool] = {}
    for index, name in enumerate(names):
        if name in running and index < last[name]:
            cell.header.record_version += _VERSIONS_A_REFRESH * running[name]
        elif (stored := layout.load(cell, name)) and stored.ttl_ms is not None and stored.is_live(cell.ms):
            _save(cell, name, stored)
            running[name] = stored.is_live(cell.ms)
        else:
            running[name] = False


@writes(WriteDocuments, metered=True)
def write_documents(cell: CellState, op: WriteDocuments) -> Answer:
    if op.put:
        cell.require_open()
        if not cell.header.incarnation:
            bring_to_life(cell, kind=KIND)
    _refresh(cell, [layout.name_of(each.namespace, each.key) for each in op.refresh])
    for name in dict.fromkeys(layout.name_of(each.namespace, each.key) for each in op.delete):
        if stored := layout.load(cell, name):
            _remove(cell, name, stored)
    for new in op.put:
        _put(cell, new)
    return Answer(DONE)


@writes(ExpireDocuments, metered=True)
def expire_documents(cell: CellState, op: ExpireDocuments) -> Answer:
    span = EXPIRY, layout.expiry_key(b"", cell.ms + 1)
    for key, _, _ in list(islice(records.scan(cell, span, values=False), _EXPIRE_AT_ONCE)):
        _, name = layout.split_expiry(key)
        if (stored := layout.load(cell, name)) and not stored.is_live(cell.ms):
            _remove(cell, name, stored)
        records.delete_key(cell, key)
    return Answer(encode(Expired(records.first_key(cell, span) is not None)))


@chore("expire_documents")
def expiry_due_ms(cell: CellState) -> int | None:
    # The header settles it for every cell without records, and one index lookup for the rest.
    key = records.first_key(cell, records.with_prefix(EXPIRY)) if cell.header.record_version else None
    return None if key is None else layout.split_expiry(key)[0]
