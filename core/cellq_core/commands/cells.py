"""Commands on a cell as a whole: its life from creation to deletion, and its copies."""

from typing import ClassVar

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from cellq_core import jsontext, limits
from cellq_core.commands.base import Read, SeededWrite, SeedRead, Write, check_count
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import check_label, check_text


def _check_description(name: str | None, metadata: bytes | None, ttl_seconds: int | None) -> None:
    check_text("name", name or "", limits.TEXT_BYTES)
    check_count("ttl_seconds", ttl_seconds, 1, limits.TTL_SECONDS)
    if len(metadata or b"") > limits.METADATA_BYTES:
        raise TooLarge(f"The metadata is over {limits.METADATA_BYTES // 2**20} MiB.")


class Create(Write, tag="create"):
    """Answers `CellResult`."""

    name: str | None = None
    metadata: bytes = b"{}"
    kind: str = "session"
    caller_id: str | None = None
    ttl_seconds: int | None = None

    def check(self) -> None:
        _check_description(self.name, self.metadata, self.ttl_seconds)
        if check_label("kind", self.kind, limits.ID_BYTES) == "*":
            raise InvalidRequest("A kind cannot be '*', which lists every kind.")
        check_text("caller_id", self.caller_id or "", limits.ID_BYTES)

    def request(self) -> object:
        return replace(self, metadata=jsontext.canonical(self.metadata))


class Patch(Write, tag="patch"):
    """Changes the fields that are set. Answers `CellResult`."""

    name: str | None = None
    metadata: bytes | None = None
    summary: str | UnsetType | None = UNSET
    ttl_seconds: int | UnsetType | None = UNSET

    def check(self) -> None:
        _check_description(self.name, self.metadata, None if self.ttl_seconds is UNSET else self.ttl_seconds)
        check_text("summary", self.summary or "", limits.TEXT_BYTES)

    def request(self) -> object:
        return self if self.metadata is None else replace(self, metadata=jsontext.canonical(self.metadata))


class Close(Write, tag="close"):
    """Answers `CellResult`."""

    outcome: str
    summary: str | None = None

    def check(self) -> None:
        if self.outcome not in ("success", "failure", "aborted"):
            raise InvalidRequest("A cell closes with the outcome success, failure or aborted.")
        check_text("summary", self.summary or "", limits.TEXT_BYTES)


class Reopen(Write, tag="reopen"):
    """Answers `CellResult`."""


class Delete(Write, tag="delete"):
    """Answers `Done`."""


class Expire(Write, tag="expire"):
    """Deletes the cell if its time is up at this position, and otherwise does nothing. Answers `Done`."""


class GetCell(Read, tag="get_cell"):
    """Answers `CellResult`."""


class Backup(Read, tag="backup"):
    """Answers `Done` once the bucket alone holds the cell.

    With `evict` the worker then lets the cell go, unless it is in use. The status says whether it has.
    """

    evict: bool = False


class FindReceipt(Read, tag="find_receipt"):
    """Answers what the write with this key answered, refusals included, or no bytes if there was none."""

    key: str
    digest: bytes


class Point(Struct, omit_defaults=True):
    """A place in a cell's history. With nothing set, the head."""

    sequence: int | None = None
    event_id: str | None = None
    checkpoint_id: str | None = None

    def check(self) -> None:
        if sum(part is not None for part in (self.sequence, self.event_id, self.checkpoint_id)) > 1:
            raise InvalidRequest("Give at most one of sequence, event_id and checkpoint_id.")
        check_count("sequence", self.sequence)
        check_text("event_id", self.event_id or "", limits.ID_BYTES)
        check_text("checkpoint_id", self.checkpoint_id or "", limits.ID_BYTES)


class ReadForkSeed(SeedRead, tag="read_fork_seed"):
    point: Point

    def check(self) -> None:
        self.point.check()


class Fork(SeededWrite, tag="fork"):
    """Creates the cell from a seed of `source`. Answers `CellResult`."""

    source: str
    point: Point
    name: str | None = None

    def check(self) -> None:
        self.point.check()
        check_text("name", self.name or "", limits.TEXT_BYTES)

    def request(self) -> object:
        return "fork", self.source, self.point, self.name


class Export(Read, tag="export"):
    """Answers the export document."""

    slow: ClassVar[bool] = True


class Import(SeededWrite, tag="import"):
    """Creates the cell from an export document, whose hash is `digest`. Answers `CellResult`."""

    digest: bytes

    def request(self) -> object:
        return "import", self.digest
