"""The kinds of command. Each concrete command is a tagged struct; its tag and fields are a stored format.

A command with a field that a worker does not know is parked, never half understood. So a field with a
default can be added freely, since it travels only when set.
"""

from typing import ClassVar

from msgspec import Struct

from cellq_core import limits
from cellq_core.errors import InvalidRequest, TooLarge


class Op(Struct, tag_field="op", omit_defaults=True, forbid_unknown_fields=True):
    def check(self) -> None:
        """Raise `Refused` if this could never apply. The sender calls it before anything is sent."""


class Write(Op):
    """Changes one cell. It goes through the log, and leaves a receipt."""

    def request(self) -> object:
        """What the caller asked for, for comparing a repeat: no seeds or vectors, and JSON made canonical.

        Making JSON canonical also checks it, so every JSON field must pass through `jsontext.canonical`.
        """
        return self


class Read(Op):
    """Reads one cell. It stays out of the log, but is answered after what was logged before it."""

    # True for a read that always runs beside the shard loop, on a snapshot.
    slow: ClassVar[bool] = False


class ShardOp(Op):
    """A request to a shard's owner that names no cell."""


class Seed(Struct, omit_defaults=True):
    """Bytes that a write needs from outside its cell: inline when small, else objects in the bucket."""

    expires_ms: int
    inline: bytes = b""
    parts: list[str] = []


class SeedRead(Read, kw_only=True):
    """A read whose result becomes a `Seed` for the cell `target` of the same workspace."""

    slow: ClassVar[bool] = True
    target: str


class SeededWrite(Write, kw_only=True):
    """A write that carries a seed. It applies beside the shard loop, while its cell waits."""

    seed: Seed


def check_items(what: str, count: int) -> None:
    if count > limits.REQUEST_ITEMS:
        raise TooLarge(f"A request holds at most {limits.REQUEST_ITEMS} {what}.")


def check_count(what: str, number: int | None, least: int = 0, most: int = limits.INTEGER) -> None:
    if number is not None and (type(number) is not int or not least <= number <= most):
        raise InvalidRequest(f"The {what} must be a whole number between {least} and {most}.")
