"""Exporting a copy of a cell that no log leads to, and checking that an import takes the document."""

from contextlib import closing
from pathlib import Path

from cellq_core import limits
from cellq_core.api.seeds import Seed
from cellq_core.api.transfer import Export, Import
from cellq_core.identity import INTERNAL_PREFIX
from cellq_core.positions import ms_of
from cellq_worker.cell.file import CellFile
from cellq_worker.cell.handlers import deletion
from cellq_worker.cell.schema import BadCellFile


def write_export(file: CellFile, document: Path, ms: int) -> None:
    """As of the time `ms`, even if the cell would have expired by then."""
    file.amend(deletion.revive, ms)
    result = file.read(Export(), ms)
    with document.open("wb") as target:
        target.writelines([result] if isinstance(result, bytes) else result)


def check_round_trip(file: CellFile) -> None:
    """Raises `BadCellFile` unless the cell can be exported and imported. It leaves files beside the copy."""
    header = file.outline().header
    # A branch of memories has no export.
    if not header.incarnation or header.cell_id.startswith(INTERNAL_PREFIX):
        return
    write_export(file, document := file.path.with_name("export.json"), ms_of(file.position))
    op = Import(b"", revised=True, seed=Seed(expires_ms=limits.INTEGER))
    with closing(CellFile(file.path.with_name("imported"), header.workspace, "copy", shared=False)) as copy:
        applied = copy.apply(file.position + 1, "import", op.fingerprint(), op, document)
    if applied.code:
        raise BadCellFile(applied.body.decode())
