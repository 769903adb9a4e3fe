"""Results too large to publish. Each waits in a file with no name until its sender has fetched it in pieces.

They never rest in Redis, whose AOF would keep them, and which drops a subscriber that gets too much at once.
"""

import os
import secrets
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from cellq_core.errors import Unavailable
from cellq_core.wire import Fetch, Reply, Spooled

INLINE_BYTES = 2**20
_PIECE_BYTES = 2**20


class Spool:
    def __init__(self, worker: str, directory: Path, idle_seconds: float) -> None:
        self._worker, self._directory, self._idle_seconds = worker, directory, idle_seconds
        self._files: dict[str, tuple[IO[bytes], int, float]] = {}

    def __len__(self) -> int:
        return len(self._files)

    def fill(self, chunks: Iterable[bytes]) -> IO[bytes]:
        """Collect chunks in a file, which stays in memory while small. May run in a thread."""
        file = tempfile.SpooledTemporaryFile(INLINE_BYTES, dir=str(self._directory))  # noqa: SIM115
        try:
            for chunk in chunks:
                file.write(chunk)
            file.seek(0)
        except BaseException:
            file.close()
            raise
        return file

    def offer(self, file: IO[bytes]) -> bytes | Spooled:
        """Take over a filled file, and return its bytes if they are few, else the way to fetch them."""
        size = file.seek(0, os.SEEK_END)
        if size <= INLINE_BYTES:
            with file:
                file.seek(0)
                return file.read()
        handle = secrets.token_hex(8)
        self._files[handle] = file, size, time.monotonic()
        return Spooled(self._worker, handle, size)

    def piece(self, fetch: Fetch) -> Reply:
        if fetch.handle not in self._files:
            return Reply(fetch.token, b"The result was not fetched in time.", Unavailable.code)
        file, size, _ = self._files.pop(fetch.handle)
        file.seek(fetch.offset)
        piece = file.read(_PIECE_BYTES)
        if fetch.offset + len(piece) < size:
            self._files[fetch.handle] = file, size, time.monotonic()
        else:
            file.close()
        return Reply(fetch.token, piece)

    def drop_idle(self) -> None:
        for handle, (file, _, used_at) in list(self._files.items()):
            if time.monotonic() - used_at > self._idle_seconds:
                del self._files[handle]
                file.close()
