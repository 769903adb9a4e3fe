"""The bucket: S3, or a directory that is made to behave like one. Calls block, so run them in a thread."""

import os
import secrets
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote, urlsplit

from cellq_core.errors import SetupError

# A transfer has stalled once nothing has come for this long. An upload shows no progress, so it gets this
# long and the time that its bytes take at the slowest rate.
STALL_SECONDS = 60
_SLOWEST_BYTES_A_SECOND = 64 * 2**10
# One name for each process, so that a check that an outage cut short is cleared away by the next.
_PROBE = f"probe-{secrets.token_hex(8)}"


class BucketError(OSError):
    """The bucket could not be reached, or refused."""


class BucketRefusal(BucketError):
    """The store does not allow the request, or does not know it."""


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


def open_bucket(url: str) -> Bucket:
    """Sends no request. So a setting that only the store can refuse raises `SetupError` at the first call."""
    parts = urlsplit(url)
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
        return DirectoryBucket(Path(unquote(parts.path)))
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        # Its libraries are large, and a directory needs none of them.
        from cellq_worker.storage.s3 import S3Bucket

        return S3Bucket(parts.netloc, unquote(parts.path).strip("/"), parts.query)
    raise SetupError("Set CELLQ_BUCKET_URL to file:///an/absolute/path or s3://bucket/prefix.")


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
            "on a store that supports create-only PUT (If-None-Match)."
        ) from None
    if kept != b"first":
        raise SetupError(
            "The bucket's store ignores create-only PUT (If-None-Match), so two workers could own one shard "
            "and lose writes: upgrade the store, or set CELLQ_BUCKET_URL to one that supports it."
        )


def _fsync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class DirectoryBucket(Bucket):
    """obstore's local store does not fsync, and a bucket must keep its objects through a power cut."""

    def __init__(self, root: Path) -> None:
        self.directory = self._root = root
        # Litestream does not decode file URLs: given `a%20b`, it silently writes to a directory of that name.
        self._url_path = str(root) if quote(str(root)) == str(root) else "/proc/self/cwd"
        try:
            if not root.is_dir():
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                _fsync_directory(root.parent)
        except OSError as error:
            raise SetupError(f"The bucket directory cannot be made: {error}.") from None
        if not Path(self._url_path).exists():
            raise SetupError("On this system the bucket's path may hold only letters, digits and `_.-~/`.")

    def replica_url(self, prefix: str) -> str:
        return f"file://{self._url_path}/{prefix}"

    def replica_folder(self, prefix: str) -> str:
        return f"{prefix}ltx/0/"

    def litestream_env(self) -> dict[str, str]:
        return {}

    def abort_uploads(self, prefix: str, abandoned: Callable[[str], bool]) -> None:
        """What a crash leaves here is a file under its prefix, which is listed and deleted like any other."""

    def _find(self, path: str) -> Path:
        # A volume that is not mounted must not read as an empty bucket.
        if not self._root.is_dir():
            raise BucketError(f"the bucket directory {self._root} is gone")
        return self._root / path

    def put(self, path: str, source: IO[bytes], *, only_new: bool = False) -> None:
        target = self._find(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        # The name starts like the object's, so that what a crash leaves of a seed expires with it.
        with tempfile.NamedTemporaryFile(dir=target.parent, prefix=target.name, suffix=".tmp") as file:
            shutil.copyfileobj(source, file)
            file.flush()
            os.fsync(file.fileno())
            try:
                if not only_new:
                    target.unlink(missing_ok=True)
                os.link(file.name, target)
            finally:
                self._fsync_parents(path)

    def _fsync_parents(self, path: str) -> None:
        for parent in Path(path).parents:
            _fsync_directory(self._root / parent)

    def settle(self, prefix: str) -> None:
        self._fsync_parents(f"{prefix}ltx/0")

    def read(self, path: str) -> Iterator[bytes]:
        with self._find(path).open("rb") as file:
            yield from iter(lambda: file.read(2**20), b"")

    def exists(self, path: str) -> bool:
        return self._find(path).is_file()

    def _walk(self, prefix: str) -> Iterator[tuple[str, list[str], list[str]]]:
        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        yield from os.walk(self._find(prefix), onerror=fail)
        self._find(prefix)

    def objects(self, prefix: str, after: str = "") -> list[str]:
        start = len(str(self._root)) + 1
        paths = (f"{folder[start:]}/{name}" for folder, _, names in self._walk(prefix) for name in names)
        return sorted(path for path in paths if path > after)

    def prefixes(self, prefix: str) -> list[str]:
        _, folders, _ = next(self._walk(prefix), ("", [], []))
        return sorted(f"{prefix}{folder}/" for folder in folders)

    def delete(self, path: str) -> None:
        target = self._find(path)
        with suppress(FileNotFoundError):
            if path.endswith("/"):
                shutil.rmtree(target)
            else:
                target.unlink()
