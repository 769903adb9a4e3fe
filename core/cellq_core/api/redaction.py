"""Redacting a cell, be it live or in the trash, and naming the forks that keep their copies."""

from collections.abc import AsyncIterator

import msgspec
from msgspec import Struct

from cellq_core.api.base import CELL, Asked, Steps, Write, declare
from cellq_core.api.cells import Redact
from cellq_core.api.erasures import record_redaction
from cellq_core.api.listing import bound_ms, descendants, trashed_descendants
from cellq_core.api.shapes import Redacted
from cellq_core.errors import BacklogFull, OutcomeUnknown, Unavailable
from cellq_core.identity import new_key


class RedactedCopy(Struct):
    # Set if the cell was in the trash.
    created_ms: int | None = None


class RedactCopy(Write, tag="redact_copy"):
    """Redacts the copy deleted at that time, or else the id's latest cell. Answers `RedactedCopy`."""

    audit = "redact"
    redact: Redact
    deleted_ms: int | None = None

    def check(self) -> None:
        self.redact.check()

    def request(self) -> object:
        # Stored receipts hold the digest of the redaction alone.
        return self.redact if self.deleted_ms is None else self


@declare("redact_cell", "POST", f"{CELL}/redact", Redacted)
class RedactCell(Steps):
    """Erase some events' payloads and some keys' values, on every branch, also of a cell in the trash."""

    sequences: list[int] = []
    keys: list[str] = []
    deleted_at: str | None = None

    def command(self) -> RedactCopy:
        return RedactCopy(Redact(self.sequences, self.keys), bound_ms("deleted_at", self.deleted_at))

    def check(self) -> None:
        self.command().check()

    async def run(self, asked: Asked) -> AsyncIterator[bytes]:
        key, where = new_key() if asked.key is None else asked.key, (asked.sender, asked.workspace)
        copy = msgspec.json.decode(await asked.write(self.command(), key), type=RedactedCopy)
        try:
            await record_redaction(asked, self.sequences, self.keys, key, copy.created_ms)
            live = await descendants(*where, asked.cell)
            trashed = await trashed_descendants(*where, [asked.cell, *live])
            # Whoever redacts each of `forks` by its id must not hit a later cell that has taken the id.
            latest = await trashed_descendants(*where, [asked.cell, *live], latest=True) if trashed else []
        except (BacklogFull, OutcomeUnknown, Unavailable) as error:
            message = (
                f"The redaction applied, but it could not be recorded or its forks listed; ask again. {error}"
            )
            raise OutcomeUnknown(message, key) from None
        forks = dict.fromkeys((*live, *(each.id for each in latest if each.id != asked.cell)))
        yield msgspec.json.encode(Redacted(list(forks), trashed))
