"""Whose a run is."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID


def caller_in(*sources: Mapping[str, Any]) -> str | None:
    """From a run's `configurable`, or a checkpoint's metadata. A graph may use the name otherwise."""
    found = (source.get("caller_id") for source in sources)
    return next((str(each) for each in found if isinstance(each, str | int | UUID) and each != ""), None)
