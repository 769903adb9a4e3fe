"""PostgreSQL's side: a private server on a Unix socket, as cellq's Redis is, and the service of `peer`."""

import os
import pwd
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import asyncpg
import psutil
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

from cellq_core.errors import SetupError
from cellq_ops.bench import machine, peer
from cellq_ops.bench.programs import HOST, free_port, is_listening, run_to_end, running
from cellq_ops.bench.side import Side
from cellq_ops.bench.workload import Corpus, Sample

_DURABLE = {"fsync": "on", "synchronous_commit": "on", "full_page_writes": "on"}
_SHOWN = [*_DURABLE, "wal_sync_method", "shared_buffers", "max_wal_size", "server_version"]
_MOST_BUFFER_BYTES = 4 * 2**30


def _as_owner() -> dict[str, Any]:
    """Options for `subprocess`. PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def _owner_can_run(*command: object) -> bool:
    with suppress(OSError):
        words = [str(word) for word in command]
        return subprocess.run(words, capture_output=True, cwd="/", **_as_owner()).returncode == 0
    return False


def find_postgres() -> Path:
    """The folder of the server's programs."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    programs = (folder / "initdb" for folder in [*map(Path, os.get_exec_path()), *debian])
    folders = [program.resolve().parent for program in programs if os.access(program, os.X_OK)]
    for folder in folders:
        if _owner_can_run(folder / "postgres", "--version"):
            return folder
    if folders:
        raise SetupError(
            f"The PostgreSQL in {folders[0]} does not run as an unprivileged user: install another."
        )
    raise SetupError("--peers needs PostgreSQL: install it, and put the folder of its `initdb` on PATH.")


class Postgres(Side):
    name = "postgres"

    def __init__(
        self, corpus: Corpus, dsn: str, pool: "asyncpg.Pool[asyncpg.Record]", port: int, pids: dict[str, int]
    ) -> None:
        super().__init__(corpus)
        self.port, self.pool = port, pool
        self._dsn, self._pids = dsn, pids

    async def read_settings(self) -> dict[str, str]:
        settings = {name: await self.pool.fetchval("SELECT current_setting($1)", name) for name in _SHOWN}
        if lax := [name for name, value in _DURABLE.items() if settings[name] != value]:
            raise SetupError(f"PostgreSQL runs without {lax[0]}, so the comparison would not be fair.")
        return settings | {"pool_connections": str(peer.POOL_CONNECTIONS)}

    def append(self, cell: str, sample: Sample) -> Awaitable[object]:
        return self.pool.fetchrow(peer.APPEND, cell, None, sample.event_type, sample.payload)

    def append_batch(self, cell: str, samples: list[Sample]) -> Awaitable[object]:
        types, payloads = [s.event_type for s in samples], [s.payload for s in samples]
        return self.pool.fetch(peer.APPEND_BATCH, cell, len(samples), types, payloads)

    def read_last(self, cell: str, count: int) -> Awaitable[Sequence[object]]:
        return self.pool.fetch(peer.READ_LAST, cell, count)

    async def read_all(self, cell: str) -> list[tuple[int, str, Any]]:
        return [(row[0], row[1], row[2]) for row in await self.pool.fetch(peer.READ_ALL, cell)]

    async def count_events(self) -> dict[str, int]:
        return {row[0]: row[1] for row in await self.pool.fetch(peer.COUNT_EVENTS)}

    @contextmanager
    def saver(self) -> Iterator[Any]:
        with PostgresSaver.from_conn_string(self._dsn) as saver:
            saver.setup()
            yield saver

    @asynccontextmanager
    async def async_saver(self) -> AsyncIterator[Any]:
        """On a pool, with the options that the saver gives a connection of its own."""
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        pool: AsyncConnectionPool[Any] = AsyncConnectionPool(
            self._dsn, min_size=peer.POOL_CONNECTIONS, kwargs=options, open=False
        )
        async with pool:
            await pool.wait()
            saver: Any = AsyncPostgresSaver(pool)
            # Older versions hold this around every query, though a pool needs no lock.
            saver.lock = nullcontext()
            await saver.setup()
            yield saver

    def cpu_seconds(self) -> dict[str, float]:
        return {role: machine.family_cpu_seconds(pid) for role, pid in self._pids.items()}

    async def backlog_bytes(self) -> int:
        return 0

    async def carried_bytes(self) -> int:
        return 0

    async def replicate(self) -> None:
        """This server has no replica."""

    async def settle(self) -> None:
        await self.rest()

    async def rest(self) -> None:
        await self.pool.execute("VACUUM ANALYZE")
        await self.pool.execute("CHECKPOINT")


def _server_options(home: Path) -> list[str]:
    buffer_bytes = min(psutil.virtual_memory().total // 4, _MOST_BUFFER_BYTES)
    settings = _DURABLE | {
        "listen_addresses": "",
        "unix_socket_directories": f'"{home}"',
        "shared_buffers": f"{buffer_bytes // 2**20}MB",
        # Room for a whole turn, so that no checkpoint is forced into one, and its WAL files are reused.
        "max_wal_size": "4GB",
        "min_wal_size": "2GB",
        "random_page_cost": "1.1",
        "jit": "off",
    }
    return [f"--{name}={value}" for name, value in settings.items()]


def _accepts_connections(home: Path) -> bool:
    with suppress(FileNotFoundError):
        return (home / "postmaster.pid").read_text().split()[-1:] == ["ready"]
    return False


@asynccontextmanager
async def postgres_server(folder: Path) -> AsyncIterator[tuple[str, int]]:
    """A new server's address, and its process's id."""
    programs, owner, home = find_postgres(), _as_owner(), folder / "postgres"
    # The server trusts whoever reaches its socket, so nobody else may.
    home.mkdir(0o700)
    if owner:
        os.chown(home, owner["user"], owner["group"])
        if not _owner_can_run("test", "-w", home):
            raise SetupError(f"PostgreSQL runs as `nobody`, who cannot reach {folder}: pass another --data.")
    options = ["--username=bench", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
    await run_to_end([programs / "initdb", *options, home], folder / "initdb.log", **owner)
    command = [programs / "postgres", "-D", home, *_server_options(home)]
    # SIGQUIT stops it without a last checkpoint, which data that is about to be deleted does not need.
    async with running(command, folder / "postgres.log", stop=signal.SIGQUIT, **owner) as server:
        await server.wait_until(lambda: _accepts_connections(home))
        yield f"postgresql:///postgres?user=bench&host={quote(str(home))}", server.process.pid


@asynccontextmanager
async def start_postgres(corpus: Corpus, folder: Path) -> AsyncIterator[Postgres]:
    async with AsyncExitStack() as started:
        (dsn, server_pid), port = await started.enter_async_context(postgres_server(folder)), free_port()
        uvicorn = [
            *(sys.executable, "-P", "-m", "uvicorn", f"{peer.__name__}:app", "--host", HOST, "--port", port),
            *("--loop=uvloop", "--http=httptools", "--no-access-log", "--no-proxy-headers"),
            *("--no-server-header", "--timeout-keep-alive=600"),
        ]
        service = await started.enter_async_context(
            running(uvicorn, folder / "fastapi.log", {peer.DSN_VARIABLE: dsn})
        )
        pool = await peer.create_pool(dsn)
        started.callback(pool.terminate)
        await pool.execute(peer.SCHEMA)
        await service.wait_until(lambda: is_listening(port))
        pids = {"fastapi": service.process.pid, "postgres": server_pid}
        yield Postgres(corpus, dsn, pool, port, pids)
