"""The check, at start, that Redis keeps what it acknowledges."""

from cellq_core.errors import SetupError
from cellq_core.link import Link, RedisError

_NEEDED = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}
_OTHERWISE = "or set CELLQ_REDIS_DURABILITY_EXTERNAL=true if its durability is handled elsewhere."


async def check_redis(link: Link, durability_external: bool) -> int:
    """Raise `SetupError` for a Redis that is too old or could lose writes. Returns its memory limit, or 0."""
    info = await link.info("server", "memory")
    if int(info["redis_version"].split(".")[0]) < 7:
        raise SetupError(f"Redis is version {info['redis_version']}; upgrade it to 7.0 or later.")
    if info.get("redis_mode", info.get("server_mode")) == "cluster":
        raise SetupError("Redis Cluster is not supported; use one Redis, with Sentinel for failover.")
    if not durability_external:
        try:
            found = [item.decode() for item in await link.call("CONFIG", "GET", *_NEEDED)]
        except RedisError:
            raise SetupError(f"Redis will not show its settings: allow CONFIG GET, {_OTHERWISE}") from None
        config = dict(zip(found[::2], found[1::2], strict=True))
        if wrong := [f"`{name} {value}`" for name, value in _NEEDED.items() if config.get(name) != value]:
            raise SetupError(f"This Redis could lose writes: give it {' and '.join(wrong)}, {_OTHERWISE}")
    return int(info.get("maxmemory", 0))
