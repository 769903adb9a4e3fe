"""How the commands that work on cells reach a server."""

from typing import Annotated

import typer

from cellq import Client

UrlOption = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="A gateway or a Redis. By default CELLQ_URL, or this machine."),
]
WorkspaceOption = Annotated[
    str | None,
    typer.Option("--workspace", help="The workspace, with a Redis URL. Over HTTP the key decides."),
]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The cell's id.")]


def connect(url: str | None, workspace: str | None) -> Client:
    # Somebody at a terminal wants to hear soon that no server is there.
    return Client(url, workspace=workspace, connect_seconds=2)
