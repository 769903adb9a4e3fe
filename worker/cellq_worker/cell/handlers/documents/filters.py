"""Whether a document's value passes a filter.

A filter is a pattern of the value: an object fits an object that has fitting members, an array fits item by
item, and anything else must be equal. An object of operators compares instead. A name with dots leads
into objects, unless there is a member of that very name. `$and` and `$or` join several filters.
"""

import operator
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from cellq_core import limits
from cellq_core.api.documents import JOINERS, is_comparison

_ORDERINGS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


def passes(value: Any, wanted: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(_holds(value, name, part) for name, part in wanted.items())


def _holds(value: Any, name: str, wanted: Any) -> bool:
    if name in JOINERS:
        return (all if name == "$and" else any)(passes(value, each) for each in wanted)
    for step in [name] if name in value else name.split(".", limits.NESTING_LEVELS):
        value = value.get(step) if isinstance(value, dict) else None
    return _fits(value, wanted)


def _fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        if is_comparison(wanted):
            return all(_compare(value, name, operand) for name, operand in wanted.items())
        return passes(value, wanted)
    if isinstance(wanted, list):
        return isinstance(value, list) and len(value) == len(wanted) and all(map(_fits, value, wanted))
    return _equal(value, wanted)


def _equal(value: Any, other: Any) -> bool:
    """As in JSON, where true is not 1."""
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(_equal(part, other[name]) for name, part in value.items())
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_equal, value, other))
    return bool(value == other) and isinstance(value, bool) == isinstance(other, bool)


def _number(value: Any) -> Decimal | None:
    """A number, or text that is one, with all its digits."""
    if isinstance(value, str | int | float | Decimal) and not isinstance(value, bool):
        with suppress(InvalidOperation):
            if (number := Decimal(str(value))).is_finite() or not isinstance(value, str):
                return number
    return None


def _compare(value: Any, name: str, operand: Any) -> bool:
    if name not in _ORDERINGS:
        return _equal(value, operand) == (name == "$eq")
    if (left := _number(value)) is not None and (right := _number(operand)) is not None:
        return bool(_ORDERINGS[name](left, right))
    # Text that is no number, such as a date, is ordered as text. Nothing else has an order.
    return isinstance(value, str) and isinstance(operand, str) and _ORDERINGS[name](value, operand)
