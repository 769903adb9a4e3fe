"""How a LangGraph thread lies in a cell's records. The saver writes them, and the cell reads them too.

| Key | Node |
|---|---|
| CHECKPOINT, namespace, id | `Saved`; a link to its run; a named link for each channel; its parent |
| WRITE, a checkpoint's key, task, index | `Written`; one named link, to the value |
| DIGEST, a checkpoint's key | what delta channels need of its ancestors, once they are gone |
| TRANSCRIPT, namespace, id, number | a link to a `TranscriptChannel`'s list after the write from that entry |
| PIECE, the hash of the node | a part of a value; the first byte of its data says which kind |
| SHELF, another record's key, version | that record as it is on another branch, or was earlier |

A digest stands as its checkpoint's parent, with the channels' last stored values and the writes since.

A user's records may stand among these and start with the same letters, as `contract.pdf` does. So only the
whole form of a key says that a record is the thread's.
"""

import re
from hashlib import blake2b

import msgspec
from msgspec import Struct

from cellq_core.api.records import Node

KIND = "langgraph"

CHECKPOINT, WRITE, DIGEST, TRANSCRIPT, PIECE, SHELF = b"c", b"w", b"d", b"t", b"p", b"\xfes"

# A `VALUE` is what a serializer made, with `BYTES` cut out of it. A list is `ITEMS`, or `CHUNKS` of lists. A
# `DICT` is the rest of a dict, and the lists that it holds. A transcript's `POINTER` links to a list, each of
# whose items is an `ENTRY`: a message's id, and a link to the message.
BYTES, VALUE, ITEMS, CHUNKS, DICT, POINTER, ENTRY = b"b", b"v", b"i", b"c", b"d", b"t", b"e"

PIECE_KEY_BYTES = 17
_PART = rb"(?:[^\0]|\0\x01)*+\0\0"
_TRACKED = re.compile(rb"c%b%b|wc%b%b.*|t%b%b.{8}" % ((_PART,) * 6), re.DOTALL)
_DIGEST = re.compile(rb"w?dc%b%b" % (_PART, _PART))
_OWN_PREFIX = re.compile(rb"(?:\xfes)?w?d?[ct]%b|\xfesw\Z" % _PART)

# A text of this many characters is cut out.
LONG_TEXT = 200

# The channel that usually has the conversation, and the id that removes every message from one.
USUAL_CHANNEL, REMOVE_ALL = "messages", "__remove_all__"
# A message may be a pair of one of these and a text, which a serializer makes a list.
PAIR_ROLES = "user", "human", "assistant", "ai"

# What a serializer makes of a value.
Typed = tuple[str, bytes]


class Saved(Struct, array_like=True, gc=False):
    parent_id: str | None
    # Without its channels' values.
    checkpoint: Typed
    metadata: Typed


class Written(Struct, array_like=True, omit_defaults=True, gc=False):
    """These sort as LangGraph applies them."""

    task_path: str
    task_id: str
    number: int
    # If a task wrote very many values, those for one channel are one list, and these are their numbers.
    numbers: list[int] = []


pack = msgspec.msgpack.Encoder().encode
unpack_saved = msgspec.msgpack.Decoder(Saved).decode
unpack_written = msgspec.msgpack.Decoder(Written).decode
_unpack_value = msgspec.msgpack.Decoder(tuple[str, list[bytes]]).decode


def key_part(text: str) -> bytes:
    """Parts keep the order of their texts, and none is the start of another."""
    return text.encode(errors="surrogatepass").replace(b"\0", b"\0\1") + b"\0\0"


def namespace_key(namespace: str) -> bytes:
    return CHECKPOINT + key_part(namespace)


def checkpoint_key(namespace: str, checkpoint_id: str) -> bytes:
    return namespace_key(namespace) + key_part(checkpoint_id)


def address_in(key: bytes) -> tuple[str, str]:
    """The namespace and the id in a checkpoint's key, or in a transcript's."""
    parts = key[1:].split(b"\0\0", 2)[:2]
    namespace, name = (part.replace(b"\0\1", b"\0").decode(errors="surrogatepass") for part in parts)
    return namespace, name


def shelf_key(key: bytes, version: int) -> bytes:
    return SHELF + key + version.to_bytes(8)


def shelved_in(key: bytes) -> bytes:
    return key[len(SHELF) : -8]


def is_tracked(key: bytes) -> bool:
    """Whether it is the key of a checkpoint, a write or a transcript's segment. These follow the history."""
    return bool(_TRACKED.fullmatch(key))


def is_shelved(key: bytes) -> bool:
    """Whether it is the key of a tracked record on the shelf."""
    return key.startswith(SHELF) and is_tracked(shelved_in(key))


def is_digest(key: bytes) -> bool:
    """Whether it is the key of a digest, or of one of its writes."""
    return bool(_DIGEST.match(key))


def is_own_prefix(prefix: bytes) -> bool:
    """Whether it can only be meant for the thread's records: it names a namespace, or the shelved writes."""
    return bool(_OWN_PREFIX.match(prefix))


def piece_key(node: bytes) -> bytes:
    return PIECE + blake2b(node, digest_size=PIECE_KEY_BYTES - 1).digest()


def run_mark(run_id: object) -> bytes:
    """The data of a piece that a run's checkpoints link to."""
    return b"r" + str(run_id).encode(errors="surrogatepass")


def run_key(run_id: object) -> bytes:
    return piece_key(pack(Node(run_mark(run_id))))


def joined(data: bytes, cut_out: list[bytes]) -> Typed:
    """A serializer's bytes, from the data of a `VALUE` and of its links."""
    type_name, literals = _unpack_value(data[1:])
    parts = [literals[0]]
    for link, literal in zip(cut_out, literals[1:], strict=True):
        parts += link[1:], literal
    return type_name, b"".join(parts)
