"""Checks that Redis keeps what it acknowledges: at a worker's start, on every new run, and each second."""

from cellq_core.errors import SetupError
from cellq_core.redis.connection import RedisConnection, RedisError

_FSYNCING = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_EXTERNAL = "set CELLQ_REDIS_DURABILITY_EXTERNAL=true"
_EVICTS = (
    "This Redis may evict cellq's log, and so lose writes: give it `maxmemory-policy noeviction`. "
    "On a managed Redis, that is among the provider's parameters."
)
_HIDDEN = (
    "Redis will not show whether it fsyncs every write: allow CONFIG GET. For a managed Redis that cannot, "
    f"{_EXTERNAL}; a write is then only as safe as its provider keeps it."
)
_FIRST_AOF = "Redis is still writing its first append-only file, and could lose writes until it has."


def _major_version(info: dict[str, str]) -> int:
    """Valkey gives 7, whatever its own version."""
    return int(info["redis_version"].split(".")[0])


async def check_redis(connection: RedisConnection, durability_external: bool) -> int:
    """Raise `SetupError` for a Redis that is too old or could lose writes. Returns its memory limit, or 0."""
    info = await connection.info("server", "memory")
    if _major_version(info) < 7:
        raise SetupError(f"Redis is version {info['redis_version']}; upgrade it to 7.0 or later.")
    if info.get("redis_mode", info.get("server_mode")) == "cluster":
        raise SetupError("Redis Cluster is not supported; use one Redis, with Sentinel for failover.")
    if fault := await durability_fault(connection, "", durability_external):
        raise SetupError(fault)
    return int(info.get("maxmemory", 0))


async def durability_fault(connection: RedisConnection, last_fault: str, external: bool) -> str:
    """A sentence that says why this Redis could lose writes and what to do; or nothing.

    With `external`, the operator answers for Redis's disk. Nothing makes up for eviction.
    """
    # INFO has the policy even where CONFIG is blocked.
    info = await connection.info("server", "memory")
    if info.get("maxmemory_policy") != "noeviction":
        return _EVICTS
    if external:
        return ""
    try:
        found = [item.decode() for item in await connection.call("CONFIG", "GET", *_FSYNCING)]
    except RedisError as error:
        if str(error).startswith(("BUSY", "LOADING")):
            raise
        return _HIDDEN
    config = dict(zip(found[::2], found[1::2], strict=True))
    wrong = [f"`{name} {value}`" for name, value in _FSYNCING.items() if config.get(name) != value]
    # The I/O threads of Redis 8 send replies before the fsync. Those of Redis 7 and Valkey wait for it.
    if _major_version(info) >= 8 and info.get("io_threads_active") == "1":
        wrong.append("`io-threads 1`")
    if wrong:
        return (
            f"This Redis answers before a write is on its disk: give it {' and '.join(wrong)}, "
            f"or {_EXTERNAL} if something else keeps its writes."
        )
    if last_fault:
        info = await connection.info("persistence")
        if "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled")):
            return _FIRST_AOF
    return ""
