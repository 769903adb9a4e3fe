"""The events that are part of a cell's conversation, each with a number that gives its place there.

That is the active branch, and the number is the sequence. Only a thread's has an order of its own.
"""

from collections.abc import Iterator
from typing import Any

from cellq_core.transcript.reading import ADK_EVENT, ENTRY, ITEM, MESSAGE_ROLES, TOOL_CALL, TOOL_RESULT
from cellq_worker.cell import events, paths, tree
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import conversation

_ENTRIES = f"event_type GLOB '{ENTRY}*'"
MESSAGES = f"({events.of_types(*MESSAGE_ROLES)} OR {_ENTRIES})"
_TYPES = *MESSAGE_ROLES, TOOL_CALL, TOOL_RESULT, ADK_EVENT
ALL = f"({events.of_types(*_TYPES)} OR {_ENTRIES} OR event_type GLOB '{ITEM}*')"


class Spoken:
    def __init__(self, cell: CellState, shown_types: list[str] | None = None) -> None:
        self._cell, self._shown_types = cell, shown_types
        self.is_thread = conversation.has_messages(cell)

    def shows(self, event_type: str) -> bool:
        return self._shown_types is None or event_type in self._shown_types

    def scan(self, columns: str, where: str, first: int = 1, descending: bool = False) -> Iterator[Any]:
        """Each row starts with its number."""
        where = events.only_shown(where, self._shown_types)
        if self.is_thread:
            return conversation.scan(self._cell, columns, where, descending)
        return events.scan(
            self._cell, f"sequence, {columns}", first=first, where=where, descending=descending
        )

    def system_messages(self, first: int, last: int) -> Iterator[int]:
        if not self.shows(tree.SYSTEM_MESSAGE):
            return iter(())
        if not self.is_thread:
            return paths.landmarks(self._cell, tree.SYSTEM_MESSAGE, first, last)
        rows = self.scan("0", events.of_types(tree.SYSTEM_MESSAGE))
        return (number for number, _ in rows if first <= number <= last)

    def get(self, number: int, columns: str) -> Any:
        sequence = conversation.sequence_at(self._cell, number) if self.is_thread else number
        return events.by_sequence(self._cell, sequence, columns)
