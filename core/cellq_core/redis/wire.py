"""What travels through Redis, in msgpack. `Envelope` is also stored, in the log and in catalogs."""

import msgspec
from msgspec import Raw, Struct

COMMAND_VERSION = 1
# A spooled result is fetched in pieces of this size.
PIECE_BYTES = 2**20

encode = msgspec.msgpack.Encoder().encode


class Origin(Struct, array_like=True, omit_defaults=True, gc=False):
    """Whom a command came from. It travels only with one that is audited or traced."""

    request_id: str = ""
    key_id: str = ""
    traceparent: str = ""
    # Set by the worker, for a read: when it came, in ns.
    taken_ns: int = 0


class Envelope(Struct, array_like=True, omit_defaults=True, gc=False):
    """A command and its addresses. Later versions keep these fields, so any worker can park one."""

    version: int
    workspace: str
    cell: str
    # The sender's channel, and its number for this request. A write that nobody waits for has no sender.
    sender: str
    token: int
    op: Raw
    key: str = ""
    digest: bytes = b""
    origin: Origin | None = None


class Spooled(Struct, array_like=True):
    """A result that was not published. Its worker keeps it for a short while, to be fetched in pieces.

    With no handle it is a *mark*: `size_bytes` is how much the worker has published to this sender so far.
    """

    worker: str
    handle: str
    size_bytes: int


class Fetch(Struct, array_like=True):
    """Asks a worker for the piece of a spooled result that starts at `offset`.

    With token 0 it wants no reply, and returns a `Spooled`: a result that nobody waits for, or a mark.
    """

    sender: str
    token: int
    handle: str
    offset: int


class Reply(Struct, array_like=True, gc=False):
    """A result, or with `code` a refusal whose message is the body."""

    token: int
    body: bytes | Spooled
    code: str = ""


class LiveEvents(Struct, array_like=True):
    """What a cell's channel carries: (sequence, type, JSON) of new events. Large ones are left to be read."""

    incarnation: int
    event_sequence: int
    events: list[tuple[int, str, bytes]]


decode_envelope = msgspec.msgpack.Decoder(Envelope).decode
decode_fetch = msgspec.msgpack.Decoder(Fetch).decode
decode_replies = msgspec.msgpack.Decoder(list[Reply]).decode
decode_live = msgspec.msgpack.Decoder(LiveEvents).decode
