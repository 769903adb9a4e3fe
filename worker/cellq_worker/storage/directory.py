"""A directory that is made to behave like a bucket."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from cellq_core.errors import SetupError
from cellq_worker.storage.bucket import Bucket, BucketError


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
                if only_new:
                    os.link(file.name, target)
                else:
                    # Only a rename replaces in one step. It gets a second name, as closing removes the first.
                    os.link(file.name, spare := f"{file.name}.tmp")
                    Path(spare).replace(target)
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
