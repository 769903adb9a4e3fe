"""Every command. To add one, define its type in a module here, then its handler and its route."""

import pkgutil
from functools import cache, reduce
from importlib import import_module
from operator import or_

import msgspec

from cellq_core.commands.base import Op


def _concrete(kind: type[Op]) -> list[type[Op]]:
    children = kind.__subclasses__()
    return [leaf for child in children for leaf in _concrete(child)] if children else [kind]


@cache
def op_decoder() -> "msgspec.msgpack.Decoder[Op]":
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return msgspec.msgpack.Decoder(reduce(or_, _concrete(Op)))
