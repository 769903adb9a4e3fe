"""Writing many rows from a thread."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice

import apsw

_ROWS_A_STATEMENT = 128


def insert(db: apsw.Connection, start: str, rows: "Iterable[Sequence[apsw.SQLiteValue]]") -> None:
    """`start` is a statement up to its VALUES. Each statement must win the GIL back, so they are few."""
    waiting = iter(rows)
    while some := list(islice(waiting, _ROWS_A_STATEMENT)):
        marks = f"({', '.join('?' * len(some[0]))})"
        values = list(chain.from_iterable(some))
        db.execute(
            f"{start} VALUES {', '.join([marks] * len(some))}",
            values,
            can_cache=len(some) in (1, _ROWS_A_STATEMENT),
        )
