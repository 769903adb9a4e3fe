"""The bucket that holds one cluster's snapshots. Calls block.

| Path | Holds |
|---|---|
| `snapshots.json` | The format, and whose snapshots these are |
| `files/<name>.<position>.<digest>.db.gz` | A cell's SQLite file |
| `taken/<time>.<digest>.txt.gz` | The paths of a snapshot's files |
| `taken/<time>.json` | The `Snapshot`. It is written last, so one that was cut short does not exist |
| `running/` | See `marks` |
"""

import gzip
import re
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from hashlib import file_digest, sha256
from io import BytesIO
from pathlib import Path
from typing import IO, TypeVar

import msgspec
from msgspec import Struct

from cellq_core.errors import NotFound, SetupError
from cellq_worker.storage import layout
from cellq_worker.storage.opening import open_bucket

T = TypeVar("T")

VERSION = 1
_FILES, _TAKEN = "files/", "taken/"
_DIGEST_CHARACTERS = 24
_FILE = re.compile(r"files/([0-9a-f]{32})\.(\d+)\.[0-9a-f]{24}\.db\.gz")
_SNAPSHOT = re.compile(r"taken/\d{8}T\d{6}\.\d{3}Z\.json")
# What a write to a directory that was cut short leaves starts like its object.
_OURS = re.compile(rf"{_FILE.pattern}|taken/\d{{8}}T")
# Higher levels take three times as long, and save a tenth.
_LEVEL = 2


class DamagedFile(Exception):
    pass


class Stale(Struct):
    """A cell that could not be copied. The snapshot has it as the one before had it, if at all."""

    workspace: str
    id: str
    reason: str


class Snapshot(Struct):
    # It holds every write that was acknowledged before this time.
    time: str
    shards: int
    cells: int
    # What it added to the files that were there.
    copied_cells: int
    copied_bytes: int
    stale: list[Stale]
    listing: str
    # The objects of the API keys and their revocations, by path.
    access: dict[str, bytes]


class _Identity(Struct):
    version: int
    cluster_id: str


def cell_in(path: str) -> tuple[str, int]:
    """The name and the position in a file's path."""
    match = _FILE.fullmatch(path)
    assert match
    return match[1], int(match[2])


def _stem(time: str) -> str:
    return _TAKEN + re.sub("[-:]", "", time)


class Archive:
    def __init__(self, url: str) -> None:
        self.bucket = open_bucket(url, "the snapshots' URL", checksums=True)

    def cluster_id(self) -> str:
        if not self.bucket.exists(layout.ARCHIVE):
            raise NotFound("There are no snapshots at that URL.")
        found = self._decode(layout.ARCHIVE, _Identity)
        if found.version > VERSION:
            raise SetupError(
                f"The snapshots have format {found.version}, newer than this cellq reads: upgrade it."
            )
        return found.cluster_id

    def dedicate_to(self, cluster_id: str) -> None:
        if self.bucket.exists(layout.CLUSTER):
            raise SetupError(
                "That is a cluster's bucket: give the snapshots a bucket or prefix of their own."
            )
        self.bucket.create(layout.ARCHIVE, msgspec.json.encode(_Identity(VERSION, cluster_id)))
        if self.cluster_id() != cluster_id:
            raise SetupError(
                "The snapshots there are another cluster's, which this one's would displace: give it a place "
                "of its own. A cluster that was restored is a new one."
            )

    def _decode(self, path: str, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(self.bucket.get(path), type=kind)
        except msgspec.DecodeError:
            raise SetupError(
                f"The snapshots' {path} is damaged: put it back from a copy, or remove it."
            ) from None

    def snapshots(self) -> list[Snapshot]:
        """From the oldest."""
        found = []
        for path in filter(_SNAPSHOT.fullmatch, self.bucket.objects(_TAKEN)):
            with suppress(FileNotFoundError):
                found.append(self._decode(path, Snapshot))
        return found

    def at(self, time: datetime | None) -> Snapshot:
        """The latest that began at or before a time."""
        self.cluster_id()
        if not (taken := self.snapshots()):
            raise NotFound("No snapshot at that URL has been finished.")
        if not (earlier := [each for each in taken if not time or datetime.fromisoformat(each.time) <= time]):
            raise NotFound(f"No snapshot is that old: the first is of {taken[0].time}.")
        return earlier[-1]

    def files(self) -> set[str]:
        return set(filter(_FILE.fullmatch, self.bucket.objects(_FILES)))

    def files_of(self, snapshot: Snapshot) -> list[str]:
        self.unpack(snapshot.listing, listing := BytesIO())
        return listing.getvalue().decode().split()

    def add_file(self, name: str, position: int, path: Path) -> tuple[str, int]:
        with path.open("rb") as source:
            return self._store(f"{_FILES}{name}.{position}", "db", source, path.parent)

    def add_listing(self, time: str, files: Iterable[str]) -> str:
        return self._store(_stem(time), "txt", BytesIO("\n".join(sorted(files)).encode()), None)[0]

    def finish(self, snapshot: Snapshot) -> None:
        self.bucket.put(f"{_stem(snapshot.time)}.json", BytesIO(msgspec.json.encode(snapshot)))

    def remove(self, snapshot: Snapshot) -> None:
        self.bucket.delete(f"{_stem(snapshot.time)}.json")

    def unused(self) -> list[str]:
        """What no snapshot needs. While one is being taken, that may be its own."""
        found = {*self.bucket.objects(_FILES), *self.bucket.objects(_TAKEN)}
        for snapshot in self.snapshots():
            found -= {snapshot.listing, *self.files_of(snapshot)}
        return [path for path in found if _OURS.match(path) and not _SNAPSHOT.fullmatch(path)]

    def _store(self, stem: str, kind: str, source: IO[bytes], folder: Path | None) -> tuple[str, int]:
        """Returns the object's path and size, once it has been read back."""
        with tempfile.TemporaryFile(dir=folder) as packed:
            with gzip.GzipFile("", "wb", _LEVEL, packed, mtime=0) as packer:
                shutil.copyfileobj(source, packer)
            packed.seek(0)
            path = f"{stem}.{file_digest(packed, 'sha256').hexdigest()[:_DIGEST_CHARACTERS]}.{kind}.gz"
            size_bytes = packed.tell()
            packed.seek(0)
            self.bucket.put(path, packed)
        if not self.holds(path):
            raise OSError(f"{path} does not read back as it was written")
        return path, size_bytes

    def holds(self, path: str) -> bool:
        """Whether the object is sound. One that is not is removed, so that it is copied again."""
        try:
            self._read(path, None)
        except DamagedFile:
            self.bucket.delete(path)
            return False
        return True

    def _read(self, path: str, target: IO[bytes] | None) -> None:
        digest = sha256()
        try:
            for chunk in self.bucket.read(path):
                digest.update(chunk)
                if target:
                    target.write(chunk)
        except FileNotFoundError:
            raise DamagedFile(f"{path} is missing") from None
        if digest.hexdigest()[:_DIGEST_CHARACTERS] != path.split(".")[-3]:
            raise DamagedFile(f"{path} is damaged")

    def unpack(self, path: str, target: IO[bytes]) -> None:
        with tempfile.TemporaryFile() as packed:
            self._read(path, packed)
            packed.seek(0)
            with gzip.GzipFile(fileobj=packed, mode="rb") as unpacker:
                shutil.copyfileobj(unpacker, target)
