"""Gives the memory of a burst back to the system, which glibc would keep."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_BURST_BYTES = 16 * 2**20


def trim() -> None:
    if _malloc_trim:
        _malloc_trim(0)


class Heap:
    def __init__(self) -> None:
        self._peak_bytes = 0

    def note_backlog(self, size_bytes: int) -> None:
        """Trim once the backlog has fallen well below its peak. Under a steady load the memory is reused."""
        self._peak_bytes = max(self._peak_bytes, size_bytes)
        if self._peak_bytes > max(_BURST_BYTES, 3 * size_bytes):
            trim()
            self._peak_bytes = size_bytes
