"""Seeds: what a fork, an import or a merge needs from outside its cell. Calls block.

A part is an immutable object named `<expiry>-<hash>`. A command that reaches the log after the expiry is
refused, so once a shard's watermark has passed it, only a command that is still held can need the part.
"""

import re
from hashlib import blake2b
from io import BytesIO
from pathlib import Path
from typing import IO

from cellq_core.api.seeds import Seed
from cellq_core.errors import InvalidRequest
from cellq_core.identity import shard_of
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket

INLINE_SEED_BYTES = 128 * 2**10
_PART_BYTES = 16 * 2**20
_PART = re.compile(r"(\d{1,15})-[0-9a-f]{32}")


def part_in(path: str) -> tuple[str, int] | None:
    """The name and expiry of the part at this path in the bucket."""
    match = _PART.search(layout.last_part(path).partition(".")[2])
    return (match[0], int(match[1])) if match else None


class Seeds:
    def __init__(self, bucket: Bucket, shards: int, life_seconds: float) -> None:
        self._bucket, self._shards, self._life_ms = bucket, shards, int(life_seconds * 1000)

    def _path(self, name: str, part: str) -> str:
        return layout.seed_part(shard_of(name, self._shards), name, part)

    def stage(self, name: str, data: bytes, now_ms: int) -> str:
        part = f"{now_ms + self._life_ms}-{blake2b(data, digest_size=16).hexdigest()}"
        self._bucket.put(self._path(name, part), BytesIO(data))
        return part

    def seal(self, name: str, parts: list[str]) -> Seed:
        """Check parts that a caller names. A logged seed with a missing part would park its cell."""
        expiries = []
        for part in dict.fromkeys(parts):
            if not (match := _PART.fullmatch(part)) or not self._bucket.exists(self._path(name, part)):
                raise InvalidRequest("A part was not staged for this cell, or has expired; stage it again.")
            expiries.append(int(match[1]))
        return Seed(min(expiries), parts=parts)

    def store(self, name: str, source: IO[bytes], now_ms: int) -> Seed:
        expires_ms = now_ms + self._life_ms
        data = source.read(_PART_BYTES)
        if len(data) <= INLINE_SEED_BYTES:
            return Seed(expires_ms, inline=data)
        parts = []
        while data:
            parts.append(self.stage(name, data, now_ms))
            data = source.read(_PART_BYTES)
        return Seed(expires_ms, parts=parts)

    def fetch(self, name: str, seed: Seed, path: Path) -> None:
        with path.open("wb") as file:
            file.write(seed.inline)
            for part in seed.parts:
                digest = blake2b(digest_size=16)
                for chunk in self._bucket.read(self._path(name, part)):
                    digest.update(chunk)
                    file.write(chunk)
                if not part.endswith(digest.hexdigest()):
                    raise OSError(f"the seed part {part} is damaged")
