"""The checkpoints and writes that a saver has seen stored, and that a run may still build on.

A run has its thread's state in memory. If the thread is deleted, cleared or pruned under it, its next write
would store again what was erased. So each write names a *ground*: a checkpoint that the saver has seen, and
that the cell must still have. Writes can overtake their checkpoint, and then share its ground.

A delta channel's value is only the writes of a checkpoint's ancestors. If one of those has been lost or
deleted, the next checkpoint would read back as another state, and so has to be refused too.

This stands apart from the memos, which a large or busy fleet evicts in the middle of a run.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from langgraph.checkpoint.base.id import uuid6

from cellq_core import threads

_MOST_KEYS = 100_000
_ROOT = threads.namespace_key("")


def delta_channels(metadata: Mapping[str, Any], stored: Collection[str]) -> list[str]:
    """The channels that a checkpoint needs its ancestors for, given those whose values it has `stored`."""
    # LangGraph counts the steps since each delta channel's last snapshot, which is what marks it as one.
    return [name for name in metadata.get("counters_since_delta_snapshot") or () if name not in stored]


@dataclass(slots=True)
class _Checkpoint:
    # The key of each write, and its channel.
    writes: dict[bytes, str] = field(default_factory=dict)
    is_stored: bool = False
    # Its put has begun, and has not succeeded.
    is_pending: bool = False
    # Its parent, or the root graph's checkpoint whose task it belongs to.
    builds_on: bytes | None = None


@dataclass(slots=True)
class _Thread:
    checkpoints: dict[bytes, _Checkpoint] = field(default_factory=dict)
    # The root graph's checkpoint that was last seen stored, unless the thread was found empty since.
    latest: bytes | None = None
    # If it was found empty: the one that had been the latest, and the key of a checkpoint made just then.
    # Lower keys are of runs that began before.
    erased: bytes | None = None
    erased_before: bytes = b""
    # Whether no run has put a first checkpoint since.
    is_empty: bool = False

    def awaits_put(self, checkpoint: bytes) -> bool:
        known = self.checkpoints.get(checkpoint) or _Checkpoint()
        is_new = checkpoint.startswith(_ROOT) and checkpoint > self.erased_before
        return self.is_empty and not self.latest and is_new and not (known.is_pending or known.is_stored)


class Ledger:
    """Forgets the threads that were used longest ago. Threads can share it."""

    def __init__(self) -> None:
        self._cells: OrderedDict[str, _Thread] = OrderedDict()
        self._keys = 0
        self._lock = threading.Lock()

    def note(self, cell: str, checkpoint: bytes, writes: Mapping[bytes, str]) -> None:
        with self._lock:
            known = self._known(cell, checkpoint)
            self._keys += len(writes.keys() - known.writes.keys())
            known.writes.update(writes)
            self._make_room()

    def note_pending(self, cell: str, checkpoint: bytes, builds_on: bytes | None) -> None:
        with self._lock:
            known = self._known(cell, checkpoint)
            known.is_pending, known.is_stored, known.builds_on = True, False, builds_on
            if builds_on is None and checkpoint.startswith(_ROOT):
                self._cells[cell].is_empty = False
            self._make_room()

    def note_in_root(self, cell: str, checkpoint: bytes, root: bytes) -> None:
        """For a write that may have overtaken its subgraph's checkpoint."""
        with self._lock:
            if not (known := self._known(cell, checkpoint)).is_pending:
                known.builds_on = root
            self._make_room()

    def note_stored(self, cell: str, checkpoint: bytes, *, is_latest: bool) -> None:
        with self._lock:
            known = self._known(cell, checkpoint)
            known.is_pending, known.is_stored = False, True
            if is_latest and checkpoint.startswith(_ROOT):
                self._cells[cell].latest = checkpoint
            self._make_room()

    def note_empty(self, cell: str) -> None:
        """A run that starts now builds on nothing."""
        with self._lock:
            if (thread := self._cells.get(cell)) and thread.latest:
                thread.erased, thread.erased_before = thread.latest, threads.checkpoint_key("", str(uuid6()))
                thread.latest, thread.is_empty = None, True

    def awaits_put(self, cell: str, checkpoint: bytes) -> bool:
        """Whether only the checkpoint's put can tell if it starts the thread anew, or is an older run's."""
        with self._lock:
            return self._cells.get(cell, _Thread()).awaits_put(checkpoint)

    def ground(self, cell: str, checkpoint: bytes) -> bytes | None:
        """What the cell must have to take this checkpoint, or a write to it."""
        with self._lock:
            return next(reversed(self._lineage(cell, checkpoint)), None)

    def grounds(self, cell: str, checkpoint: bytes) -> list[bytes]:
        """All that can stand for the ground. Pruning may have left only a checkpoint that builds on it."""
        with self._lock:
            found = self._lineage(cell, checkpoint)
            checkpoints = self._cells[cell].checkpoints if found else {}
            pending = (
                key for key, each in checkpoints.items() if each.is_pending and each.builds_on in found
            )
            return [*found, *pending]

    def relied_on(self, cell: str, checkpoint: bytes, channels: Collection[str]) -> list[bytes]:
        """The keys of the checkpoint and of its writes to these channels, as far as they were seen."""
        with self._lock:
            known = self._cells.get(cell, _Thread()).checkpoints.get(checkpoint)
            if known is None or not channels:
                return []
            return [checkpoint, *(key for key, channel in known.writes.items() if channel in channels)]

    def forget_writes(self, cell: str, checkpoint: bytes) -> None:
        with self._lock:
            if known := self._cells.get(cell, _Thread()).checkpoints.get(checkpoint):
                self._keys -= len(known.writes)
                known.writes = {}

    def forget_checkpoint(self, cell: str, checkpoint: bytes) -> None:
        with self._lock:
            if (thread := self._cells.get(cell)) and checkpoint in thread.checkpoints:
                self._keys -= 1 + len(thread.checkpoints.pop(checkpoint).writes)
                if not thread.checkpoints:
                    del self._cells[cell]

    def _lineage(self, cell: str, checkpoint: bytes) -> list[bytes]:
        """From the checkpoint back to one that was seen stored. Empty if it builds on none."""
        thread, found = self._cells.get(cell, _Thread()), [checkpoint]
        while (known := thread.checkpoints.get(found[-1])) and not known.is_stored:
            if known.builds_on is None or known.builds_on in found:
                break
            found.append(known.builds_on)
        if known and (known.is_stored or known.is_pending):
            return found if known.is_stored else []
        is_older = found[-1] < thread.erased_before
        ground = thread.erased if is_older or thread.awaits_put(checkpoint) else thread.latest
        return [*found, ground] if ground else []

    def _known(self, cell: str, checkpoint: bytes) -> _Checkpoint:
        thread = self._cells.get(cell) or self._cells.setdefault(cell, _Thread())
        self._cells.move_to_end(cell)
        if checkpoint not in thread.checkpoints:
            thread.checkpoints[checkpoint] = _Checkpoint()
            self._keys += 1
        return thread.checkpoints[checkpoint]

    def _make_room(self) -> None:
        while self._keys > _MOST_KEYS:
            _, thread = self._cells.popitem(last=False)
            self._keys -= sum(1 + len(known.writes) for known in thread.checkpoints.values())
