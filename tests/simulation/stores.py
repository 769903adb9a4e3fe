"""Models of one shard's Redis, with the effect of each Lua script, and of the bucket."""

from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.pulse import Pulse, Record, Survey
from cellq_worker.protocol.tenure import Renewal

LEASE_SECONDS = 3


@dataclass(frozen=True)
class Data:
    """All that Redis stores. It is immutable, so an earlier one can come back as a lost tail."""

    lease: Lease = field(default_factory=Lease)
    open_in: str | None = None
    log: tuple = ()
    last_id: int = 0
    last: int = 0
    trimmed: int = 0
    confirmed_in: str | None = None
    pulse: Pulse | None = None
    proposed: str = ""
    proposed_in: str | None = None
    # The run and the server in which the pulse was recorded.
    recorded_in: tuple = (None, None)


class Redis:
    def __init__(self, clock, rules):
        self.clock, self.rules = clock, rules
        self.run, self.server, self.up, self.skew = "run-0", 0, True, 0.0
        self.data = Data()
        self.past = []
        self.members = {}
        # The true time of each position, whatever Redis's clock says.
        self.logged_ms = {}

    def change(self, **fields):
        self.past.append((self.clock.now, self.data))
        self.data = replace(self.data, **fields)

    def restart(self):
        self.run = f"run-{self.clock.now}"

    def go_back(self, seconds):
        while self.past and self.past[-1][0] > self.clock.now - seconds:
            self.data = self.past.pop()[1]
        self.members = {name: seen - seconds for name, seen in self.members.items()}

    def wipe(self):
        self.data, self.past, self.members = Data(), [], {}

    def enqueue(self, message):
        data = self.data
        if data.open_in != self.run and self.rules.enqueue_needs_open_log:
            return False
        position = max(data.last_id + 1, int((1000 + self.clock.now + self.skew) * 1000))
        self.change(log=(*data.log, (position, message)), last_id=position, last=position)
        self.logged_ms[position] = self.clock.ms
        return True

    def beat(self, worker, member, held):
        self.members[worker] = self.clock.now if member else -LEASE_SECONDS
        renewal = self._renew(*held) if held else None
        return self._live(), renewal, self.data.lease

    def _live(self):
        return [name for name, seen in self.members.items() if self.clock.now - seen < LEASE_SECONDS]

    def _renew(self, holder, epoch, claimed):
        lease, open_in = self.data.lease, self.data.open_in
        if lease.holder == holder:
            if lease.released:
                return Renewal.LOST
        elif claimed and lease.epoch <= epoch and self.rules.lease_is_written_back:
            open_in = None
        else:
            return Renewal.LOST
        self.change(lease=Lease(holder, epoch, lease.beat + 1), open_in=open_in)
        return Renewal.OPEN if open_in == self.run else Renewal.CLOSED

    def take(self, seen, holder, epoch):
        lease = self.data.lease
        if (lease.holder, lease.beat) != (seen.holder, seen.beat):
            return False
        self.change(lease=Lease(holder, epoch, lease.beat))
        return True

    def release(self, holder, epoch):
        if self.data.lease.holder == holder:
            self.change(lease=self.data.lease._replace(released=True, epoch=epoch))

    def open(self, holder, cursor, floor):
        data = self.data
        if data.lease.holder != holder or data.lease.released:
            return "lost", 0
        if data.recorded_in[0] != self.run and self.rules.log_opens_after_the_pulse:
            return "unpaired", 0
        if cursor < data.trimmed:
            return "trimmed", data.trimmed
        last = data.log[-1][0] if data.log else 0
        self.change(open_in=self.run, last=last, last_id=max(data.last_id, floor))
        return "whole" if data.confirmed_in else "doubted", last

    def holds_open(self, holder):
        return self.data.lease.holder == holder and self.data.open_in == self.run

    def trim(self, holder, watermark):
        if not self.holds_open(holder) or self.data.lease.released:
            return False
        log = tuple(entry for entry in self.data.log if entry[0] > watermark)
        self.change(log=log, trimmed=watermark, confirmed_in=self.run)
        return True

    def read_record(self):
        data, (run, server) = self.data, self.data.recorded_in
        doubtful = run != self.run and server != self.server and self.rules.a_failover_is_doubted
        return Record(
            self.run, data.pulse, data.proposed, data.proposed_in == self.run, run == self.run, doubtful
        )

    def survey(self):
        data = self.data
        oldest_ms = self.logged_ms[data.log[0][0]] if data.log else self.clock.ms
        confirmed = data.confirmed_in == self.run
        has_entries = bool(data.log) and self.rules.a_superseded_log_is_kept
        return Survey(bool(self._live()), has_entries, confirmed, data.lease.vacant, oldest_ms)

    def propose(self, seen, log, afresh):
        data = self.data
        if data.pulse != seen or (afresh and data.log and self.rules.a_superseded_log_is_kept):
            return ""
        if afresh:
            kept = {name: getattr(data, name) for name in ("pulse", "log", "proposed", "proposed_in")}
            self.change(**vars(Data(**kept)))
        if not data.proposed or data.proposed_in != self.run:
            self.change(proposed=log, proposed_in=self.run)
        return self.data.proposed

    def record(self, seen, pulse, lost_tail):
        data = self.data
        if data.pulse != seen:
            return False
        self.change(
            pulse=pulse,
            recorded_in=(self.run, self.server),
            proposed="" if data.proposed == pulse.log else data.proposed,
            confirmed_in=self.run if pulse.mark == "whole" else None if lost_tail else data.confirmed_in,
        )
        return True


class Row(NamedTuple):
    prefix: str
    txid: int
    position: int


@dataclass(frozen=True)
class Catalog:
    watermark: int = 0
    highest: int = 0
    rows: dict = field(default_factory=dict)
    # By position. Some may be covered.
    commands: dict = field(default_factory=dict)
    outlines: dict = field(default_factory=dict)
    garbage: frozenset = frozenset()

    def carried(self):
        covered = {name: row.position for name, row in self.rows.items()}
        return sorted(each for each in self.commands.items() if each[0] > covered.get(each[1].cell, 0))


class Route:
    """What a bucket's URL leads to."""

    def __init__(self, bucket):
        self.bucket, self.up, self.slowness = bucket, True, 1


class Bucket:
    def __init__(self):
        self.pulses = {}
        # The start of each possible loss.
        self.losses = []
        self.claims = {}
        self.catalogs = {}
        # By prefix, the cell at each txid.
        self.replicas = {}

    def copy(self):
        return deepcopy(self)

    def newest_pulse(self):
        return self.pulses[max(self.pulses)] if self.pulses else None

    def newest_catalog(self):
        return self.catalogs[max(self.catalogs)] if self.catalogs else Catalog()

    def replica(self, row):
        """A restore needs every file up to the row's."""
        versions = self.replicas.get(row.prefix, {})
        return versions[row.txid] if all(txid in versions for txid in range(row.txid + 1)) else None

    def holds(self, pulse):
        return pulse is None or self.pulses.get(pulse.number) == pulse

    def highest_claim(self):
        return max(self.claims, default=0)

    def delete(self, garbage):
        for item in garbage:
            (self.catalogs if isinstance(item, int) else self.replicas).pop(item, None)
