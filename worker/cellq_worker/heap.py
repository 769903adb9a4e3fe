"""Gives the memory of a burst back to the system, which glibc would keep."""

import ctypes

_libc = ctypes.CDLL(None)
_malloc_trim = getattr(_libc, "malloc_trim", None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 2 * 2**20
_BURST_BYTES = 16 * 2**20


def trim() -> None:
    if _malloc_trim:
        _malloc_trim(0)


def set_thresholds() -> None:
    """Left to itself, glibc raises both at the first large command, and keeps the buffers of the next."""
    if _malloc_trim:
        _libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        _libc.mallopt(_M_TRIM_THRESHOLD, 4 * _LARGE_BYTES)


class Heap:
    def __init__(self) -> None:
        self._peak_bytes = 0
        set_thresholds()

    def note_backlog(self, size_bytes: int) -> None:
        """Trim once the backlog has fallen well below its peak. Under a steady load the memory is reused."""
        self._peak_bytes = max(self._peak_bytes, size_bytes)
        if self._peak_bytes > max(_BURST_BYTES, 3 * size_bytes):
            trim()
            self._peak_bytes = size_bytes
