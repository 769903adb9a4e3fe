"""Commands to add to a workspace's long-term memory, and to search it."""

import sys
from typing import Annotated

import msgspec
import typer

from cellq_core.api.memory.commands import CONTENT_BYTES, DEFAULT_TYPE
from cellq_core.api.memory.names import TRUNK_NAME
from cellq_core.json import jsontext
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import connect
from cellq_ops.printing import print_json, print_table

app = typer.Typer(name="memory", help="Add to long-term memory, and search it.", no_args_is_help=True)

_SHOWN_CHARACTERS = 200

GatewayOption = Annotated[
    str | None, typer.Option("--url", metavar="URL", help="A gateway. By default CELLQ_URL, or this machine.")
]
BranchOption = Annotated[str, typer.Option(help="A memory branch's name or id.")]


def _read_input() -> str:
    # More than the limit is enough to be refused, so no more is read.
    data = sys.stdin.buffer.read(2 * CONTENT_BYTES)
    if len(data) == 2 * CONTENT_BYTES:
        fail(f"A memory's content is over {CONTENT_BYTES // 2**20} MiB.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError:
        fail("The standard input is not UTF-8 text.")


@app.command()
def add(
    content: Annotated[str, typer.Argument(help="The text to remember, or - to read standard input.")],
    type: Annotated[str, typer.Option(help="The memory's type.")] = DEFAULT_TYPE,
    tag: Annotated[list[str] | None, typer.Option(help="A tag; repeat it for more.")] = None,
    metadata: Annotated[str, typer.Option(metavar="JSON", help="Kept with the memory.")] = "{}",
    session_id: Annotated[str | None, typer.Option(help="The cell that the memory comes from.")] = None,
    agent: Annotated[str, typer.Option(help="Who remembers it.")] = "default-agent",
    branch: BranchOption = TRUNK_NAME,
    url: GatewayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a memory, and print its id."""
    text, json = _read_input() if content == "-" else content, metadata.encode(errors="surrogateescape")
    jsontext.canonical(json)
    with connect(url, None) as client:
        memory = client.memory(agent).on(branch)
        memory_id = memory.remember(
            text, type=type, tags=tag or (), metadata=msgspec.Raw(json), session_id=session_id
        )
    if as_json:
        print_json({"memory_id": memory_id})
    else:
        print(memory_id)


@app.command()
def search(
    query: Annotated[str, typer.Argument(help="Plain text.")],
    top_k: Annotated[int, typer.Option("--top-k", "-k", help="How many memories to show, up to 100.")] = 10,
    keywords: Annotated[bool, typer.Option("--keywords", help="Match words only, with no model.")] = False,
    type: Annotated[str | None, typer.Option(help="Only memories of this type.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option(help="Only memories with this tag, and any others.")
    ] = None,
    session_id: Annotated[str | None, typer.Option(help="Only memories from this cell.")] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's memories.")] = None,
    branch: BranchOption = TRUNK_NAME,
    url: GatewayOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find memories by meaning and keywords, best first."""
    with connect(url, None) as client:
        memory = client.memory(scopes=["memory:read"]).on(branch)
        hits = memory.search(
            query,
            top_k=top_k,
            semantic=not keywords,
            type=type,
            tag=tag or None,
            session_id=session_id,
            agent_id=agent,
        )
    if as_json:
        print_json([msgspec.structs.asdict(hit) for hit in hits])
    else:
        rows = ((f"{hit.score:.2f}", hit.id, hit.memory_type, _shortened(hit.content)) for hit in hits)
        print_table(("SCORE", "ID", "TYPE", "CONTENT"), rows)


def _shortened(content: str) -> str:
    return content if len(content) <= _SHOWN_CHARACTERS else f"{content[:_SHOWN_CHARACTERS]}..."
