"""Tells without the file that an idempotency key is new to a cell, as nearly every key is.

The keys that cellq makes have one length and rise with time, so the highest stands for them all. Others go
into a Bloom filter. Either may take a new key for a used one, which only costs a look at the receipts.
"""

from typing import Self
from zlib import crc32

from msgspec import Struct

from cellq_worker.cell.state import CellState

_RISING_LENGTH = 29
_FILTER_BYTES = 512
# With more entries or receipts than this, a filter would be slow to make and too full to help.
_MOST_FILTERED = 1024
_HIGHEST = "SELECT key FROM receipts ORDER BY key DESC LIMIT ?"


def _bits(key: str) -> tuple[int, int]:
    high, low = divmod(crc32(key.encode()), 8 * _FILTER_BYTES)
    return high % (8 * _FILTER_BYTES), low


def _with(bits: bytes, keys: list[str]) -> bytes:
    filled = bytearray(bits or _FILTER_BYTES)
    for key in keys:
        for bit in _bits(key):
            filled[bit >> 3] |= 1 << (bit & 7)
    return bytes(filled)


class UsedKeys(Struct, frozen=True, array_like=True, gc=False):
    highest: str = ""
    # Empty until it has a key, and None if there is no filter.
    bits: bytes | None = b""

    @classmethod
    def read(cls, cell: CellState) -> Self:
        header = cell.header
        long = header.event_sequence + header.last_version + header.record_version > _MOST_FILTERED
        most = 0 if long else _MOST_FILTERED
        keys: list[str] = [key for (key,) in cell.run(_HIGHEST, (most + 1,))]
        if len(keys) > most:
            return cls(keys[0], None)
        others = [key for key in keys if len(key) != _RISING_LENGTH]
        highest = next((key for key in keys if len(key) == _RISING_LENGTH), "")
        return cls(highest, _with(b"", others) if others else b"")

    def may_hold(self, key: str) -> bool:
        if len(key) == _RISING_LENGTH:
            return key <= self.highest
        if not (bits := self.bits):
            return bits is None
        return all(bits[bit >> 3] >> (bit & 7) & 1 for bit in _bits(key))

    def add(self, key: str) -> "UsedKeys":
        if len(key) == _RISING_LENGTH:
            return UsedKeys(key, self.bits) if key > self.highest else self
        return self if self.bits is None else UsedKeys(self.highest, _with(self.bits, [key]))
