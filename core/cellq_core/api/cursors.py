"""Cursors that hold a struct: msgpack, in base64url. A caller can change one, so it is checked."""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Annotated, TypeVar

import msgspec

from cellq_core import limits
from cellq_core.errors import InvalidRequest

T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=0, le=limits.INTEGER)]


def write(place: object) -> str:
    return urlsafe_b64encode(msgspec.msgpack.encode(place)).rstrip(b"=").decode()


def read(cursor: str, kind: type[T], refusal: str) -> T:
    try:
        return msgspec.msgpack.decode(urlsafe_b64decode(cursor + "=="), type=kind)
    except (ValueError, RecursionError):
        raise InvalidRequest(refusal) from None
