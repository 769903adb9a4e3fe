"""Signed claims. Nothing is stored: any gateway can check them with the cluster's signing secret."""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import TypeVar

import msgspec
from msgspec import Struct

from cellq_core.errors import Unauthorized

S = TypeVar("S", bound=Struct)


class CellToken(Struct, array_like=True):
    """Leave to read one cell. It ends with the cell, and with the key that issued it."""

    workspace: str
    cell: str
    incarnation: int
    key_id: str
    expires_ms: int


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
