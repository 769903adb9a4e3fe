"""The options that choose cells."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer


class Outcome(StrEnum):
    open = "open"
    success = "success"
    failure = "failure"
    aborted = "aborted"


def parse_time(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time if time.tzinfo else time.replace(tzinfo=UTC)


KindOption = Annotated[str, typer.Option(help="Only cells of this kind.")]
PrefixOption = Annotated[str | None, typer.Option(help="Only ids that start with this.")]
CallerOption = Annotated[str | None, typer.Option(help="Only this caller's cells.")]
OutcomeOption = Annotated[Outcome | None, typer.Option(help="Only cells with this outcome.")]
SinceOption = Annotated[
    datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Created then or later (UTC).")
]
UntilOption = Annotated[
    datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Created then or earlier (UTC).")
]
UpdatedSinceOption = Annotated[
    datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="Changed then or later (UTC).")
]
