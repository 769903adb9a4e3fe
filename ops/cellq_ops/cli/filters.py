"""The options that choose cells."""

from enum import StrEnum
from typing import Annotated

import typer


class Outcome(StrEnum):
    open = "open"
    success = "success"
    failure = "failure"
    aborted = "aborted"


PrefixOption = Annotated[str | None, typer.Option(help="Only ids that start with this.")]
CallerOption = Annotated[str | None, typer.Option(help="Only this caller's cells.")]
OutcomeOption = Annotated[Outcome | None, typer.Option(help="Only cells with this outcome.")]
