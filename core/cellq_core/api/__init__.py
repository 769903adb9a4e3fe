"""Every operation and every command, declared once.

A *request* is what a caller asks for, as a struct. `@declare` gives it a route, and from that alone the
gateway serves it, OpenAPI describes it, and the client sends it over either transport. A *command* is a
request that a worker runs. Most requests are their own command; see `base` for the others.
"""

import pkgutil
from functools import cache, reduce
from importlib import import_module
from operator import or_
from typing import TypeVar

import msgspec

from cellq_core.api.base import Op, Request

T = TypeVar("T")


def _family(kind: type[T]) -> list[type[T]]:
    for module in pkgutil.walk_packages(__path__, f"{__name__}.") if kind in (Op, Request) else ():
        import_module(module.name)
    return list(dict.fromkeys([kind, *(each for child in kind.__subclasses__() for each in _family(child))]))


def declared() -> list[type[Request]]:
    return [kind for kind in _family(Request) if "operation" in vars(kind)]


@cache
def op_decoder() -> "msgspec.msgpack.Decoder[Op]":
    return msgspec.msgpack.Decoder(reduce(or_, (kind for kind in _family(Op) if not kind.__subclasses__())))
