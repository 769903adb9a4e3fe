"""The cell state machine: a function of its commands that needs a SQLite file and nothing else.

`file` applies commands, and `outline` answers the plainest without one. `tree` holds the history, and
`handlers` has a module per topic. No code here reads a clock, a setting or a source of randomness.
"""

from cellq_worker.cell.costs import Costly
from cellq_worker.cell.file import CellFile
from cellq_worker.cell.handling import Applied
from cellq_worker.cell.outline import Outline
from cellq_worker.cell.schema import BadCellFile
from cellq_worker.cell.views import check_file, content_digest, read_identity, read_missing, read_view

__all__ = [
    "Applied",
    "BadCellFile",
    "CellFile",
    "Costly",
    "Outline",
    "check_file",
    "content_digest",
    "read_identity",
    "read_missing",
    "read_view",
]
