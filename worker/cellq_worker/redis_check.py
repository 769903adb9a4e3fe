"""Checks that Redis keeps what it acknowledges: at a worker's start, on every new run, and each second."""

from cellq_core.errors import SetupError
from cellq_core.redis.connection import RedisConnection, RedisError

_NEEDED = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
_OTHERWISE = "or set CELLQ_REDIS_DURABILITY_EXTERNAL=true if its durability is handled elsewhere."
_FIRST_AOF = "Redis is still writing its first append-only file, and could lose writes until it has."


async def check_redis(connection: RedisConnection, durability_external: bool) -> int:
    """Raise `SetupError` for a Redis that is too old or could lose writes. Returns its memory limit, or 0."""
    info = await connection.info("server", "memory")
    if int(info["redis_version"].split(".")[0]) < 7:
        raise SetupError(f"Redis is version {info['redis_version']}; upgrade it to 7.0 or later.")
    if info.get("redis_mode", info.get("server_mode")) == "cluster":
        raise SetupError("Redis Cluster is not supported; use one Redis, with Sentinel for failover.")
    if not durability_external and (fault := await durability_fault(connection, "")):
        raise SetupError(fault)
    return int(info.get("maxmemory", 0))


async def durability_fault(connection: RedisConnection, last_fault: str) -> str:
    """A sentence that says why this Redis could lose writes and what to do; or nothing."""
    try:
        found = [item.decode() for item in await connection.call("CONFIG", "GET", *_NEEDED)]
    except RedisError as error:
        if str(error).startswith(("BUSY", "LOADING")):
            raise
        return f"Redis will not show its settings: allow CONFIG GET, {_OTHERWISE}"
    config = dict(zip(found[::2], found[1::2], strict=True))
    if wrong := [f"`{name} {value}`" for name, value in _NEEDED.items() if config.get(name) != value]:
        return f"This Redis could lose writes: give it {' and '.join(wrong)}, {_OTHERWISE}"
    if last_fault:
        info = await connection.info("persistence")
        if "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled")):
            return _FIRST_AOF
    return ""
