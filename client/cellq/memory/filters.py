"""Which memories a search, a list or a deletion is about."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, TypedDict

from cellq.filters import as_time
from cellq_core.api.listing import bound_ms
from cellq_core.api.memory import names
from cellq_core.api.memory.commands import Filter
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext


class MemoryFilters(TypedDict, total=False):
    type: str | None
    # Of several, a memory must have all.
    tag: str | Sequence[str] | None
    session_id: str | None
    agent_id: str | None
    # By default the handle's; `*` is everybody's.
    caller_id: str | None
    # Members at the top of a memory's metadata.
    metadata: Mapping[str, str | int | float | bool | None]
    # On `occurred_at`, or without one on `created_at`.
    since: datetime | None
    until: datetime | None


def _as_text(value: object) -> str:
    if not isinstance(value, str | int | float | None):
        raise InvalidRequest("A filter on metadata compares text, numbers, booleans and None.")
    return value if isinstance(value, str) else jsontext.dumps(value).decode()


def read_filters(given: MemoryFilters, caller_id: str | None) -> tuple[Filter, dict[str, Any]]:
    """As a command has them, and as a query."""
    if unknown := given.keys() - MemoryFilters.__optional_keys__:
        raise TypeError(f"There is no filter {min(unknown)!r}.")
    tag, agent = given.get("tag"), given.get("agent_id")
    query: dict[str, Any] = {
        "type": given.get("type"),
        "tag": tag if isinstance(tag, str | None) else list(tag),
        "session_id": given.get("session_id"),
        "agent_id": names.agent_id(agent) if agent and isinstance(agent, str) else agent,
        "caller_id": caller_id if given.get("caller_id") is None else given["caller_id"],
    }
    members = {key: _as_text(value) for key, value in (given.get("metadata") or {}).items()}
    times = {"since": given.get("since"), "until": given.get("until")}
    spelt = {name: as_time(name, time) for name, time in times.items() if time is not None}
    bounds: dict[str, Any] = {f"{name}_ms": bound_ms(name, text) for name, text in spelt.items()}
    wanted = Filter(**query, metadata=members, **bounds)
    return wanted, query | spelt | {f"metadata.{key}": value for key, value in members.items()}
