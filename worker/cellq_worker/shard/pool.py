"""The bounds on a worker's cells: how many are open, are watched by Litestream, and stay on its disk."""

import resource
from collections import OrderedDict
from contextlib import suppress
from typing import Protocol

# An open cell has three files, and SQLite keeps two descriptors of the replica check's until the cell closes.
# A watched cell holds seven in Litestream.
_DESCRIPTORS_A_CELL = 5
_SPARE_DESCRIPTORS = 256
_MOST_WATCHED = 256
_MOST_ON_DISK = 20_000


class Member(Protocol):
    def shelve(self) -> None:
        """Commit and close the file, unless it is in use."""

    def evict(self) -> bool:
        """Remove the local file, unless it is in use."""


def raise_descriptor_limit() -> int:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 2**16) if hard > 0 else 2**13, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class Pool:
    def __init__(self, open_cells: int, cache_bytes: int, descriptors: int) -> None:
        usable = max(descriptors - _SPARE_DESCRIPTORS, descriptors // 4)
        self._most_open = min(open_cells, usable // _DESCRIPTORS_A_CELL)
        self._cache_bytes = cache_bytes
        self.most_watched = min(_MOST_WATCHED, usable // 8)
        self.watched: set[Member] = set()
        # Both are in order of last use.
        self.open: OrderedDict[Member, None] = OrderedDict()
        self._closed: dict[Member, int] = {}
        self._closed_bytes = 0

    def make_room(self) -> None:
        for _ in range(len(self.open)):
            if len(self.open) < self._most_open:
                return
            oldest = next(iter(self.open))
            self.open.move_to_end(oldest)
            oldest.shelve()

    def opened(self, member: Member) -> None:
        self.forget(member)
        self.open[member] = None

    def closed(self, member: Member, size_bytes: int) -> None:
        self.forget(member)
        self._closed[member] = size_bytes
        self._closed_bytes += size_bytes

    def forget(self, member: Member) -> None:
        self.open.pop(member, None)
        self._closed_bytes -= self._closed.pop(member, 0)

    def _over(self) -> bool:
        return self._closed_bytes > self._cache_bytes or len(self._closed) > _MOST_ON_DISK

    def trim_disk(self) -> None:
        for member in list(self._closed) if self._over() else ():
            if member.evict() and not self._over():
                return
