"""Finding a Redis server, and the options that make it a write-ahead log."""

import re
import shutil
import subprocess
from collections.abc import Mapping

from cellq_core.errors import SetupError
from cellq_ops.data_dir import DataDir
from cellq_ops.supervisor import Child

_OLDEST_MAJOR = 7

DURABLE_OPTIONS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "maxmemory-policy": "noeviction",
    "io-threads": "1",
    # A snapshot would keep erased bytes after the append-only file has been rewritten.
    "save": "",
    # A write that a crash cut short was never acknowledged.
    "aof-load-truncated": "yes",
    # Room for the parts of many imports that reach one worker at once. Past it, Redis drops that worker.
    "client-output-buffer-limit": "pubsub 256mb 128mb 60",
    # A rewrite copies the whole backlog, so it should be rare, and not spend time compressing.
    "auto-aof-rewrite-min-size": "512mb",
    "rdbcompression": "no",
}


def find_redis() -> str:
    """The first `redis-server` or `valkey-server` on PATH that is new enough."""
    complaint = "Neither redis-server nor valkey-server is on PATH"
    for path in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
        output = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        version = re.search(r"v=((\d+)[\d.]*)", output)
        if version and int(version[2]) >= _OLDEST_MAJOR:
            return path
        complaint = f"{path} is version {version[1]}" if version else f"{path} does not tell its version"
    raise SetupError(f"{complaint}: install Redis {_OLDEST_MAJOR}.0 or later, or Valkey (`make up` does it).")


def redis_command(program: str, options: dict[str, str]) -> list[str]:
    """The command line of a durable server, with `options` on top."""
    return [
        program,
        *(w for name, value in (DURABLE_OPTIONS | options).items() for w in (f"--{name}", value)),
    ]


def local_redis(program: str, directory: DataDir, lock: int, env: Mapping[str, str]) -> Child:
    """The Redis of a data directory. It holds the lock too, so nobody finds an old Redis still writing."""
    options = {
        "port": "0",
        "unixsocket": str(directory.socket),
        "unixsocketperm": "600",
        "dir": str(directory.redis),
        "logfile": str(directory.redis_log),
        "loglevel": "warning",
    }
    return Child("redis", redis_command(program, options), env, [lock], directory.prepare_redis)
