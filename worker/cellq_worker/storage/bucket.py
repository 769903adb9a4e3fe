"""The bucket: S3, or a directory that is made to behave like one. Calls block, so run them in a thread."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from io import BytesIO
from pathlib import Path
from typing import IO, Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from cellq_core.errors import SetupError


class BucketError(OSError):
    """The bucket could not be reached, or refused."""


class Bucket(ABC):
    # Where Litestream must run for `replica_url` to hold.
    directory: Path | None = None

    @abstractmethod
    def replica_url(self, prefix: str) -> str: ...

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
    parts = urlsplit(url)
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
        return DirectoryBucket(Path(unquote(parts.path)))
    if parts.scheme == "s3" and parts.netloc and "@" not in parts.netloc:
        return S3Bucket(parts.netloc, unquote(parts.path).strip("/"), parts.query)
    raise SetupError("Set CELLQ_BUCKET_URL to file:///an/absolute/path or s3://bucket/prefix.")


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


class S3Bucket(Bucket):
    def __init__(self, name: str, root: str, query: str) -> None:
        from obstore.store import S3Store

        options = dict(parse_qsl(query))
        if unknown := options.keys() - {"endpoint", "region"}:
            raise SetupError(f"The bucket URL takes only endpoint and region, not {min(unknown)}.")
        endpoint = options.get("endpoint", "https://")
        if not endpoint.startswith(("http://", "https://")):
            raise SetupError("The bucket's endpoint must start with http:// or https://.")
        config: Any = options
        self._url = f"s3://{name}/{quote(root) + '/' if root else ''}{{}}?{query}"
        self._store = S3Store(
            name,
            prefix=root or None,
            config=config,
            client_options={"allow_http": endpoint.startswith("http://"), "timeout": timedelta(seconds=60)},
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        from obstore.exceptions import AlreadyExistsError, BaseError

        try:
            yield
        except AlreadyExistsError:
            raise FileExistsError("the object exists") from None
        except BaseError as error:
            raise BucketError(f"the bucket failed: {str(error).splitlines()[0]}") from None

    def replica_url(self, prefix: str) -> str:
        return self._url.replace("{}", prefix, 1)

    def put(self, path: str, source: IO[bytes], *, only_new: bool = False) -> None:
        with self._errors():
            self._store.put(path, source, mode="create" if only_new else "overwrite", use_multipart=False)

    def settle(self, prefix: str) -> None:
        """S3 has no directories."""

    def read(self, path: str) -> Iterator[bytes]:
        with self._errors():
            yield from map(bytes, self._store.get(path).stream(min_chunk_size=2**20))

    def exists(self, path: str) -> bool:
        with self._errors(), suppress(FileNotFoundError):
            self._store.head(path)
            return True
        return False

    def objects(self, prefix: str, after: str = "") -> list[str]:
        with self._errors():
            return sorted(
                item["path"] for page in self._store.list(prefix, offset=after or None) for item in page
            )

    def prefixes(self, prefix: str) -> list[str]:
        with self._errors():
            return sorted(f"{found}/" for found in self._store.list_with_delimiter(prefix)["common_prefixes"])

    def delete(self, path: str) -> None:
        paths = self.objects(path) if path.endswith("/") else [path]
        with self._errors(), suppress(FileNotFoundError):
            if paths:
                self._store.delete(paths)
