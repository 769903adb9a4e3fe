"""The cluster's record and API keys. The bucket holds them; Redis has a copy for each of its runs."""

import asyncio
import secrets

import msgspec
from msgspec import Struct

from cellq_core.api.keys import ApiKey
from cellq_core.errors import KeyNotFound, SetupError
from cellq_core.redis import names
from cellq_core.redis.connection import RedisConnection
from cellq_core.redis.wire import encode
from cellq_worker import scripts
from cellq_worker.storage import layout
from cellq_worker.storage.bucket import Bucket, check_create_only

BUCKET_VERSION = 1

_OTHER_CLUSTER = (
    "This Redis serves a cluster that the bucket does not hold: "
    "check CELLQ_BUCKET_URL and CELLQ_REDIS_URL, or give a new cluster an empty Redis."
)


class Record(Struct):
    version: int
    id: str
    shards: int
    secret: str


def _parse(data: bytes) -> Record:
    try:
        if (version := msgspec.json.decode(data)["version"]) > BUCKET_VERSION:
            raise SetupError(f"The bucket has format {version}, newer than this cellq reads: upgrade cellq.")
        return msgspec.json.decode(data, type=Record)
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"The bucket's {layout.CLUSTER} is not a cellq cluster record.") from None


def read_record(bucket: Bucket) -> Record | None:
    return _parse(bucket.get(layout.CLUSTER)) if bucket.exists(layout.CLUSTER) else None


async def join(bucket: Bucket, connection: RedisConnection, shards: int) -> Record:
    """Find the bucket's cluster, or found one. Of workers that race to found it, all adopt the winner's."""
    cached = await connection.call("HGET", names.CLUSTER, "id")
    record = await asyncio.to_thread(read_record, bucket)
    if record is None and cached is None:
        if await asyncio.to_thread(bucket.exists, layout.ARCHIVE):
            raise SetupError(
                "The bucket holds snapshots: make a cluster from one with `cellq snapshot restore`."
            )
        if await asyncio.to_thread(bucket.exists, layout.RESTORING):
            raise SetupError("A snapshot is being restored into the bucket: wait for that, or run it again.")
        if await asyncio.to_thread(bucket.prefixes, "shards/"):
            # The founder may have been quick; otherwise the number of shards is lost, and no guess is safe.
            if (record := await asyncio.to_thread(read_record, bucket)) is None:
                raise SetupError(f"The bucket holds shards but no {layout.CLUSTER}: put that object back.")
        else:
            await asyncio.to_thread(check_create_only, bucket)
            new = Record(BUCKET_VERSION, secrets.token_hex(8), shards, secrets.token_hex(32))
            record = _parse(await asyncio.to_thread(bucket.create, layout.CLUSTER, msgspec.json.encode(new)))
    if record is None or cached not in (None, record.id.encode()):
        raise SetupError(_OTHER_CLUSTER)
    return record


def read_access(bucket: Bucket) -> dict[str, bytes]:
    """The objects of the keys and their revocations."""
    keys = {path: bucket.get(path) for path in bucket.objects(layout.KEYS) if path.endswith(".json")}
    return keys | dict.fromkeys(bucket.objects(layout.REVOKED), b"")


async def load_into_redis(bucket: Bucket, connection: RedisConnection, record: Record) -> None:
    nonce = f"cellq:loading:{secrets.token_hex(8)}"
    await connection.call("SET", nonce, 1, "EX", 600)
    access = await asyncio.to_thread(read_access, bucket)
    found = (
        msgspec.json.decode(data, type=ApiKey)
        for path, data in access.items()
        if path.startswith(layout.KEYS)
    )
    keys = {key.id: encode(key) for key in found}
    revoked = [layout.last_part(path) for path in access if path.startswith(layout.REVOKED)]
    if (
        await scripts.load_cluster(
            connection, nonce, (record.id, record.shards, record.secret), keys, revoked
        )
        < 0
    ):
        raise SetupError(_OTHER_CLUSTER)


def store_key(bucket: Bucket, key: ApiKey) -> ApiKey:
    """Returns the key as the bucket holds it, which is the earlier one if it was added before."""
    stored = bucket.create(f"{layout.KEYS}{key.id}.json", msgspec.json.encode(key))
    return msgspec.json.decode(stored, type=ApiKey)


def store_revocation(bucket: Bucket, key_id: str) -> None:
    if not (key_id.isascii() and key_id.isalnum() and bucket.exists(f"{layout.KEYS}{key_id[:64]}.json")):
        raise KeyNotFound("No API key has that id; `cellq keys list` shows them.")
    bucket.create(f"{layout.REVOKED}{key_id}", b"revoked")
