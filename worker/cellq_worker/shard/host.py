"""The shard, as its slots see it."""

from pathlib import Path
from typing import IO, Protocol, TypeVar

from cellq_core.redis.wire import Envelope
from cellq_worker.cell import Applied
from cellq_worker.protocol.ledger import Command, Ledger
from cellq_worker.shard.services import Services

S = TypeVar("S", contravariant=True)


class Host(Protocol[S]):
    services: Services
    ledger: Ledger
    # Commands up to this position are doubted.
    doubted_to: int

    def new_path(self, name: str) -> Path:
        """A file in a directory that does not exist yet, and never has."""

    def next_commands(self, name: str, position: int) -> list[Command]: ...

    def applied(self, slot: S, envelope: Envelope, applied: Applied, body: IO[bytes] | None) -> bool:
        """Send the result. Returns False if its sender is likely to ask again."""

    def mark_changed(self, slot: S) -> None: ...

    def mark_work(self, slot: S) -> None:
        """The slot's `Work` may have changed."""

    def let_go(self, slot: S) -> None:
        """The slot has no file any more."""
