"""When a cell's id was last written, deleted and created."""

from cellq_core.api.erasures import Lifetime, ReadLifetime
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.registry import reads
from cellq_worker.cell.state import CellState


@reads(ReadLifetime, needs_cell=False)
def read_lifetime(cell: CellState, op: ReadLifetime) -> bytes:
    header = cell.header
    return encode(Lifetime(header.position, header.deleted_position, cell.description.created_ms))
