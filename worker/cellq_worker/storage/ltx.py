"""Reads the files that Litestream writes: a header, and then pages of a database, each an LZ4 block."""

import struct
from collections.abc import Iterator
from typing import IO, NamedTuple

from lz4.block import LZ4BlockError, decompress  # type: ignore[import-untyped]

_HEADER = struct.Struct(">4s4xIIQQ16xQQ8s28x")
_PAGE = struct.Struct(">IHI")
_LZ4_BLOCK = 1


class BadLtx(Exception):
    pass


class Header(NamedTuple):
    page_bytes: int
    # The database's size after this transaction.
    pages: int
    txid: int
    # How far Litestream had read the WAL, and the salt that tells that WAL from the ones before and after.
    wal_end: int
    wal_salt: bytes


def file_name(txid: int) -> str:
    return f"{txid:016x}-{txid:016x}.ltx"


def read_header(file: IO[bytes]) -> Header:
    data = file.read(_HEADER.size)
    if len(data) < _HEADER.size or not data.startswith(b"LTX1"):
        raise BadLtx("it is not in the format of Litestream 0.5")
    _, page_bytes, pages, _, txid, wal_start, wal_bytes, wal_salt = _HEADER.unpack(data)
    return Header(page_bytes, pages, txid, wal_start + wal_bytes, wal_salt)


def read_pages(file: IO[bytes], header: Header) -> Iterator[tuple[int, bytes]]:
    """Each page's number, from 1, and its bytes. The header has been read."""
    try:
        while (start := _PAGE.unpack(file.read(_PAGE.size)))[0]:
            number, flags, size_bytes = start
            if flags != _LZ4_BLOCK or number > header.pages or size_bytes > 2 * header.page_bytes:
                raise BadLtx(f"its page {number} is not in the format of Litestream 0.5")
            yield number, decompress(file.read(size_bytes), uncompressed_size=header.page_bytes)
    except (struct.error, LZ4BlockError):
        raise BadLtx("a page of it cannot be read") from None
