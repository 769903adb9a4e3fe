"""Reading many numbers from SQLite at once.

Each step of a statement lets go of the GIL and has to win it back from the shard loop. So rows are gathered
into one JSON array inside SQLite, in a single step.
"""

import apsw
import msgspec
import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


def column(db: apsw.Connection, select: str, values: "apsw.Bindings" = ()) -> Numbers:
    """The integers that a query of one column gives."""
    gather = f"WITH found (item) AS ({select}) SELECT json_group_array(item) FROM found"
    return np.array(msgspec.json.decode(db.execute(gather, values).get), np.int64)
