"""A connection to one *run* of Redis: from one start or failover to the next.

Durability hangs on knowing which Redis said what. So a connection reads the server's run id when it connects,
and never reconnects or retries: when it breaks, its owner makes a new one and decides what to send again.
Calls are pipelined, and cost one write and one future each.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha1
from importlib.resources import files
from typing import Any, cast

import hiredis

from cellq_core.errors import SetupError
from cellq_core.redis.address import Address

Argument = bytes | str | int
OnMessage = Callable[[bytes, bytes], None]

CONNECT_SECONDS = 5
SENTINEL_SECONDS = 1
# A connection that waits for a reply and hears nothing at all for this long is taken for dead.
SILENCE_SECONDS = 10
# What a Redis user needs, in the words of ACL SETUSER.
ACL_RULES = "~cellq:* ~rq:* &cellq:* +@all -@dangerous +info +config|get +bgrewriteaof"
_GIVE_ACL = f"give cellq's user the ACL rules `{ACL_RULES}`"


class RedisFailure(ConnectionError):
    """Redis could not be reached, or the connection broke. A call under way may or may not have run."""


class RedisError(RedisFailure):
    """Redis answered with an error."""


class UnfitRedis(RedisError):
    """The server answers, but no wait will make it one that cellq can use."""


def refuse_if_unfit(address: Address, error: BaseException) -> None:
    """For a server at its start: raises `SetupError` if waiting for this Redis is of no use."""
    text = str(error)
    if isinstance(error, UnfitRedis) or text.startswith(("WRONGPASS", "NOAUTH")):
        raise SetupError(f"Redis at {address} cannot be used: {text.rstrip('.')}.") from None
    if isinstance(error, RedisError) and (text.startswith("NOPERM") or "ACL" in text):
        raise SetupError(f"Redis at {address} cannot be used ({text}): {_GIVE_ACL}.") from None


class Script:
    """Lua files, joined. `package.name` stands for `lua/name.lua` in that package."""

    def __init__(self, *names: str, flags: str = "") -> None:
        paths = (name.rpartition(".") for name in names)
        parts = [(files(package) / "lua" / f"{name}.lua").read_bytes() for package, _, name in paths]
        self.source = b"\n".join([f"#!lua flags={flags}".encode(), *parts] if flags else parts)
        self.sha = sha1(self.source, usedforsecurity=False).hexdigest()


class RedisConnection(asyncio.Protocol):
    def __init__(self, address: Address, on_message: OnMessage | None) -> None:
        self.run = ""
        # The address that Sentinel gave, if any, and whether the server has been a replica since it started.
        self.master = ""
        self.promoted = False
        self._address = address
        self._server: tuple[str, int] | None = None
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._reader = hiredis.Reader(replyError=RedisError)
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self._loaded: set[Script] = set()
        self._quiet_checks = 0
        self.closed: asyncio.Future[None] = self._loop.create_future()

    @classmethod
    async def connect(cls, address: Address, on_message: OnMessage | None = None) -> "RedisConnection":
        """With `on_message`, it is for subscribing, and gets each message's channel and data."""
        server = None if address.path else await _find_master(address)
        connection = await cls._open(address, server, on_message)
        try:
            if address.password:
                await connection.call("AUTH", address.username or "default", address.password)
            if address.database:
                await connection.call("SELECT", address.database)
            connection.run = await connection._read_run()
            connection.master = "{}:{}".format(*server) if server and address.service else ""
        except BaseException:
            connection.close()
            raise
        return connection

    @classmethod
    async def _open(
        cls, address: Address, server: tuple[str, int] | None, on_message: OnMessage | None = None
    ) -> "RedisConnection":
        connection = cls(address, on_message)
        connection._server = server
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if server is None:
                    await connection._loop.create_unix_connection(lambda: connection, address.path)
                else:
                    await connection._loop.create_connection(
                        lambda: connection, *server, ssl=address.tls_context()
                    )
        except OSError as error:
            raise RedisFailure(f"cannot connect to Redis at {address}: {str(error) or 'timed out'}") from None
        return connection

    async def info(self, *sections: str) -> dict[str, str]:
        lines = (await self.call("INFO", *sections)).decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    async def _read_run(self) -> str:
        try:
            info = await self.info("server", "replication")
        except RedisError as error:
            if str(error).startswith("NOPERM"):
                raise UnfitRedis(f"it does not allow INFO; {_GIVE_ACL}") from None
            if str(error).startswith("ERR unknown command"):
                raise UnfitRedis("it has no INFO command, which cellq needs; enable it") from None
            if str(error).startswith(("ERR syntax", "ERR wrong number")):
                raise UnfitRedis("cellq needs Redis 7.0 or later, or Valkey") from None
            raise
        if info.get("role", "master") != "master":
            raise RedisError(f"the Redis at {self._address} is a replica")
        if missing := [name for name in ("run_id", "master_replid", "role") if not info.get(name)]:
            raise UnfitRedis(
                f"its INFO has no {' or '.join(missing)}, without which cellq cannot notice a restart or a "
                "failover; connect straight to Redis 7.0 or later, or Valkey, and not through a proxy"
            )
        self.promoted = bool(info.get("master_replid2", "").strip("0"))
        # A server that was demoted and promoted again keeps its run id, but not its replication id.
        return f"{info['run_id'][:16]}{info['master_replid'][:16]}"

    async def verify(self) -> None:
        """Close the connection, and raise, unless it still leads to the same run of the current master."""
        try:
            if self._address.service:
                # Sentinel lets a replaced master take writes for some seconds more.
                with suppress(RedisFailure):
                    if await _find_master(self._address) != self._server:
                        self.close()
            if self._on_message:
                await self.call("PING")
            elif await self._read_run() != self.run:
                raise RedisFailure("Redis has changed")
        except RedisFailure:
            self.close()
            raise

    def call(self, *arguments: Argument) -> "asyncio.Future[Any]":
        future = self._loop.create_future()
        if self._transport.is_closing():
            future.set_exception(RedisFailure("the connection to Redis is closed"))
        else:
            self._waiting.append(future)
            self._transport.write(hiredis.pack_command(arguments))  # type: ignore[arg-type]
        return future

    def tell(self, *arguments: Argument) -> None:
        """Make a call whose outcome does not matter."""
        self.call(*arguments).add_done_callback(asyncio.Future.exception)

    def script(self, script: Script, keys: list[str], *arguments: Argument) -> "asyncio.Future[Any]":
        if script in self._loaded:
            return self.call("EVALSHA", script.sha, len(keys), *keys, *arguments)
        self._loaded.add(script)
        return self.call("EVAL", script.source, len(keys), *keys, *arguments)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._watchdog = self._loop.call_later(SILENCE_SECONDS / 2, self._check_silence)

    def _check_silence(self) -> None:
        self._quiet_checks = self._quiet_checks + 1 if self._waiting else 0
        if self._quiet_checks > 2:
            self.close()
        else:
            self._watchdog = self._loop.call_later(SILENCE_SECONDS / 2, self._check_silence)

    def data_received(self, data: bytes) -> None:
        self._quiet_checks = 0
        self._reader.feed(data)
        while (reply := self._reader.gets()) is not False:
            if self._on_message and type(reply) is list and reply[0] == b"message":
                self._on_message(reply[1], reply[2])
            elif self._waiting and not (future := self._waiting.popleft()).done():
                if type(reply) is RedisError:
                    self._loaded.clear()
                    future.set_exception(reply)
                else:
                    future.set_result(reply)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watchdog.cancel()
        if not self.closed.done():
            self.closed.set_result(None)
        while self._waiting:
            if not (future := self._waiting.popleft()).done():
                future.set_exception(RedisFailure("the connection to Redis was lost"))


async def _find_master(address: Address) -> tuple[str, int]:
    """The server's address. Of several Sentinels, the one with the newest configuration is believed."""
    if address.service is None:
        return address.hosts[0]
    answers = await asyncio.gather(*(_ask_sentinel(address, host) for host in address.hosts))
    if not any(answers):
        raise RedisFailure(f"no Sentinel at {address} names a master for {address.service!r}")
    return max(answer for answer in answers if answer)[1]


async def _ask_sentinel(address: Address, host: tuple[str, int]) -> tuple[int, tuple[str, int]] | None:
    service = address.service or ""
    with suppress(RedisFailure, TimeoutError):
        async with asyncio.timeout(SENTINEL_SECONDS):
            connection = await RedisConnection._open(address, host)
            try:
                if address.sentinel_password:
                    await connection.call("AUTH", address.sentinel_password)
                fields = await connection.call("SENTINEL", "MASTER", service)
                ip, port = await connection.call("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
                return int(fields[fields.index(b"config-epoch") + 1]), (ip.decode(), int(port))
            finally:
                connection.close()
    return None
