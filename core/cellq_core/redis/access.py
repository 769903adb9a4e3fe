"""Redis's copy of the API keys, which counts for one run only."""

from dataclasses import dataclass, field

import msgspec

from cellq_core.api.keys import ApiKey
from cellq_core.errors import Unavailable
from cellq_core.redis import names
from cellq_core.redis.connection import RedisConnection, RedisFailure, Script

_READ_ACCESS = Script("cellq_core.redis.read_access")


@dataclass(frozen=True)
class Access:
    """Who may do what, as of one moment. Revoked keys stay in `keys`, so access never opens again."""

    cluster_id: str
    # Signs tokens. It is the same on every gateway, and outlives Redis.
    signing_secret: bytes = field(repr=False)
    keys: dict[str, ApiKey]
    revoked: frozenset[str]


async def read_access(connection: RedisConnection) -> Access:
    """Raises `Unavailable` unless a worker has loaded the keys in this run of Redis."""
    try:
        found = await connection.script(
            _READ_ACCESS, [names.CLUSTER, names.KEYS, names.REVOKED], connection.run
        )
        if not found:
            # The keys may be current, and this connection's idea of the run out of date.
            await connection.verify()
    except RedisFailure as error:
        raise Unavailable(f"The API keys cannot be read: {error}.") from None
    if not found:
        raise Unavailable("No worker has loaded the API keys from the bucket yet.")
    cluster_id, signing_secret, stored, revoked = found
    keys = [msgspec.msgpack.decode(key, type=ApiKey) for key in stored]
    return Access(
        cluster_id.decode(),
        signing_secret,
        {key.id: key for key in keys},
        frozenset(map(bytes.decode, revoked)),
    )
