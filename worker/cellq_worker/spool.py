"""Results that are not published. Each waits in a file with no name until its sender has fetched it.

They never rest in Redis, whose AOF would keep them, and which drops a subscriber that gets too much at once.
"""

import os
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from cellq_core.errors import Unavailable
from cellq_core.redis.wire import PIECE_BYTES, Fetch, Reply, Spooled

INLINE_BYTES = 2**20


@dataclass(slots=True)
class _Result:
    file: IO[bytes]
    start: int
    size_bytes: int
    used_at: float


class Spool:
    def __init__(self, worker: str, directory: Path, idle_seconds: float) -> None:
        self.worker, self._directory, self._idle_seconds = worker, directory, idle_seconds
        self._results: dict[str, _Result] = {}
        self._users: Counter[IO[bytes]] = Counter()
        # Results that come as bytes share a file for a moment, so that thousands cost few descriptors.
        self._shared: IO[bytes] | None = None

    def __len__(self) -> int:
        return len(self._results)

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
        return self._add(file, 0, size)

    def keep(self, body: bytes) -> Spooled:
        """Store a result of any size, and return the way to fetch it."""
        file = self._shared or tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
        try:
            start = file.seek(0, os.SEEK_END)
            if file.write(body) < len(body):
                raise OSError("the disk is full")
        except OSError:
            if file is not self._shared:
                file.close()
            raise
        self._shared = file
        return self._add(file, start, len(body))

    def _add(self, file: IO[bytes], start: int, size_bytes: int) -> Spooled:
        handle = secrets.token_hex(8)
        self._results[handle] = _Result(file, start, size_bytes, time.monotonic())
        self._users[file] += 1
        return Spooled(self.worker, handle, size_bytes)

    def piece(self, fetch: Fetch) -> Reply:
        if (result := self._results.get(fetch.handle)) is None:
            return Reply(fetch.token, b"The result was not fetched in time.", Unavailable.code)
        size_bytes = max(min(result.size_bytes - fetch.offset, PIECE_BYTES), 0)
        try:
            result.file.seek(result.start + fetch.offset)
            reply = Reply(fetch.token, result.file.read(size_bytes))
        except OSError as error:
            reply = Reply(fetch.token, f"The worker lost the result: {error}.".encode(), Unavailable.code)
        result.used_at = time.monotonic()
        if fetch.offset + size_bytes >= result.size_bytes:
            self.drop(fetch.handle)
        return reply

    def drop(self, handle: str) -> None:
        if result := self._results.pop(handle, None):
            self._users[result.file] -= 1
            if not self._users[result.file]:
                del self._users[result.file]
                result.file.close()
                if result.file is self._shared:
                    self._shared = None

    def drop_idle(self) -> None:
        """Called at each heartbeat. It also starts a new shared file, so that none stays open for good."""
        self._shared = None
        for handle, result in list(self._results.items()):
            if time.monotonic() - result.used_at > self._idle_seconds:
                self.drop(handle)
