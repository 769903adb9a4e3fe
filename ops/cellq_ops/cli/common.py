"""What the commands share: their options, the way to Redis, and how they fail."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from cellq_core.errors import SetupError
from cellq_core.settings import Settings
from cellq_ops.data_dir import DEFAULT_DATA, DataDir
from cellq_ops.printing import printable

DataOption = Annotated[
    Path | None,
    typer.Option("--data", metavar="DIR", help="The data directory of a running `cellq up`."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def redis_url(data: Path | None) -> str:
    """The Redis of the `cellq up` in `data`; else CELLQ_REDIS_URL; else that of the default directory."""
    if data is None and os.environ.get("CELLQ_REDIS_URL"):
        return Settings().redis_url
    directory = DataDir(data or DEFAULT_DATA)
    if directory.in_use():
        return directory.redis_url
    advice = "start it" if data else "start it, name its directory with --data, or set CELLQ_REDIS_URL"
    raise SetupError(f"No `cellq up` is running in {directory.path}: {advice}.")


def bucket_url(data: Path | None) -> str:
    """The bucket in `data`; else CELLQ_BUCKET_URL; else that of the default directory."""
    bucket = DataDir(data or DEFAULT_DATA).bucket
    named = os.environ.get("CELLQ_BUCKET_URL")
    if bucket.is_dir() and (data or not named):
        return bucket.as_uri()
    # A `cellq up` that was given another bucket has none in its directory.
    if named and (data is None or DataDir(data).redis.is_dir()):
        return named
    raise SetupError(f"There is no bucket at {bucket}: pass --data, or else set CELLQ_BUCKET_URL.")


def fail(sentence: str, status: int = 1) -> NoReturn:
    print(printable(sentence), file=sys.stderr)
    sys.exit(status)
