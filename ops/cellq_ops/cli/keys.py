"""`cellq keys`: API keys, managed through Redis, which is trusted without one."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from cellq_core import cluster
from cellq_core.api.base import Role
from cellq_core.api.keys import ApiKey, describe_key, digest_secret, new_secret
from cellq_core.errors import InvalidRequest, NotFound, Unavailable
from cellq_core.identity import DEFAULT_WORKSPACE
from cellq_core.redis.access import Access, read_access
from cellq_core.redis.sender import Sender
from cellq_core.settings import Settings
from cellq_ops.cli.common import DataOption, JsonOption, redis_url
from cellq_ops.printing import print_json, print_table

T = TypeVar("T")

app = typer.Typer(name="keys", help="Create, list and revoke API keys.", no_args_is_help=True)

# A gateway without keys looks for one several times a second.
_CLOSING_SECONDS = 0.6
_RETRY_SECONDS = 0.2


def _run(data: Path | None, work: Callable[[Sender, Access], Awaitable[T]]) -> T:
    async def connected(url: str) -> T:
        async with Sender(url, Settings().request_seconds) as sender:
            return await work(sender, await _read_access(sender))

    return asyncio.run(connected(redis_url(data)))


async def _read_access(sender: Sender) -> Access:
    """Waits for a worker to load the keys, as it must after Redis has started."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + sender.request_seconds
    while True:
        try:
            return await read_access(await sender.connection())
        except Unavailable:
            if loop.time() >= deadline:
                raise
        await asyncio.sleep(_RETRY_SECONDS)


def _describe(key: ApiKey, revoked: bool) -> dict[str, object]:
    fields = {name: getattr(key, name) for name in ("id", "workspace", "role", "label", "created_at")}
    return fields | {"revoked": revoked}


@app.command()
def create(
    workspace: Annotated[str, typer.Option(help="The workspace that the key sees.")] = DEFAULT_WORKSPACE,
    read_only: Annotated[bool, typer.Option("--read-only", help="The key cannot write.")] = False,
    operator: Annotated[
        bool, typer.Option("--operator", help="The key also sees the cluster's status and metrics.")
    ] = False,
    label: Annotated[str, typer.Option(help="A note on who holds the key.")] = "",
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print a new key. Only its hash is kept, so it cannot be shown again."""
    if read_only and operator:
        raise InvalidRequest("Give at most one of --read-only and --operator.")
    role: Role = "read" if read_only else "operator" if operator else "write"
    secret = new_secret()
    key = describe_key(secret, workspace, role, label)
    if key.is_bootstrap:
        raise InvalidRequest("That label marks the key of CELLQ_BOOTSTRAP_KEY; choose another.")

    async def add(sender: Sender, before: Access) -> None:
        await cluster.add_key(sender, key)
        if not before.keys:
            await asyncio.sleep(_CLOSING_SECONDS)
            print("This is the first key: from now on, every request needs one.", file=sys.stderr)

    _run(data, add)
    if as_json:
        print_json({"key": secret} | _describe(key, revoked=False))
    else:
        print(secret)


@app.command("list")
def list_keys(
    workspace: Annotated[str | None, typer.Option(help="Only this workspace's keys.")] = None,
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the keys, oldest first."""

    async def read(sender: Sender, found: Access) -> list[dict[str, object]]:
        keys = sorted(found.keys.values(), key=lambda key: (key.created_at, key.id))
        return [_describe(key, key.id in found.revoked) for key in keys if workspace in (None, key.workspace)]

    keys = _run(data, read)
    if as_json:
        print_json(keys)
    else:
        rows = [[*list(key.values())[:-1], "revoked" if key["revoked"] else "active"] for key in keys]
        print_table(["ID", "WORKSPACE", "ROLE", "LABEL", "CREATED", "STATE"], rows)


@app.command()
def revoke(
    key: Annotated[str, typer.Argument(help="The key's id, from `cellq keys list`, or the key itself.")],
    data: DataOption = None,
    as_json: JsonOption = False,
) -> None:
    """Revoke a key for good. Within 5 seconds no gateway takes it, and its streams and tokens end."""

    async def withdraw(sender: Sender, found: Access) -> ApiKey:
        digest = digest_secret(key)
        known = next((each for each in found.keys.values() if key == each.id or digest == each.digest), None)
        if known is None:
            raise NotFound("There is no such key; `cellq keys list` shows their ids.")
        await cluster.revoke_key(sender, known.id)
        return known

    revoked = _run(data, withdraw)
    if as_json:
        print_json(_describe(revoked, revoked=True))
    else:
        print(f"Revoked {revoked.id}.")
