"""The checkpoints and writes that a saver has seen stored, and that a run may still build on.

A checkpoint holds the whole value of an ordinary channel, so it can be stored whatever became of the thread.
A delta channel's value is only the writes of the checkpoint's ancestors. If those have been lost or deleted
under a run, its next checkpoint would read back as another state, and so has to be refused.

This stands apart from the memos, which a large or busy fleet evicts in the middle of a run.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

_MOST_KEYS = 100_000


def delta_channels(metadata: Mapping[str, Any], stored: Collection[str]) -> list[str]:
    """The channels that a checkpoint needs its ancestors for, given those whose values it has `stored`."""
    # LangGraph counts the steps since each delta channel's last snapshot, which is what marks it as one.
    return [name for name in metadata.get("counters_since_delta_snapshot") or () if name not in stored]


class Ledger:
    """Forgets the threads that were used longest ago. Threads can share it."""

    def __init__(self) -> None:
        # By cell and checkpoint: the key of each write, and its channel.
        self._cells: OrderedDict[str, dict[bytes, dict[bytes, str]]] = OrderedDict()
        self._keys = 0
        self._lock = threading.Lock()

    def note(self, cell: str, checkpoint: bytes, writes: Mapping[bytes, str]) -> None:
        with self._lock:
            checkpoints = self._cells.setdefault(cell, {})
            self._cells.move_to_end(cell)
            if checkpoint in checkpoints:
                self._keys -= 1 + len(checkpoints[checkpoint])
            checkpoints.setdefault(checkpoint, {}).update(writes)
            self._keys += 1 + len(checkpoints[checkpoint])
            while self._keys > _MOST_KEYS:
                self._drop(next(iter(self._cells)))

    def relied_on(self, cell: str, checkpoint: bytes, channels: Collection[str]) -> list[bytes]:
        """The keys of the checkpoint and of its writes to these channels, as far as they were seen."""
        with self._lock:
            writes = self._cells.get(cell, {}).get(checkpoint)
            if writes is None or not channels:
                return []
            return [checkpoint, *(key for key, channel in writes.items() if channel in channels)]

    def forget_checkpoint(self, cell: str, checkpoint: bytes) -> None:
        with self._lock:
            if checkpoint in (checkpoints := self._cells.get(cell, {})):
                self._keys -= 1 + len(checkpoints.pop(checkpoint))
                if not checkpoints:
                    del self._cells[cell]

    def forget(self, cell: str) -> None:
        with self._lock:
            self._drop(cell)

    def _drop(self, cell: str) -> None:
        self._keys -= sum(1 + len(writes) for writes in self._cells.pop(cell, {}).values())
