"""Names: of cells, their shards, and commands.

A cell's identity is (workspace, id). Its *name* is a hash of the two: it picks the shard and stands for
the cell in paths, channels and logs, where a user's text must not appear. The hash is part of the stored
format.
"""

import os
import re
import time
from functools import lru_cache
from hashlib import blake2b
from uuid import UUID

from cellq_core import limits
from cellq_core.errors import InvalidRequest

DEFAULT_WORKSPACE = "default"
# Ids of cellq's own cells start with this control character, which no caller's id can hold.
INTERNAL_PREFIX = "\x1f"
WORKSPACE_CELL = f"{INTERNAL_PREFIX}workspace"

_QUEUE = re.compile(r"[A-Za-z0-9][\w.:-]{0,127}", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


# A fleet goes round all of its live cells, so a cache that holds fewer never hits.
@lru_cache(maxsize=2**14)
def cell_name(workspace: str, cell_id: str) -> str:
    return blake2b(f"{workspace}\0{cell_id}".encode(), digest_size=16).hexdigest()


def shard_of(name: str, shards: int) -> int:
    return int(name[:8], 16) % shards


def check_text(what: str, text: str, most_bytes: int) -> str:
    """Refuse text that is too long, or that UTF-8 cannot hold."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InvalidRequest(f"The {what} holds a lone surrogate, which is not text.") from None
    if size > most_bytes:
        raise InvalidRequest(f"The {what} is {size} bytes long; the limit is {most_bytes}.")
    return text


def check_label(what: str, text: str, most_bytes: int) -> str:
    """Refuse what `check_text` does, and also empty text and control characters."""
    if not text:
        raise InvalidRequest(f"The {what} is empty.")
    if _CONTROL.search(text):
        raise InvalidRequest(f"The {what} holds a control character.")
    return check_text(what, text, most_bytes)


def check_id(cell_id: str) -> str:
    """Every id that comes from a caller passes through here, which keeps internal cells out of reach."""
    if cell_id in (".", ".."):
        raise InvalidRequest(f"A cell id cannot be {cell_id!r}.")
    return check_label("cell id", cell_id, limits.ID_BYTES)


def check_workspace(workspace: str) -> str:
    return check_label("workspace", workspace, 128)


def check_queue(queue: str) -> None:
    if not _QUEUE.fullmatch(queue):
        raise InvalidRequest(
            "A queue's name is 1 to 128 ASCII letters, digits and `_.:-`, and starts with a letter or digit."
        )


def new_key() -> str:
    """A fresh idempotency key. Keys rise with time, so a cell's receipts are written in order."""
    return f"{time.time_ns() // 1000:x}{os.urandom(8).hex()}"


def uuid7(ms: int, entropy: bytes) -> str:
    """A version 7 UUID from a time and ten bytes."""
    bits = ms << 80 | int.from_bytes(entropy[:10])
    text = f"{bits & ~(0xF << 76 | 0x3 << 62) | 0x7 << 76 | 0x2 << 62:032x}"
    return f"{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"


def default_cell_id(key: str | None) -> str:
    """The id of a cell whose creator gave none. A retry with the same key names the same cell."""
    if key is None:
        return uuid7(time.time_ns() // 1_000_000, os.urandom(10))
    return str(UUID(bytes=blake2b(check_key(key).encode(), digest_size=16).digest(), version=5))


def beside(cell_id: str, name: str) -> str:
    """The id with `name` after its last slash, or after an earlier one if it would be too long.

    A fork's default id is made so, since an adapter finds its cells by the start of their ids.
    """
    start = cell_id.encode()[: limits.ID_BYTES - len(name.encode())]
    return start[: start.rfind(b"/") + 1].decode() + name


def check_key(key: str) -> str:
    return check_label("idempotency key", key, limits.IDEMPOTENCY_KEY_BYTES)
