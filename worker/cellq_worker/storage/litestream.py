"""Litestream, driven so that it cannot lose data silently.

- A prefix has one writer, ever: each registration gets a new prefix and a new meta directory.
- `/sync` is called with `timeout: -1`. With any other value Litestream drops its read lock afterwards, and a
  later checkpoint makes the replica corrupt. The deadline is kept here instead.
- Compaction and retention are off, so a prefix only grows, and a restore at a txid gives the same file
  whatever was written after it. Registering again is what compacts.
- A sync returns only a txid that has passed its check (`storage/replica_check.py`).
- Each registration leaves behind a connection to the bucket for 90 seconds, and some memory for good. So
  brief ones go to a second process, which is soon replaced.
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
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from cellq_core.errors import SetupError
from cellq_worker.processes import die_with_parent
from cellq_worker.storage.bucket import Bucket, BucketRefusal, is_refusal, upload_seconds
from cellq_worker.storage.directory import DirectoryBucket
from cellq_worker.storage.replica_check import ReplicaCheck

log = logging.getLogger(__name__)

OLDEST_VERSION = (0, 5, 17)
_NEVER = "876000h"
_SOCKET_PATH_BYTES = 100
_CALL_SECONDS = 20
# A sync that is slower than this goes on beside the rounds.
_AWAITED_BYTES_A_SECOND = 2 * 2**20
_BRIEF_REGISTRATIONS = 256
_BRIEF_SECONDS = 30


class LitestreamError(OSError):
    pass


class LitestreamRefusal(LitestreamError, BucketRefusal):
    """The store has refused one of Litestream's requests."""


def _failure(route: str, message: str) -> LitestreamError:
    # The request's ids would make each failure look like a new one.
    message = re.sub(r"(RequestID|HostID): [^,]*, ", "", message)
    answer = re.search(r"StatusCode: (\d+), (?:api error )?([\w.]+)", message)
    kind = LitestreamRefusal if answer and is_refusal(int(answer[1]), answer[2]) else LitestreamError
    return kind(f"Litestream's {route} failed: {message}")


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


class _Process:
    """One `litestream replicate`. Its registrations are lost with it."""

    def __init__(self, binary: str, bucket: Bucket, env: dict[str, str], socket: Path) -> None:
        # How many registrations it has been given, and how many of them are not over.
        self.taken = self.held = 0
        self.retired = False
        self._cleanup = ExitStack()
        config_path = socket.with_suffix(".yml")
        if len(os.fsencode(socket)) > _SOCKET_PATH_BYTES:
            short = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="cellq-"))
            socket = Path(short, socket.name)
        self._socket = socket
        for path in (config_path, socket):
            self._cleanup.callback(path.unlink, missing_ok=True)
        config = {
            "socket": {"enabled": True, "path": str(socket)},
            "levels": [{"interval": _NEVER}],
            "snapshot": {"interval": _NEVER, "retention": _NEVER},
            "l0-retention": _NEVER,
            "l0-retention-check-interval": _NEVER,
            "retention": {"enabled": False},
            "shutdown-sync-timeout": "0s",
            # Its errors come back through the socket, and are logged with their cell.
            "logging": {"level": "error"},
        }
        # Only the bucket says where replicas go, and with which credentials.
        inherited = {n: value for n, value in os.environ.items() if not n.startswith(("AWS_", "LITESTREAM_"))}
        with self._cleanup:
            config_path.write_text(json.dumps(config, ensure_ascii=False))
            self._child = subprocess.Popen(
                [binary, "replicate", "-config", str(config_path), "-no-expand-env"],
                cwd=bucket.directory,
                # Its heap is small and its garbage plentiful, so by default Go would collect all the time.
                env={"GOGC": "150", **inherited, **env},
                stdout=subprocess.DEVNULL,
                preexec_fn=die_with_parent,
                # Ctrl-C must not reach it: the worker needs it for its last round.
                process_group=0,
            )
            self._cleanup = self._cleanup.pop_all()

    @property
    def alive(self) -> bool:
        return self._child.poll() is None

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        self._cleanup.close()

    def retire(self) -> None:
        """Take no more registrations, and end with the last."""
        self.retired = True
        if not self.held:
            self.kill()

    def release(self) -> None:
        self.held -= 1
        if self.retired:
            self.retire()

    async def wait_until_ready(self) -> None:
        # A failed bind is only a warning in Litestream's log.
        for _ in range(1000):
            with suppress(OSError):
                await self.call("GET", "/info", {}, _CALL_SECONDS)
                return
            if not self.alive:
                break
            await asyncio.sleep(0.01)
        raise LitestreamError("Litestream did not start")

    async def call(self, method: str, route: str, body: dict[str, Any], seconds: float) -> dict[str, Any]:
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
            raise _failure(route, answer["error"])
        return answer

    @asynccontextmanager
    async def certain(self) -> AsyncIterator[None]:
        """A call with no answer leaves unknown which files the process holds. Killing it settles that."""
        try:
            yield
        except ConnectionError:
            self.kill()
            raise


@dataclass
class Registration:
    path: Path
    prefix: str
    process: _Process
    check: ReplicaCheck
    # When a sync began that has had no answer since.
    unanswered_at: float | None = None
    ended: bool = False

    @property
    def txid(self) -> int:
        return self.check.txid

    @property
    def alive(self) -> bool:
        return self.process.alive


class Daemon:
    """A worker's Litestream. If a process of it dies, the next registration starts another."""

    def __init__(self, binary: str, bucket: Bucket, directory: Path) -> None:
        self._binary, self._bucket, self._directory = binary, bucket, directory
        self._processes: list[_Process] = []
        # The processes that take registrations, by whether those are brief.
        self._taking: dict[bool, _Process] = {}
        self._starting = asyncio.Lock()
        self._serials = count(1)

    async def start(self, brief: bool = False) -> _Process:
        async with self._starting:
            if (process := self._taking.get(brief)) and not process.retired:
                if process.alive:
                    return process
                log.warning("Litestream died; starting another")
                process.kill()
            env = await asyncio.to_thread(self._bucket.litestream_env)
            socket = self._directory / f"litestream-{next(self._serials)}.sock"
            process = _Process(self._binary, self._bucket, env, socket)
            self._processes = [*(each for each in self._processes if each.alive), process]
            try:
                await process.wait_until_ready()
            except BaseException:
                process.kill()
                raise
            if brief:
                asyncio.get_running_loop().call_later(_BRIEF_SECONDS, process.retire)
            self._taking[brief] = process
            return process

    def stop(self) -> None:
        for process in self._processes:
            process.kill()

    async def register(self, path: Path, prefix: str, *, brief: bool = False) -> Registration:
        """Start replicating to a prefix that was never used. Until `unregister`, nothing may checkpoint.

        A `brief` registration is meant for one sync.
        """
        meta = _meta_directory(path)
        with suppress(FileNotFoundError):
            shutil.rmtree(meta)
        process = await self.start(brief)
        process.taken += 1
        process.held += 1
        if brief and process.taken >= _BRIEF_REGISTRATIONS:
            process.retire()
        try:
            async with process.certain():
                body = {"path": str(path), "replica_url": self._bucket.replica_url(prefix)}
                if (await process.call("POST", "/register", body, _CALL_SECONDS))["status"] != "registered":
                    raise ConnectionError("Litestream was already replicating the file")
        except BaseException:
            process.release()
            raise
        return Registration(path, prefix, process, ReplicaCheck(self._bucket, prefix, path, meta / "ltx/0"))

    async def sync(self, registration: Registration, size_bytes: int) -> int:
        """Return a txid at which the bucket is shown to hold all that was committed before this call.

        After `BadReplica` the registration is of no more use. `apsw.CorruptError` speaks of the local file.
        """
        check = registration.check
        pin = await asyncio.to_thread(check.pin)
        try:
            txid = await self._upload(registration, size_bytes)
            if not check.txid:
                await asyncio.to_thread(self._bucket.settle, registration.prefix)
        except BaseException:
            pin.db.close()
            raise
        await asyncio.to_thread(check.confirm, pin, txid)
        return txid

    async def _upload(self, registration: Registration, size_bytes: int) -> int:
        body = {"path": str(registration.path), "wait": True, "timeout": -1}
        needed, seconds = 0, _CALL_SECONDS + size_bytes / _AWAITED_BYTES_A_SECOND
        for _ in range(5):
            if not registration.alive:
                raise LitestreamError("Litestream died")
            since = registration.unanswered_at or time.monotonic()
            registration.unanswered_at = None
            try:
                answer = await registration.process.call("POST", "/sync", body, seconds)
            except ConnectionError:
                registration.unanswered_at = since
                if time.monotonic() - since < upload_seconds(size_bytes):
                    raise
                # Litestream would wait for a day, and nothing else ends its request.
                registration.process.kill()
                raise LitestreamError("an upload to the bucket has stalled") from None
            needed = needed or answer["txid"]
            if answer["replicated_txid"] >= needed > 0:
                return int(answer["replicated_txid"])
        raise LitestreamError("Litestream's replica stays behind its file")

    async def unregister(self, registration: Registration) -> None:
        """Returns once the daemon has let go of the file. That proves nothing about the replica."""
        process = registration.process
        if process.alive:
            with suppress(OSError):
                async with process.certain():
                    body = {"path": str(registration.path), "timeout": _CALL_SECONDS // 2}
                    await process.call("POST", "/unregister", body, _CALL_SECONDS)
        if not registration.ended:
            registration.ended = True
            process.release()
        await asyncio.to_thread(shutil.rmtree, _meta_directory(registration.path), ignore_errors=True)


def _meta_directory(path: Path) -> Path:
    return path.with_name(f".{path.name}-litestream")
