"""Litestream, driven so that it cannot lose data silently.

- A prefix has one writer, ever: each registration gets a new prefix and a new meta directory.
- `/sync` is called with `timeout: -1`. With any other value Litestream drops its read lock afterwards, and a
  later checkpoint makes the replica corrupt. The deadline is kept here instead.
- Compaction and retention are off, so a prefix only grows, and a restore at a txid gives the same file
  whatever was written after it. Registering again is what compacts.
"""

import asyncio
import json
import logging
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellq_core.errors import SetupError
from cellq_worker.processes import die_with_parent
from cellq_worker.storage.bucket import Bucket, DirectoryBucket

log = logging.getLogger(__name__)

OLDEST_VERSION = (0, 5, 17)
_NEVER = "876000h"
_SOCKET_PATH_BYTES = 100
_CALL_SECONDS = 20
_SLOWEST_BYTES_A_SECOND = 2 * 2**20


class LitestreamError(OSError):
    pass


def find_binary(setting: str | None) -> str:
    """The binary that the setting names, else the one on PATH, else the one installed with cellq."""
    binary = shutil.which(setting or "litestream")
    if not setting:
        binary = binary or shutil.which("litestream", path=sysconfig.get_path("scripts"))
    if binary is None:
        raise SetupError(
            f"{setting or 'Litestream'} was not found: install cellq's `server` extra, "
            "or set CELLQ_LITESTREAM to a Litestream binary."
        )
    printed = subprocess.run([binary, "version"], capture_output=True, text=True, timeout=30).stdout
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", printed)
    if version is None or tuple(map(int, version.groups())) < OLDEST_VERSION:
        raise SetupError(
            f"{binary} is {'version ' + version[0] if version else 'of an unknown version'}, and cellq needs "
            f"Litestream {'.'.join(map(str, OLDEST_VERSION))} or later: upgrade it, or set CELLQ_LITESTREAM."
        )
    return os.path.abspath(binary)


def last_txid(path: str) -> int:
    """The last txid in a replica's file, which is named `<first>-<last>.ltx`; 0 for any other object."""
    match = re.search(r"-([0-9a-f]{16})\.ltx$", path)
    return int(match[1], 16) if match else 0


def restore(binary: str, source: DirectoryBucket, prefix: str, txid: int | None, path: Path) -> None:
    """Restore a replica to `path`; this blocks. A short restore can succeed, so check the file."""
    point = ["-txid", f"{txid:016x}"] if txid else []
    finished = subprocess.run(
        [binary, "restore", "-o", str(path), *point, source.replica_url(prefix)],
        cwd=source.directory,
        # Most of a small restore is Go starting up, and these take a third off that.
        env={"GOGC": "off", "GOMEMLIMIT": "256MiB", "GOMAXPROCS": "1"},
        capture_output=True,
        process_group=0,
    )
    if finished.returncode < 0:
        raise OSError(f"restoring {prefix} was ended by signal {-finished.returncode}")
    if finished.returncode or not path.exists():
        cause = (finished.stdout + finished.stderr).decode(errors="replace").strip().rpartition("\n")[2]
        raise LitestreamError(f"restoring {prefix} failed: {cause}")


@dataclass
class Registration:
    path: Path
    prefix: str
    # Registrations are lost with the process that took them.
    process: "subprocess.Popen[bytes]"
    txid: int = 0

    @property
    def alive(self) -> bool:
        return self.process.poll() is None


class Daemon:
    """A worker's one Litestream process. If it dies, the next registration starts another."""

    def __init__(self, binary: str, bucket: Bucket, directory: Path) -> None:
        self._binary, self._bucket, self._directory = binary, bucket, directory
        self._process: subprocess.Popen[bytes] | None = None
        self._starting = asyncio.Lock()
        self._socket = directory / "litestream.sock"
        self._cleanup = ExitStack()

    async def start(self) -> "subprocess.Popen[bytes]":
        async with self._starting:
            if self._process and self._process.poll() is None:
                return self._process
            if self._process:
                log.warning("Litestream died; starting another")
            self.stop()
            self._process = process = self._spawn()
            # A failed bind is only a warning in Litestream's log.
            for _ in range(1000):
                with suppress(OSError):
                    await self._call("GET", "/info", {}, _CALL_SECONDS)
                    return process
                if process.poll() is not None:
                    break
                await asyncio.sleep(0.01)
            self.stop()
            raise LitestreamError("Litestream did not start")

    def _spawn(self) -> "subprocess.Popen[bytes]":
        self._socket = self._directory / "litestream.sock"
        if len(os.fsencode(self._socket)) > _SOCKET_PATH_BYTES:
            short = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cellq-"))
            self._socket = Path(short, "litestream.sock")
        self._socket.unlink(missing_ok=True)
        config = {
            "socket": {"enabled": True, "path": str(self._socket)},
            "levels": [{"interval": _NEVER}],
            "snapshot": {"interval": _NEVER, "retention": _NEVER},
            "l0-retention": _NEVER,
            "l0-retention-check-interval": _NEVER,
            "retention": {"enabled": False},
            "shutdown-sync-timeout": "0s",
            # Its errors come back through the socket, and are logged with their cell.
            "logging": {"level": "error"},
        }
        path = self._directory / "litestream.yml"
        path.write_text(json.dumps(config, ensure_ascii=False))
        return subprocess.Popen(
            [self._binary, "replicate", "-config", str(path), "-no-expand-env"],
            cwd=self._bucket.directory,
            # Its heap is small and its garbage plentiful, so by default Go would collect all the time.
            env={"GOGC": "150", **os.environ},
            stdout=subprocess.DEVNULL,
            preexec_fn=die_with_parent,
            # Ctrl-C must not reach it: the worker needs it for its last round.
            process_group=0,
        )

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._cleanup.close()

    async def _call(self, method: str, route: str, body: dict[str, Any], seconds: float) -> dict[str, Any]:
        # A round makes up to three calls a cell, and an HTTP client would cost more CPU than the sync.
        data = json.dumps(body).encode()
        try:
            async with asyncio.timeout(seconds):
                reader, writer = await asyncio.open_unix_connection(self._socket)
                try:
                    writer.write(
                        f"{method} {route} HTTP/1.0\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
                    )
                    response = await reader.read()
                finally:
                    writer.close()
            answer: dict[str, Any] = json.loads(response.partition(b"\r\n\r\n")[2])
        except (OSError, ValueError) as error:
            raise ConnectionError(f"Litestream did not answer {route}: {str(error) or 'timed out'}") from None
        if "error" in answer:
            raise LitestreamError(f"Litestream's {route} failed: {answer['error']}")
        return answer

    @asynccontextmanager
    async def _certain(self, process: "subprocess.Popen[bytes]") -> AsyncIterator[None]:
        """A call with no answer leaves unknown which files the daemon holds. Killing it settles that."""
        try:
            yield
        except ConnectionError:
            process.kill()
            process.wait()
            raise

    async def register(self, path: Path, prefix: str) -> Registration:
        """Start replicating to a prefix that was never used. Until `unregister`, nothing may checkpoint."""
        process = await self.start()
        with suppress(FileNotFoundError):
            shutil.rmtree(_meta_directory(path))
        async with self._certain(process):
            body = {"path": str(path), "replica_url": self._bucket.replica_url(prefix)}
            if (await self._call("POST", "/register", body, _CALL_SECONDS))["status"] != "registered":
                raise ConnectionError("Litestream was already replicating the file")
        return Registration(path, prefix, process)

    async def sync(self, registration: Registration, size_bytes: int) -> int:
        """Return a txid at which the bucket holds all that was committed before this call."""
        body = {"path": str(registration.path), "wait": True, "timeout": -1}
        needed, seconds = 0, _CALL_SECONDS + size_bytes / _SLOWEST_BYTES_A_SECOND
        for _ in range(5):
            if not registration.alive:
                raise LitestreamError("Litestream died")
            answer = await self._call("POST", "/sync", body, seconds)
            needed = needed or answer["txid"]
            if answer["replicated_txid"] >= needed > 0:
                if not registration.txid:
                    await asyncio.to_thread(self._bucket.settle, registration.prefix)
                registration.txid = int(answer["replicated_txid"])
                return registration.txid
        raise LitestreamError("Litestream's replica stays behind its file")

    async def unregister(self, registration: Registration) -> None:
        """Returns once the daemon has let go of the file. That proves nothing about the replica."""
        if registration.alive:
            with suppress(OSError):
                async with self._certain(registration.process):
                    body = {"path": str(registration.path), "timeout": _CALL_SECONDS // 2}
                    await self._call("POST", "/unregister", body, _CALL_SECONDS)
        shutil.rmtree(_meta_directory(registration.path), ignore_errors=True)


def _meta_directory(path: Path) -> Path:
    return path.with_name(f".{path.name}-litestream")
