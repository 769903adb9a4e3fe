"""KV: JSON values by key, which follow the active branch."""

from collections.abc import Iterator

from msgspec import Raw

from cellq_core.api.kv import DeleteKv, GetKv, ReadKv, SetKv
from cellq_core.api.shapes import KvValue, KvWritten
from cellq_core.errors import KeyNotFound, VersionConflict
from cellq_worker.cell import changes
from cellq_worker.cell.changes import KV
from cellq_worker.cell.chunks import encode, joined
from cellq_worker.cell.handlers.lifecycle import DONE, bring_to_life
from cellq_worker.cell.registry import Answer, reads, writes
from cellq_worker.cell.state import CellState

_NO_KEY = "The cell has no such KV key."


@writes(SetKv, checks_first=True, metered=True)
def set_kv(cell: CellState, op: SetKv) -> Answer:
    cell.require_open()
    if op.expected_version is not None:
        version = changes.version_of(cell, KV, op.key)
        if version != op.expected_version:
            found = f"at version {version}" if version else "absent"
            raise VersionConflict(f"The KV key is {found}, and expected_version is {op.expected_version}.")
    cell.require_room(changes.size_of(op.key, op.value))
    if not cell.header.incarnation:
        bring_to_life(cell)
    return Answer(encode(KvWritten("ok", changes.put(cell, KV, op.key, op.value))))


@writes(DeleteKv, checks_first=True, metered=True)
def delete_kv(cell: CellState, op: DeleteKv) -> Answer:
    cell.require()
    cell.require_open()
    if not changes.version_of(cell, KV, op.key):
        raise KeyNotFound(_NO_KEY)
    cell.require_room(changes.size_of(op.key, None))
    changes.put(cell, KV, op.key, None)
    return Answer(DONE)


@reads(GetKv)
def get_kv(cell: CellState, op: GetKv) -> bytes:
    found = changes.get(cell, KV, op.key)
    if found is None:
        raise KeyNotFound(_NO_KEY)
    return encode(KvValue(op.key, Raw(found[1]), found[0]))


def members(cell: CellState) -> Iterator[bytes]:
    return (b"%b:%b" % (encode(key), value) for key, _, value in changes.items(cell, KV))


@reads(ReadKv)
def read_kv(cell: CellState, op: ReadKv) -> Iterator[bytes]:
    return joined(b'{"kv":{', members(cell), b"}}")
