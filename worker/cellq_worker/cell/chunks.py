"""JSON of any length, written a bounded piece at a time."""

from collections.abc import Iterable, Iterator

import msgspec

CHUNK_BYTES = 64 * 2**10

encode = msgspec.json.Encoder().encode


def joined(opening: bytes, items: Iterable[bytes], closing: bytes) -> Iterator[bytes]:
    """The items with commas between them. A small result is a single chunk."""
    pending: list[bytes] = []
    size = 0
    for item in items:
        if size >= CHUNK_BYTES:
            yield opening + b",".join(pending)
            opening, pending, size = b",", [], 0
        pending.append(item)
        size += len(item)
    yield opening + b",".join(pending) + closing
