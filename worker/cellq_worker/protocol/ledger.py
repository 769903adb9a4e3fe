"""A shard's account of the commands that no replica holds.

A command is *held* in memory from when it is read until a round puts it in the catalog. From then on it is
*carried*, and only its position and size stay here. Either way it leaves once its cell's replica *covers* it.
So a cell is always its last replica and its account, in order, and its local file is only a cache of those.
"""

from array import array
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter

# A command as the log holds it: its position and its message.
Command = tuple[int, bytes]

# Entries that name no cell of the shard are kept under this name, and are never covered.
DEAD_LETTERS = ""

_position = itemgetter(0)


class Account:
    """One cell's commands, of which there is at least one. The carried come before the held."""

    __slots__ = ("held", "positions", "size_bytes", "sizes", "workspace")

    def __init__(self) -> None:
        self.positions, self.sizes = array("q"), array("I")
        self.held: list[Command] = []
        self.size_bytes = 0
        # Looked up only once the shard is full.
        self.workspace: str | None = None

    @property
    def first(self) -> int:
        return self.positions[0] if self.positions else self.held[0][0]

    @property
    def last(self) -> int:
        return self.held[-1][0] if self.held else self.positions[-1]

    def split(self, position: int) -> tuple[int, int]:
        """How many of the carried, and of the held, are at or below a position."""
        return bisect_right(self.positions, position), bisect_right(self.held, position, key=_position)


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        # The accounts that have held commands.
        self.holding: dict[str, Account] = {}
        # Of all commands, and of the carried.
        self.commands = self.size_bytes = self.carried_bytes = 0
        # The watermark of the last confirmed round, and the first command after it, or 0.
        self.confirmed = self.first_unconfirmed = 0
        self._first_unmarked = 0

    def load(self, carried: Mapping[str, Iterable[tuple[int, int]]]) -> None:
        """Start from a catalog: each cell's positions in order, with their sizes."""
        for name, entries in carried.items():
            account = self.accounts[name] = Account()
            positions, sizes = zip(*entries, strict=True)
            account.positions.extend(positions)
            account.sizes.extend(sizes)
            account.size_bytes = sum(sizes)
            self.commands += len(sizes)
            self.size_bytes += account.size_bytes
        self.carried_bytes = self.size_bytes

    def hold(self, name: str, command: Command) -> None:
        if (account := self.accounts.get(name)) is None:
            account = self.accounts[name] = Account()
        self.holding[name] = account
        account.held.append(command)
        account.size_bytes += (size_bytes := len(command[1]))
        self.size_bytes += size_bytes
        self.commands += 1
        if not self._first_unmarked:
            self._first_unmarked = command[0]
            self.first_unconfirmed = self.first_unconfirmed or command[0]

    def mark(self) -> None:
        """A round takes the last command as its watermark."""
        self._first_unmarked = 0

    def confirm(self, watermark: int) -> None:
        self.confirmed, self.first_unconfirmed = watermark, self._first_unmarked

    def to_carry(self, watermark: int) -> dict[str, list[Command]]:
        """What a catalog lacks, if it is to account for every command up to the watermark."""
        return {
            name: account.held[:count]
            for name, account in self.holding.items()
            if (count := bisect_right(account.held, watermark, key=_position))
        }

    def carry(self, watermark: int) -> None:
        """The catalog now has those."""
        for name, commands in self.to_carry(watermark).items():
            account = self.accounts[name]
            for position, message in commands:
                account.positions.append(position)
                account.sizes.append(len(message))
                self.carried_bytes += len(message)
            del account.held[: len(commands)]
            if not account.held:
                del self.holding[name]

    def cover(self, name: str, position: int) -> None:
        """The cell has a replica up to here, which every catalog from now on will name."""
        if account := self.accounts.get(name):
            carried, held = account.split(position)
            self._remove(name, slice(carried), slice(held))

    def drop(self, name: str, positions: Collection[int]) -> None:
        """An operator has given these commands up."""
        for position in positions:
            if account := self.accounts.get(name):
                self._remove(name, *map(slice, account.split(position - 1), account.split(position)))

    def _remove(self, name: str, carried: slice, held: slice) -> None:
        account = self.accounts[name]
        sizes, commands = account.sizes[carried], account.held[held]
        size_bytes = sum(sizes) + sum(len(message) for _, message in commands)
        del account.positions[carried], account.sizes[carried], account.held[held]
        account.size_bytes -= size_bytes
        self.size_bytes -= size_bytes
        self.carried_bytes -= sum(sizes)
        self.commands -= len(sizes) + len(commands)
        if not account.held:
            self.holding.pop(name, None)
            if not account.positions:
                del self.accounts[name]

    def last(self, name: str) -> int:
        """The position of the cell's last command here, or 0."""
        account = self.accounts.get(name)
        return account.last if account else 0

    def size_of(self, name: str) -> int:
        account = self.accounts.get(name)
        return account.size_bytes if account else 0

    def count_above(self, name: str, position: int) -> int:
        account = self.accounts.get(name)
        return len(account.positions) + len(account.held) - sum(account.split(position)) if account else 0

    def next_after(
        self, name: str, position: int, most: int, most_bytes: int
    ) -> tuple[list[int], list[Command]]:
        """The cell's next commands, of which the first always fits: carried positions, or else held ones."""
        if (account := self.accounts.get(name)) is None:
            return [], []
        carried, held = account.split(position)
        if sizes := account.sizes[carried : carried + most]:
            return account.positions[carried : carried + _fitting(sizes, most_bytes)].tolist(), []
        commands = account.held[held : held + most]
        return [], commands[: _fitting((len(message) for _, message in commands), most_bytes)]

    def last_before(self, name: str, position: int, most: int) -> tuple[list[int], list[Command]]:
        """The cell's commands just below a position: held ones, or else the positions of carried ones."""
        if (account := self.accounts.get(name)) is None:
            return [], []
        carried, held = account.split(position - 1)
        if held:
            return [], account.held[max(held - most, 0) : held]
        return account.positions[max(carried - most, 0) : carried].tolist(), []


def _fitting(sizes: Iterable[int], room_bytes: int) -> int:
    count = 0
    for size_bytes in sizes:
        if (room_bytes := room_bytes - size_bytes) < 0 and count:
            break
        count += 1
    return count
