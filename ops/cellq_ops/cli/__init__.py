"""The `cellq` command.

Each module of this package may expose `app`, a `typer.Typer` whose commands and named groups join the
root. The base install is only the client, so these modules import server packages inside their commands.
"""

import io
import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer
from pydantic import ValidationError

from cellq_core import __version__
from cellq_core.errors import CellqError
from cellq_ops.cli import servers
from cellq_ops.cli.common import fail

# The packages of the `server` extra, by the names that they are imported under.
_SERVER_PACKAGES = {
    *("apsw", "httptools", "huggingface_hub", "numpy", "obstore", "onnxruntime", "prometheus_client"),
    *("psutil", "rq", "tokenizers", "uvicorn", "uvloop", "websockets", "botocore", "lz4", "regex"),
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"cellq {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """A state server for fleets of AI agents. Start with `cellq up`."""


def build_app(command: str | None = None) -> typer.Typer:
    """The root command. A server starts sooner by leaving out the modules of every other command."""
    # Typer's own tracebacks can print local variables, and with them payloads and keys.
    root = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    root.callback()(_root)
    root.add_typer(servers.app)
    if command not in servers.COMMANDS:
        for found in pkgutil.iter_modules(__path__):
            app = getattr(import_module(f"{__name__}.{found.name}"), "app", None)
            if app is not None and app is not servers.app:
                root.add_typer(app)
    return root


def _describe_setting(error: ValidationError) -> str:
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ").rstrip(".")
    if not first["loc"]:
        return f"{reason}."
    name = f"CELLQ_{str(first['loc'][0]).upper()}"
    if first["type"] == "missing":
        return f"Set {name}: this command needs it."
    return f"{name} is not valid: {reason[0].lower()}{reason[1:]}."


def main() -> None:
    # Stored text is any Unicode, which the encoding of a locale may not have.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        build_app(sys.argv[1] if len(sys.argv) > 1 else None)(prog_name="cellq")
    except CellqError as error:
        fail(str(error))
    except ValidationError as error:
        if not error.title.endswith("Settings"):
            raise
        fail(_describe_setting(error))
    except ModuleNotFoundError as error:
        if error.name not in _SERVER_PACKAGES:
            raise
        fail(
            "This command needs the `server` extra: in cellq's source folder, run `pip install '.[server]'`."
        )
