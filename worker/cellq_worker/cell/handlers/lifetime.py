"""When a cell's id was last written, deleted and created."""

from cellq_core.api.erasures import Lifetime, ReadLifetime
from cellq_worker.cell import receipts
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState


@reads(ReadLifetime, needs_cell=False)
def read_lifetime(cell: CellState, op: ReadLifetime) -> bytes:
    header = cell.header
    receipt = None if op.key is None else receipts.find(cell, op.key, cell.ms)
    key_position = receipt.position if receipt else 0
    return encode(
        Lifetime(header.position, header.deleted_position, cell.description.created_ms, key_position)
    )
