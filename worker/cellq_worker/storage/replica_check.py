"""Shows that a replica restores to its file, before anything rests on it. Calls block.

Litestream has been seen to upload wrong pages, and to leave pages out, with no error. A restore after each
sync would cost the whole replica. Instead, a check keeps a checksum of every page that a restore would give:

1. Before the sync, `pin` opens a read transaction. While that lasts, no later write reaches the database
   file, so the file and the start of its WAL give the database as of any later commit. Writers carry on.
2. After it, the new files are read back from the bucket. So they are there, whole, and in the same store as
   the claims. Their pages update the checksums.
3. The last file says how far Litestream read the WAL. That must cover the pin, and the checksums must be
   those of the database at that point.

Within one WAL, only the pages written since the last check are compared. Once the WAL has started again,
writes may have slipped through unseen, so all are. That reads the local file, and never the bucket.
"""

import struct
from array import array
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, NamedTuple
from zlib import crc32

import apsw

from cellq_worker.storage import ltx
from cellq_worker.storage.bucket import Bucket

_WAL_HEADER_BYTES = 32
_FRAME = struct.Struct(">I20x")
# SQLite never uses the page at this offset, and Litestream leaves it out.
_LOCK_OFFSET = 2**30
_DOWNLOADS_AT_ONCE = 8
# Each read must win the GIL back, so they are few. SQLite reads less than 128 KiB at once.
_PAGES_A_READ = 31

# Checksums by page number, and under `_SIZE` the number of pages that page 1 gives.
Pages = dict[int, int]
_SIZE = 0


class BadReplica(OSError):
    """The replica is not to be trusted past `ReplicaCheck.txid`. Its file is sound."""


class Pin(NamedTuple):
    db: apsw.Connection
    # What the WAL held when the sync was asked for.
    salt: bytes
    frames: int


class ReplicaCheck:
    """Follows one registration. `uploads` is the folder where Litestream keeps what it has uploaded."""

    def __init__(self, bucket: Bucket, prefix: str, path: Path, uploads: Path) -> None:
        # The last txid that passed.
        self.txid = 0
        # The size of all the pages in those files: what a restore has to go through.
        self.uploaded_bytes = 0
        self._bucket, self._folder = bucket, bucket.replica_folder(prefix)
        self._path, self._uploads = path, uploads
        self._checksums = array("I")
        self._header = ltx.Header(0, 0, 0, 0, b"")

    def pin(self) -> Pin:
        db = apsw.Connection(str(self._path), flags=apsw.SQLITE_OPEN_READONLY)
        try:
            db.set_busy_timeout(5000)
            salt = self._salt()
            _, frames, _ = db.execute("PRAGMA wal_checkpoint(NOOP)").get
            db.execute("BEGIN; PRAGMA schema_version").fetchall()
        except BaseException:
            db.close()
            raise
        return Pin(db, salt, frames)

    def confirm(self, pin: Pin, txid: int) -> None:
        """Check the replica up to `txid`, and end the pin.

        Raises `BadReplica`, or `apsw.CorruptError` if the damage is in the local file. After any other error
        it may be called again.
        """
        with closing(pin.db):
            # A faithful copy of a damaged file would take the place of a sound replica.
            if not self.txid and (problem := pin.db.execute("PRAGMA integrity_check(1)").get) != "ok":
                raise apsw.CorruptError(f"the local file is damaged: {' '.join(str(problem).split())}")
            new = range(self.txid + 1, txid + 1)
            with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
                list((threads.map if len(new) > 1 else map)(self._read_back, new))
            checksums, header, uploaded = self._checksums[:], self._header, set[int]()
            for each in new:
                header = self._apply(each, checksums, uploaded)
            while True:
                salt = self._salt()
                fault = self._compare(pin, salt, header, checksums, uploaded)
                # A WAL that was all in the database file may start again under the pin, once.
                if salt == self._salt():
                    break
        if fault:
            raise BadReplica(f"the replica in {self._folder} {fault}")
        self.txid, self._header, self._checksums = txid, header, checksums
        self.uploaded_bytes += len(uploaded) * header.page_bytes

    def discard_unchecked(self) -> None:
        """Make the replica end at the last txid that passed. Litestream has let go of the file."""
        last = self._folder + ltx.file_name(self.txid)
        for path in reversed(self._bucket.objects(self._folder, after=last)):
            self._bucket.delete(path)

    def _salt(self) -> bytes:
        with suppress(FileNotFoundError), self._open_wal() as wal:
            return wal.read(_WAL_HEADER_BYTES)[16:24]
        return b""

    def _open_wal(self) -> IO[bytes]:
        return open(f"{self._path}-wal", "rb", buffering=0)

    def _read_back(self, txid: int) -> None:
        name = ltx.file_name(txid)
        try:
            with (self._uploads / name).open("rb") as sent:
                chunks = self._bucket.read(self._folder + name)
                if any(chunk != sent.read(len(chunk)) for chunk in chunks) or sent.read(1):
                    raise BadReplica(f"the bucket's {self._folder}{name} is not what was uploaded")
        except FileNotFoundError:
            raise BadReplica(f"{self._folder}{name} is missing, though it was uploaded") from None

    def _apply(self, txid: int, checksums: "array[int]", uploaded: set[int]) -> ltx.Header:
        name = ltx.file_name(txid)
        try:
            with (self._uploads / name).open("rb") as file:
                header = ltx.read_header(file)
                if header.txid != txid:
                    raise ltx.BadLtx(f"it holds txid {header.txid}")
                # A page that no file brings stands as 0, and is compared like the others.
                uploaded.update(range(len(checksums) + 1, header.pages + 1))
                checksums.extend([0] * (header.pages - len(checksums)))
                del checksums[header.pages :]
                for number, page in ltx.read_pages(file, header):
                    checksums[number - 1] = crc32(page)
                    uploaded.add(number)
        except ltx.BadLtx as error:
            raise BadReplica(f"{self._folder}{name} would not restore: {error}") from None
        return header

    def _compare(
        self, pin: Pin, salt: bytes, header: ltx.Header, checksums: "array[int]", uploaded: set[int]
    ) -> str:
        """What is wrong with the replica, if anything. `salt` is the present WAL's."""
        frame_bytes = _FRAME.size + header.page_bytes
        end = header.wal_end if header.wal_salt == salt else _WAL_HEADER_BYTES
        if salt == pin.salt and end < _WAL_HEADER_BYTES + pin.frames * frame_bytes:
            return "ends before the last commit"
        if self._header.wal_salt == salt:
            written = self._in_wal(self._header.wal_end, end, frame_bytes)
            if uploaded <= written.keys() and (1 in written or header.pages == self._header.pages):
                return _difference(written, header, checksums)
        written = self._in_wal(_WAL_HEADER_BYTES, end, frame_bytes)
        return _difference(self._in_file(header, written) | written, header, checksums)

    def _in_wal(self, start: int, end: int, frame_bytes: int) -> Pages:
        """The last version of each page among the frames between these offsets."""
        found: Pages = {}
        with self._open_wal() as wal:
            for offset in range(start, end, frame_bytes * _PAGES_A_READ):
                wal.seek(offset)
                data = memoryview(wal.read(min(frame_bytes * _PAGES_A_READ, end - offset)))
                for at in range(0, len(data) - frame_bytes + 1, frame_bytes):
                    _note(found, _FRAME.unpack_from(data, at)[0], data[at + _FRAME.size : at + frame_bytes])
        return found

    def _in_file(self, header: ltx.Header, skipped: Container[int]) -> Pages:
        found: Pages = {}
        size = header.page_bytes
        # Closing a descriptor of our own would drop every lock that this process has on the file.
        file = apsw.VFSFile("", str(self._path), [apsw.SQLITE_OPEN_MAIN_DB | apsw.SQLITE_OPEN_READONLY, 0])
        try:
            file_bytes = file.xFileSize()
            for first in range(0, header.pages, _PAGES_A_READ):
                wanted = max(min(_PAGES_A_READ * size, file_bytes - first * size), 0)
                data = memoryview(file.xRead(wanted, first * size) if wanted else b"")
                for at in range(min(_PAGES_A_READ, header.pages - first)):
                    if first + at + 1 not in skipped:
                        _note(found, first + at + 1, data[at * size : (at + 1) * size])
        finally:
            file.xClose()
        return found


def _note(found: Pages, number: int, page: memoryview) -> None:
    found[number] = crc32(page)
    if number == 1:
        found[_SIZE] = int.from_bytes(page[28:32])


def _difference(pages: Pages, header: ltx.Header, checksums: "array[int]") -> str:
    locked = _LOCK_OFFSET // header.page_bytes + 1
    for number, checksum in pages.items():
        if 0 < number <= header.pages and number != locked and checksum != checksums[number - 1]:
            return f"differs from its file in page {number}"
    return "differs from its file in size" if pages.get(_SIZE, header.pages) != header.pages else ""
