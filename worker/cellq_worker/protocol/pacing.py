"""When a cell is worth a replica, so that the bucket's bill follows the bytes written and not the cells.

A replica costs three requests and an upload of the whole file. Carrying a command costs no request, but a
takeover has to download it. So a cell is replicated once it has *grown* by a fair part of its size, once it
has gone *quiet*, or when its shard carries over half of what it may.
"""

from collections.abc import Callable, Container, Iterator
from heapq import nlargest
from itertools import islice

from cellq_core.positions import ms_of
from cellq_worker.protocol.ledger import DEAD_LETTERS, Account, Ledger

_GROWN_BYTES = 256 * 2**10
# A sync of only what is new is worth it for this part of that.
_WATCHED_PART = 4
# An upload is cheap if the file is this small, or no more than so many times what it takes off the catalog.
_SMALL_BYTES = 2**20
_CHEAP_TIMES = 64
_QUIET_ROUNDS = 30
# A day, with rounds of 10 s.
_COSTLY_QUIET_ROUNDS = 8640
# Litestream keeps watching a file for so many rounds after its last sync, and one more for each MiB.
_WATCHED_ROUNDS = 3
_QUIET_CELLS_A_ROUND = 40
# Towards the bound, a cell counts as at least this much, since each takes some of the worker's memory.
_CELL_BYTES = 8 * 2**10
_CANDIDATES = 256

# A cell's size in bytes, by its name.
SizeOf = Callable[[str], int]


def is_cheap(carried_bytes: int, size_bytes: int) -> bool:
    return size_bytes <= max(_SMALL_BYTES, _CHEAP_TIMES * carried_bytes)


class Pacing:
    def __init__(self, ledger: Ledger, limit_bytes: int, round_seconds: float, size_of: SizeOf) -> None:
        self._ledger, self._size_of = ledger, size_of
        self.limit_bytes, self._round_ms = limit_bytes, round_seconds * 1000
        self.most_cells = max(limit_bytes // _CELL_BYTES, 2)
        self._grown_bytes = min(_GROWN_BYTES, limit_bytes // 8)
        self._quiet_at_ms = 0

    @property
    def is_full(self) -> bool:
        """Whether the shard carries all that it may. Its log bounds what is held beside the carried."""
        ledger = self._ledger
        return ledger.carried_bytes >= self.limit_bytes or len(ledger.accounts) > self.most_cells

    def grown(self, watched: Container[str]) -> list[str]:
        """Of the cells written since the last round. A `watched` one uploads only what is new."""
        return [
            name
            for name, account in self._ledger.holding.items()
            if account.size_bytes >= self._grown_bytes // _WATCHED_PART
            and name != DEAD_LETTERS
            and (name in watched or self._is_worth_uploading(name, account))
        ]

    def _is_worth_uploading(self, name: str, account: Account) -> bool:
        """What a fast cell adds would otherwise be uploaded twice in a row: carried, and in its replica."""
        is_much = account.size_bytes >= self._grown_bytes or self.is_worth_watching(name, ms_of(account.last))
        return is_much and account.size_bytes >= min(self._size_of(name) / 2, self.limit_bytes / 8)

    def watched_ms(self, size_bytes: int) -> float:
        return (_WATCHED_ROUNDS + size_bytes / 2**20) * self._round_ms

    def is_worth_watching(self, name: str, now_ms: int) -> bool:
        """Whether the cell, at the pace of its account, will have grown again before Litestream lets go."""
        if (account := self._ledger.accounts.get(name)) is None or account.size_bytes < self._grown_bytes / 2:
            return False
        bytes_a_ms = account.size_bytes / max(now_ms - ms_of(account.first), self._round_ms)
        return account.first < account.last and (
            bytes_a_ms * self.watched_ms(self._size_of(name)) >= self._grown_bytes
        )

    def relief(self, busy: Container[str], stuck: Container[str] = ()) -> list[str]:
        """The cells that would bring the shard down to half its bound, with those that are `busy` now."""
        accounts, chosen = self._ledger.accounts, []
        over_bytes = self._ledger.size_bytes - self.limit_bytes // 2
        if over_bytes > 0:
            largest = nlargest(_CANDIDATES, self._cells(stuck), key=lambda item: item[1].size_bytes)
            largest.sort(key=lambda item: -item[1].size_bytes / (self._size_of(item[0]) + _SMALL_BYTES))
            over_bytes -= sum(account.size_bytes for name, account in largest if name in busy)
            for name, account in largest:
                if over_bytes > 0 and name not in busy:
                    chosen.append(name)
                    over_bytes -= account.size_bytes
        over_cells = min(max(len(accounts) - self.most_cells // 2, 0), _CANDIDATES)
        return chosen + [name for name, _ in islice(self._cells(stuck), over_cells) if name not in busy]

    def quiet(self, now_ms: int, busy: Container[str]) -> list[str]:
        """As many as the time since the last call allows."""
        rounds = min((now_ms - self._quiet_at_ms) / self._round_ms, 1)
        if (most := int(rounds * _QUIET_CELLS_A_ROUND)) != 0:
            self._quiet_at_ms = now_ms

        def is_quiet(name: str, account: Account) -> bool:
            rounds = (now_ms - ms_of(account.last)) / self._round_ms
            if rounds < _QUIET_ROUNDS or name in busy:
                return False
            return rounds >= _COSTLY_QUIET_ROUNDS or is_cheap(account.size_bytes, self._size_of(name))

        return list(
            islice((name for name, account in self._cells() if is_quiet(name, account)), max(most, 0))
        )

    def _cells(self, skipped: Container[str] = ()) -> Iterator[tuple[str, Account]]:
        """From the one that has waited longest."""
        return (
            item
            for item in self._ledger.accounts.items()
            if item[0] != DEAD_LETTERS and item[0] not in skipped
        )
