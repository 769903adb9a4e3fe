"""Keeping what fails for one cell from stopping work that goes over many."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import apsw

from cellq_worker.protocol.tenure import Setback

T = TypeVar("T")

# What SQLite says of a value that it will not take.
_BAD_VALUE = apsw.ConstraintError, apsw.MismatchError, apsw.SQLError, apsw.TooBigError


class CellFault(Exception):
    """Work of the shard's own fails for this cell, though its commands apply. The text reaches users."""


def is_cells_fault(error: Exception) -> bool:
    """Whether a cell's contents may be the cause, rather than the disk, Redis or the bucket."""
    return isinstance(error, _BAD_VALUE) or not isinstance(error, OSError | apsw.Error | Setback)


def failing(cells: Mapping[str, T], work: Callable[[Mapping[str, T]], object]) -> dict[str, Exception]:
    """Do the work for all cells at once, or else by halves. Returns the cells that fail it alone."""
    try:
        work(cells)
    except Exception as error:
        if not (cells and is_cells_fault(error)):
            raise
        if len(cells) == 1:
            return dict.fromkeys(cells, error)
        pairs, half = list(cells.items()), len(cells) // 2
        return failing(dict(pairs[:half]), work) | failing(dict(pairs[half:]), work)
    return {}
