"""The ledger against a plain list of commands."""

from typing import NamedTuple

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from cellq_worker.protocol.ledger import Ledger

NAMES = "a", "b", "c"
names = st.sampled_from(NAMES)


class Entry(NamedTuple):
    name: str
    position: int
    message: bytes


def size(entries):
    return sum(len(entry.message) for entry in entries)


def commands(entries):
    return [(entry.position, entry.message) for entry in entries]


class LedgerAndList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.ledger, self.entries, self.positions = Ledger(), [], []
        self.cursor = self.carried_to = self.confirmed = 0
        self.marked = None

    def of(self, name):
        return [entry for entry in self.entries if entry.name == name]

    def carried(self, entries):
        return [entry for entry in entries if entry.position <= self.carried_to]

    def position(self, back):
        return max(self.cursor - back, 0)

    @rule(new=st.lists(st.tuples(names, st.integers(1, 2), st.binary(min_size=1, max_size=9)), max_size=5))
    def hold(self, new):
        for name, gap, message in new:
            self.cursor += gap
            self.ledger.hold(name, (self.cursor, message))
            self.entries.append(Entry(name, self.cursor, message))
            self.positions.append(self.cursor)

    @rule(back=st.integers(0, 6))
    def carry(self, back):
        watermark = max(self.position(back), self.carried_to)
        lacking = {
            name: commands(entry for entry in self.of(name) if self.carried_to < entry.position <= watermark)
            for name in NAMES
        }
        assert self.ledger.to_carry(watermark) == {name: held for name, held in lacking.items() if held}
        self.ledger.carry(watermark)
        self.carried_to = watermark

    @rule(name=names, back=st.integers(0, 12))
    def cover(self, name, back):
        self.ledger.cover(name, position := self.position(back))
        self.entries = [entry for entry in self.entries if entry.name != name or entry.position > position]

    @rule(name=names, backs=st.lists(st.integers(0, 12), max_size=5))
    def drop(self, name, backs):
        self.ledger.drop(name, positions := [self.position(back) for back in backs])
        self.entries = [e for e in self.entries if e.name != name or e.position not in positions]

    @rule()
    def mark(self):
        self.ledger.mark()
        self.marked = self.cursor

    @precondition(lambda self: self.marked is not None)
    @rule()
    def confirm(self):
        self.ledger.confirm(self.marked)
        self.confirmed, self.marked = self.marked, None

    @rule()
    def take_over(self):
        self.entries, self.ledger = self.carried(self.entries), Ledger()
        sizes = {name: [(entry.position, len(entry.message)) for entry in self.of(name)] for name in NAMES}
        self.ledger.load({name: entries for name, entries in sizes.items() if entries})
        self.cursor, self.positions, self.confirmed, self.marked = self.carried_to, [], 0, None

    @rule(name=names, back=st.integers(0, 20), most=st.integers(1, 4), most_bytes=st.integers(0, 20))
    def next_after(self, name, back, most, most_bytes):
        above = [entry for entry in self.of(name) if entry.position > self.position(back)]
        assert self.ledger.count_above(name, self.position(back)) == len(above)
        batch = (self.carried(above) or above)[:most]
        while len(batch) > 1 and size(batch) > most_bytes:
            batch.pop()
        expected = ([entry.position for entry in batch], []) if self.carried(above) else ([], commands(batch))
        assert self.ledger.next_after(name, self.position(back), most, most_bytes) == expected

    @invariant()
    def the_counters_agree(self):
        ledger, entries = self.ledger, self.entries
        assert (ledger.commands, ledger.size_bytes) == (len(entries), size(entries))
        assert ledger.carried_bytes == size(self.carried(entries))
        assert ledger.confirmed == self.confirmed
        assert ledger.first_unconfirmed == next((at for at in self.positions if at > self.confirmed), 0)

    @invariant()
    def the_accounts_agree(self):
        ledger = self.ledger
        assert set(ledger.accounts) == {entry.name for entry in self.entries}
        assert set(ledger.holding) == {e.name for e in self.entries if e.position > self.carried_to}
        for name in NAMES:
            own = self.of(name)
            assert (ledger.size_of(name), ledger.last(name)) == (size(own), own[-1].position if own else 0)
            assert not own or ledger.accounts[name].first == own[0].position


TestLedger = LedgerAndList.TestCase
TestLedger.settings = settings(max_examples=100, stateful_step_count=40, derandomize=True, deadline=None)
