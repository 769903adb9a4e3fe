"""Which runs a thread may have checkpoints of, in few enough bytes for its shard's catalog.

LangGraph's Agent Server rolls a run back by its id alone, and no other thread should be opened for that. A
few runs are a list of short hashes. More are a Bloom filter, which is longer than any such list.
"""

from collections.abc import Iterable, Iterator

_HASH_BYTES = 6
_LIST_BYTES = 64 * _HASH_BYTES
_FILTER_BYTES = 1024


def _hashes(runs: bytes) -> list[bytes]:
    return [runs[at : at + _HASH_BYTES] for at in range(0, len(runs), _HASH_BYTES)]


def _hash(run_key: bytes) -> bytes:
    return run_key[-_HASH_BYTES:].ljust(_HASH_BYTES)


def _bits(hashed: bytes) -> Iterator[tuple[int, int]]:
    for at in range(0, _HASH_BYTES, 2):
        byte, bit = divmod(int.from_bytes(hashed[at : at + 2]) % (8 * _FILTER_BYTES), 8)
        yield byte, 1 << bit


def may_have(runs: bytes, run_key: bytes) -> bool:
    if len(runs) < _FILTER_BYTES:
        return _hash(run_key) in _hashes(runs)
    return all(runs[byte] & bit for byte, bit in _bits(_hash(run_key)))


def with_runs(runs: bytes, run_keys: Iterable[bytes]) -> bytes:
    for key in run_keys:
        if may_have(runs, key):
            continue
        if len(runs) < _LIST_BYTES:
            runs += _hash(key)
            continue
        is_list = len(runs) < _FILTER_BYTES
        bloom = bytearray(_FILTER_BYTES if is_list else runs)
        for hashed in (*(_hashes(runs) if is_list else ()), _hash(key)):
            for byte, bit in _bits(hashed):
                bloom[byte] |= bit
        runs = bytes(bloom)
    return runs
