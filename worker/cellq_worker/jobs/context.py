"""What jobs work with, made once in each process."""

from functools import cache

import redis

from cellq_core.redis.address import Address, parse_address
from cellq_worker.settings import WorkerSettings
from cellq_worker.storage.bucket import Bucket
from cellq_worker.storage.opening import open_bucket


@cache
def settings() -> WorkerSettings:
    return WorkerSettings()


@cache
def bucket() -> Bucket:
    return open_bucket(settings().bucket_url)


@cache
def address() -> Address:
    return parse_address(settings().redis_url)


@cache
def connection() -> redis.Redis:
    return address().blocking_client()
