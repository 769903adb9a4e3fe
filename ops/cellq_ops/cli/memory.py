"""Commands to read a workspace's long-term memory, and to correct it."""

import sys
from datetime import datetime
from typing import Annotated

import msgspec
import typer

from cellq import MemoryRecord
from cellq.memory.filters import MemoryFilters
from cellq_core.api.memory.commands import CONTENT_BYTES, DEFAULT_TYPE
from cellq_core.api.memory.names import EVERY_CALLER, TRUNK_NAME
from cellq_core.json import jsontext
from cellq_ops.cli.common import JsonOption, fail
from cellq_ops.cli.connect import UrlOption, WorkspaceOption, connect
from cellq_ops.cli.filters import parse_time
from cellq_ops.printing import print_json, print_table
from cellq_ops.rendering import when

app = typer.Typer(
    name="memory", help="Read long-term memory, add to it and correct it.", no_args_is_help=True
)

_SHOWN_CHARACTERS = 200
_HEADERS = "ID", "CALLER", "TYPE", "CONTENT"

BranchOption = Annotated[str, typer.Option(help="A memory branch's name or id.")]
IdArgument = Annotated[str, typer.Argument(metavar="ID", help="The memory's id.")]
ContentArgument = Annotated[str, typer.Argument(help="The text, or - to read standard input.")]
TypeOption = Annotated[str | None, typer.Option(help="Only memories of this type.")]
TagOption = Annotated[list[str] | None, typer.Option(help="Only memories with this tag, and any others.")]
SessionOption = Annotated[str | None, typer.Option(help="Only memories from this cell.")]
AgentOption = Annotated[str | None, typer.Option(help="Only this agent's memories.")]
CallerOption = Annotated[str | None, typer.Option(help="Also this end user's memories; '*' for everybody's.")]
VersionOption = Annotated[
    str | None, typer.Option(help="Refuse unless the memory still has this version, which --json shows.")
]
MemberOption = Annotated[
    list[str] | None,
    typer.Option("--metadata", metavar="KEY=VALUE", help="Only those with this in their metadata."),
]
TimeOption = Annotated[
    datetime | None,
    typer.Option(parser=parse_time, metavar="TIME", help="A bound on when it occurred (UTC)."),
]


def _filters(context: typer.Context) -> MemoryFilters:
    """From the options that `search`, `ls` and `rm` share."""
    given = context.params
    if not all("=" in member for member in given["member"] or ()):
        fail("Give --metadata as KEY=VALUE.")
    return MemoryFilters(
        type=given["type"],
        tag=given["tag"] or None,
        session_id=given["session_id"],
        agent_id=given["agent"],
        caller_id=given["caller_id"],
        metadata=dict(member.split("=", 1) for member in given["member"] or ()),
        since=given["since"],
        until=given["until"],
    )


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
    content: ContentArgument,
    type: Annotated[str, typer.Option(help="The memory's type.")] = DEFAULT_TYPE,
    tag: Annotated[list[str] | None, typer.Option(help="A tag; repeat it for more.")] = None,
    metadata: Annotated[str, typer.Option(metavar="JSON", help="Kept with the memory.")] = "{}",
    session_id: Annotated[str | None, typer.Option(help="The cell that the memory comes from.")] = None,
    agent: Annotated[str, typer.Option(help="Who remembers it.")] = "default-agent",
    caller_id: Annotated[
        str | None, typer.Option(help="The end user whose it is. By default it is shared.")
    ] = None,
    occurred_at: Annotated[
        datetime | None, typer.Option(parser=parse_time, metavar="TIME", help="When it happened (UTC).")
    ] = None,
    ttl_seconds: Annotated[int | None, typer.Option(min=1, help="Erase it after so long.")] = None,
    branch: BranchOption = TRUNK_NAME,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Store a memory, and print its id."""
    text, json = _read_input() if content == "-" else content, metadata.encode(errors="surrogateescape")
    jsontext.canonical(json)
    with connect(url, workspace) as client:
        memory = client.memory(agent, caller_id=caller_id).on(branch)
        memory_id = memory.remember(
            text,
            type=type,
            tags=tag or (),
            metadata=msgspec.Raw(json),
            session_id=session_id,
            occurred_at=occurred_at,
            ttl_seconds=ttl_seconds,
        )
    if as_json:
        print_json({"memory_id": memory_id})
    else:
        print(memory_id)


@app.command()
def search(
    context: typer.Context,
    query: Annotated[str, typer.Argument(help="Plain text.")],
    top_k: Annotated[int, typer.Option("--top-k", "-k", help="How many memories to show, up to 100.")] = 10,
    keywords: Annotated[bool, typer.Option("--keywords", help="Match words only, with no model.")] = False,
    type: TypeOption = None,
    tag: TagOption = None,
    session_id: SessionOption = None,
    agent: AgentOption = None,
    caller_id: CallerOption = None,
    member: MemberOption = None,
    since: TimeOption = None,
    until: TimeOption = None,
    branch: BranchOption = TRUNK_NAME,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find memories by meaning and keywords, best first."""
    with connect(url, workspace) as client:
        hits = (
            client.memory().on(branch).search(query, top_k=top_k, semantic=not keywords, **_filters(context))
        )
    if as_json:
        print_json([msgspec.structs.asdict(hit) for hit in hits])
    else:
        print_table(("SCORE", *_HEADERS), ((f"{hit.score:.2f}", *_row(hit)) for hit in hits))


@app.command()
def ls(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=1, help="How many to show.")] = 50,
    offset: Annotated[int, typer.Option(min=0, help="How many to pass over first.")] = 0,
    type: TypeOption = None,
    tag: TagOption = None,
    session_id: SessionOption = None,
    agent: AgentOption = None,
    caller_id: CallerOption = None,
    member: MemberOption = None,
    since: TimeOption = None,
    until: TimeOption = None,
    branch: BranchOption = TRUNK_NAME,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """List memories, newest first: the shared ones, unless --caller-id is given."""
    with connect(url, workspace) as client:
        found = client.memory().on(branch).memories(limit=limit + 1, offset=offset, **_filters(context))
    if as_json:
        print_json([msgspec.structs.asdict(memory) for memory in found[:limit]])
    else:
        print_table(
            ("TIME", *_HEADERS), ((when(m.occurred_at or m.created_at), *_row(m)) for m in found[:limit])
        )
    if found[limit:]:
        print(f"There are more: add --offset {offset + limit}", file=sys.stderr)


@app.command()
def edit(
    memory_id: IdArgument,
    content: ContentArgument,
    expected_version: VersionOption = None,
    branch: BranchOption = TRUNK_NAME,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Replace a memory's text, and erase the old one."""
    text = _read_input() if content == "-" else content
    with connect(url, workspace) as client:
        client.memory().on(branch).update(memory_id, text, expected_version=expected_version)
    if as_json:
        print_json({"updated": True, "memory_id": memory_id})


@app.command()
def rm(
    context: typer.Context,
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The memories' ids.")] = None,
    expected_version: VersionOption = None,
    type: TypeOption = None,
    tag: TagOption = None,
    session_id: SessionOption = None,
    agent: AgentOption = None,
    caller_id: Annotated[str | None, typer.Option(help="Only this end user's memories.")] = None,
    member: MemberOption = None,
    since: TimeOption = None,
    until: TimeOption = None,
    branch: BranchOption = TRUNK_NAME,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Erase memories from a branch, by their ids or by a filter. This cannot be undone."""
    filters = _filters(context)
    if bool(ids) == any(value not in (None, {}) for value in filters.values()):
        fail("Give either ids or a filter.")
    if expected_version is not None and len(ids or ()) != 1:
        fail("--expected-version needs exactly one id.")
    with connect(url, workspace) as client:
        memory = client.memory().on(branch)
        # A wrong id stops the command before it has erased anything.
        found = [memory.recall(each).id for each in dict.fromkeys(ids or ())]
        for each in found:
            memory.forget(each, expected_version=expected_version)
        count = len(found) or memory.forget_all(**filters)
    if as_json:
        print_json({"deleted": count})
    else:
        print(f"Deleted {count} {'memory' if count == 1 else 'memories'}.")


@app.command()
def diff(
    source: Annotated[str, typer.Argument(metavar="BRANCH", help="A memory branch's name or id.")],
    target: Annotated[str, typer.Option(help="The branch to compare it with.")] = TRUNK_NAME,
    caller_id: Annotated[
        str, typer.Option(help="Only this end user's memories, and the shared ones.")
    ] = EVERY_CALLER,
    url: UrlOption = None,
    workspace: WorkspaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show how a branch differs from the target, and what merging it would do there."""
    with connect(url, workspace) as client:
        memory = client.memory(caller_id=caller_id).on(target)
        found = memory.diff(source)
        if as_json:
            print_json(found)
            return
        rows = [
            (
                each.kind,
                each.merge,
                *_row((memory if each.kind == "removed" else memory.on(source)).recall(each.id)),
            )
            for each in found.entity_diffs
        ]
    print_table(("CHANGE", "A MERGE", *_HEADERS), rows)


def _row(memory: MemoryRecord) -> tuple[str | None, ...]:
    return memory.id, memory.caller_id, memory.memory_type, _shortened(memory.content)


def _shortened(content: str) -> str:
    return content if len(content) <= _SHOWN_CHARACTERS else f"{content[:_SHOWN_CHARACTERS]}..."
