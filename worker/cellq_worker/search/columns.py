"""Reading many numbers from SQLite at once.

Each step of a statement lets go of the GIL and has to win it back from the shard loop. So rows are gathered
into one JSON array inside SQLite, in a single step.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import apsw
import msgspec
import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Source(Protocol):
    """A snapshot of a branch of memories."""

    path: Path

    @property
    def db(self) -> apsw.Connection: ...


class Counters(Protocol):
    memories: int
    # How many vectors were ever added, and removed.
    last_serial: int
    removed_vectors: int


def numbers_in(array: str) -> Numbers:
    return np.array(msgspec.json.decode(array), np.int64)


def column(cell: Source, select: str, values: Sequence[str] | Mapping[str, str] = ()) -> Numbers:
    """The integers that a query of one column gives."""
    gather = f"WITH found (item) AS ({select}) SELECT json_group_array(item) FROM found"
    return numbers_in(cell.db.execute(gather, values).get)
