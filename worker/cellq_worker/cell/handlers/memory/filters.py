"""A filter of memories, as SQL."""

from typing import NamedTuple

from cellq_core.api.memory.commands import Filter
from cellq_core.api.memory.names import EVERY_CALLER
from cellq_core.positions import rfc3339
from cellq_worker.cell.handlers.memory import index
from cellq_worker.cell.handlers.memory.layout import IS_UNOWNED_SUMMARY
from cellq_worker.cell.state import CellState

# A member of the metadata as a query spells it: text as itself, and another plain value as its JSON.
_MEMBER = """EXISTS (SELECT 1 FROM json_each(CAST(metadata AS TEXT)) AS member
  WHERE key = :key{0} AND :value{0} =
  CASE WHEN member.type IN ('true', 'false', 'null') THEN member.type ELSE CAST(atom AS TEXT) END)"""


class Wanted(NamedTuple):
    """SQL on `memories`, and its values."""

    where: str
    values: dict[str, str | int]
    # Whose memories; None for everybody's.
    owners: list[int] | None
    # Whether it leaves out some of their live memories.
    narrows: bool
    # Whether it also leaves out the summaries that have no owner.
    is_for_caller: bool

    @property
    def of_owners(self) -> str:
        return _of(self.owners)


def _of(owners: list[int] | None) -> str:
    return f"owner IN ({'SELECT owner FROM owners' if owners is None else ', '.join(map(str, owners))})"


def wanted_by(cell: CellState, given: Filter, *, with_unowned: bool = True) -> Wanted:
    owners = None
    if given.caller_id != EVERY_CALLER:
        own = index.owner_of(cell, given.caller_id)
        owners = [*{*([0] if with_unowned else []), *([] if own is None else [own])}]
    values: dict[str, str | int] = {
        name: value for name in ("type", "session_id", "agent_id") if (value := getattr(given, name))
    }
    tests = [f"{name} = :{name}" for name in values]
    for number, tag in enumerate(given.tags):
        values[f"tag{number}"] = tag
        tests.append(f"number IN (SELECT number FROM tags WHERE {_of(owners)} AND tag = :tag{number})")
    for name, sign, ms in ("since", ">=", given.since_ms), ("until", "<=", given.until_ms):
        if ms is not None:
            values[name] = rfc3339(ms)
            tests.append(f"ifnull(occurred_at, created_at) {sign} :{name}")
    for number, (key, value) in enumerate(given.metadata.items()):
        values |= {f"key{number}": key, f"value{number}": value}
        tests.append(_MEMBER.format(number))
    whose = [_of(owners)] if tests or owners is not None else []
    is_for_caller = given.caller_id not in (None, EVERY_CALLER)
    if is_for_caller:
        whose.append(f"NOT ({IS_UNOWNED_SUMMARY})")
    is_live = "number NOT IN (SELECT number FROM memories WHERE expires_ms <= :now_ms)"
    return Wanted(
        " AND ".join([*whose, is_live, *tests]),
        values | {"now_ms": cell.ms},
        owners,
        bool(tests),
        is_for_caller,
    )
