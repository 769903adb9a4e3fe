"""Which cells a listing or the feed is about."""

from datetime import datetime
from typing import Any, TypedDict

from cellq_core.api.shapes import Outcome
from cellq_core.errors import InvalidRequest


class Filters(TypedDict, total=False):
    # `*` is every kind.
    kind: str
    or_kind: str | None
    id_prefix: str | None
    caller_id: str | None
    outcome: Outcome | None
    open_only: bool
    forked_from: str | None
    run_id: str | None
    # When the cell was created.
    since: datetime | None
    until: datetime | None
    updated_since: datetime | None


def as_fields(filters: Filters) -> dict[str, Any]:
    """The same fields of a request."""
    return {
        name: as_time(name, value) if isinstance(value, datetime) else value
        for name, value in filters.items()
    }


def as_time(what: str, time: datetime) -> str:
    if time.utcoffset() is None:
        raise InvalidRequest(f"`{what}` needs a time zone, as in datetime.now(UTC).")
    return time.isoformat()
