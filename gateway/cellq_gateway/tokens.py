"""Signed claims. Nothing is stored: any gateway can check them with the cluster's signing secret."""

import hmac
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import TypeVar

import msgspec
from msgspec import Struct

from cellq_core.api.keys import TokenScope
from cellq_core.errors import Unauthorized

S = TypeVar("S", bound=Struct)

# No key that cellq makes has this form, though a bootstrap key may.
FORM = re.compile(r"[\w-]+\.[\w-]{32}", re.ASCII)


class CellToken(Struct, array_like=True):
    """Leave to read one cell. It ends with the cell, and with the key that issued it."""

    workspace: str
    cell: str
    incarnation: int
    key_id: str
    expires_ms: int
    scope: TokenScope = "events"
    # With None, it shows every event.
    event_types: list[str] | None = None


class ScopedToken(CellToken):
    """What is issued. 0.2.0 would pass over a token's scope, and refuses one signed under this name."""


def _signature(secret: bytes, kind: type[Struct], claims: bytes) -> bytes:
    # The type's name is signed too, so that a token of one kind never passes for another.
    return urlsafe_b64encode(hmac.digest(secret, kind.__name__.encode() + b"." + claims, "sha256")[:24])


def sign(secret: bytes, claims: Struct) -> str:
    text = urlsafe_b64encode(msgspec.msgpack.encode(claims)).rstrip(b"=")
    return (text + b"." + _signature(secret, type(claims), text)).decode()


def verify(secret: bytes, kind: type[S], token: str) -> S:
    text, _, signature = token.encode().rpartition(b".")
    if not hmac.compare_digest(signature, _signature(secret, kind, text)):
        raise Unauthorized("The token is not one that this cluster issued.")
    return msgspec.msgpack.decode(urlsafe_b64decode(text + b"=="), type=kind)


def verify_cell_token(secret: bytes, token: str) -> CellToken:
    """One that 0.2.0 issued has the default scope."""
    try:
        return verify(secret, ScopedToken, token)
    except Unauthorized:
        return verify(secret, CellToken, token)
