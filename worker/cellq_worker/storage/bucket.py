"""What cellq needs of a bucket, be it S3 or a directory. Calls block, so run them in a thread."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from io import BytesIO
from pathlib import Path
from typing import IO

from cellq_core.errors import SetupError

# A transfer has stalled once nothing has come for this long. An upload shows no progress, so it gets this
# long and the time that its bytes take at the slowest rate.
STALL_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 64 * 2**10
# The pause between tries while a store refuses, which only an operator can change.
REFUSAL_SECONDS = 15
# One name for each process, so that a check that an outage cut short is cleared away by the next.
_PROBE = f"probe-{secrets.token_hex(8)}"
# S3 gives these with 400, though the same request may succeed later.
_PASSING = "RequestTimeout", "IncompleteBody", "BadDigest", "ExpiredToken", "KMS.ThrottlingException"


class BucketError(OSError):
    """The bucket could not be reached, or refused."""


class BucketRefusal(BucketError):
    """The store has answered, and would answer the same again."""


def is_refusal(status: int, code: str) -> bool:
    """Takes the HTTP status and the error's code of a store's answer."""
    return status == 501 or (400 <= status < 500 and status not in (408, 409, 429) and code not in _PASSING)


def upload_seconds(size_bytes: int) -> float:
    return STALL_SECONDS + size_bytes / _SLOWEST_BYTES_A_SECOND


class Bucket(ABC):
    # Where Litestream must run for `replica_url` to hold.
    directory: Path | None = None

    @abstractmethod
    def replica_url(self, prefix: str) -> str:
        """Does not block once `litestream_env` has returned."""

    @abstractmethod
    def replica_folder(self, prefix: str) -> str:
        """Where Litestream puts the files of the replica under `prefix`."""

    @abstractmethod
    def litestream_env(self) -> dict[str, str]:
        """The variables that Litestream needs to reach the bucket."""

    @abstractmethod
    def put(self, path: str, source: IO[bytes], *, only_new: bool = False) -> None:
        """Store an object durably. With `only_new`, raises `FileExistsError` if there is one."""

    @abstractmethod
    def read(self, path: str) -> Iterator[bytes]:
        """Raises `FileNotFoundError` if there is no such object."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

    @abstractmethod
    def objects(self, prefix: str, after: str = "") -> list[str]:
        """The paths of all objects under a prefix, sorted."""

    @abstractmethod
    def prefixes(self, prefix: str) -> list[str]:
        """The prefixes directly under a prefix, sorted."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove an object, or all under a prefix. What is already gone is no error."""

    @abstractmethod
    def settle(self, prefix: str) -> None:
        """Make a prefix that Litestream has begun as durable as the files in it."""

    @abstractmethod
    def abort_uploads(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        """Remove the parts of unfinished uploads to `abandoned` paths, which `delete` does not reach."""

    def get(self, path: str) -> bytes:
        return b"".join(self.read(path))

    def create(self, path: str, data: bytes) -> bytes:
        """Store an object unless there is one, and return what the bucket then holds."""
        try:
            self.put(path, BytesIO(data), only_new=True)
        except FileExistsError:
            return self.get(path)
        return data


def check_create_only(bucket: Bucket) -> None:
    """Raises `SetupError` unless the bucket can fence workers, or `BucketError` if it is away."""
    try:
        try:
            bucket.create(_PROBE, b"first")
            bucket.create(_PROBE, b"second")
            kept = bucket.get(_PROBE)
        finally:
            bucket.delete(_PROBE)
    except BucketRefusal as refusal:
        raise SetupError(
            f"The bucket refuses to create, read or delete an object ({refusal}): allow cellq all three, "
            "on a store that supports create-only PUT (If-None-Match), in a bucket without Object Lock."
        ) from None
    if kept != b"first":
        raise SetupError(
            "The bucket's store ignores create-only PUT (If-None-Match), so two workers could own one shard "
            "and lose writes: upgrade the store, or set CELLQ_BUCKET_URL to one that supports it."
        )
