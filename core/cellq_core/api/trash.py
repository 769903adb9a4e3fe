"""The trash, where a deleted or expired cell stays for half of the erase time. Only workers know that."""

from collections.abc import AsyncIterator

from cellq_core.api.base import CELL, Asked, ShardOp, Steps, Write, check_count, check_filter, declare
from cellq_core.api.forms import MayBeEmpty
from cellq_core.api.listing import CellFilter, ListCells, bound_ms, check_cursor, list_cells
from cellq_core.api.shapes import Cause, CellResult, TrashPage


class ReadTrashTime(ShardOp, tag="read_trash_time"):
    """Answers a number of ms."""


class Undelete(Write, tag="undelete"):
    """Answers `CellResult`."""

    audit = "undelete"
    trash_ms: int
    deleted_ms: int | None = None
    replace: bool = False
    unless: list[Cause] = []

    def request(self) -> object:
        options = self.deleted_ms, self.replace, self.unless
        # Stored receipts hold the digest of the name alone.
        return "undelete" if options == (None, False, []) else ("undelete", *options)


class Purge(Write, tag="purge"):
    """Erases what has been in the cell's trash for so long. Answers `Done`."""

    trash_ms: int


@declare("undelete_cell", "POST", f"{CELL}/undelete", CellResult)
class UndeleteCell(Steps):
    """Bring a deleted or expired cell back from the trash: the id's latest, or that of `deleted_at`.

    With `replace`, a live cell of the id goes to the trash. It is refused if a cause in `unless` holds.
    """

    deleted_at: str | None = None
    replace: bool = False
    unless: list[Cause] = []

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        deleted_ms = bound_ms("deleted_at", self.deleted_at)
        trash_ms = int(await asked.ask_owner(ReadTrashTime()))
        yield await asked.write(
            Undelete(trash_ms, deleted_ms, self.replace, sorted({*self.unless})), asked.key
        )


@declare("get_trash", "GET", "/api/v1/trash", TrashPage)
class GetTrash(Steps):
    """List the cells that can be undeleted, from the one that was deleted last."""

    id_prefix: str | None = None
    caller_id: str | None = None
    limit: int | None = None
    cursor: MayBeEmpty = ""

    def check(self) -> None:
        check_filter("id_prefix", self.id_prefix)
        check_filter("caller_id", self.caller_id)
        check_count("limit", self.limit, 1)
        check_cursor(self.cursor, "deleted")

    def run(self, asked: Asked) -> AsyncIterator[bytes]:
        wanted = ListCells(CellFilter("*", self.id_prefix, self.caller_id), 0, order="deleted")
        return list_cells(asked.sender, asked.workspace, wanted, self.limit, self.cursor)
