"""Models of one shard's Redis, with the effect of each Lua script, and of the bucket."""

from dataclasses import dataclass, field, replace

from cellq_worker.protocol.lease import Lease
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


class Redis:
    def __init__(self, clock, rules):
        self.clock, self.rules = clock, rules
        self.run, self.up, self.skew = "run-0", True, 0.0
        self.data = Data()
        self.past = []
        self.members = {}

    def change(self, **fields):
        self.past.append((self.clock.now, self.data))
        self.data = replace(self.data, **fields)

    def restart(self):
        self.run = f"run-{self.clock.now}"

    def go_back(self, seconds):
        while self.past and self.past[-1][0] > self.clock.now - seconds:
            self.data = self.past.pop()[1]

    def wipe(self):
        self.data, self.past, self.members = Data(), [], {}

    def enqueue(self, message):
        data = self.data
        if data.open_in != self.run and self.rules.enqueue_needs_open_log:
            return False
        position = max(data.last_id + 1, int((1000 + self.clock.now + self.skew) * 1000))
        self.change(log=(*data.log, (position, message)), last_id=position, last=position)
        return True

    def beat(self, worker, member, held):
        now = self.clock.now
        self.members[worker] = now if member else -LEASE_SECONDS
        renewal = self._renew(*held) if held else None
        live = [name for name, seen in self.members.items() if now - seen < LEASE_SECONDS]
        return live, renewal, self.data.lease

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
        if cursor < data.trimmed:
            return "trimmed", data.trimmed
        last = data.log[-1][0] if data.log else 0
        self.change(open_in=self.run, last=last, last_id=max(data.last_id, floor))
        return "open", last

    def holds_open(self, holder):
        return self.data.lease.holder == holder and self.data.open_in == self.run

    def trim(self, holder, watermark):
        if not self.holds_open(holder) or self.data.lease.released:
            return False
        self.change(log=tuple(entry for entry in self.data.log if entry[0] > watermark), trimmed=watermark)
        return True


@dataclass(frozen=True)
class Catalog:
    watermark: int = 0
    highest: int = 0
    # By cell: (prefix, txid, position), and the commands carried.
    rows: dict = field(default_factory=dict)
    carried: dict = field(default_factory=dict)
    garbage: frozenset = frozenset()


class Bucket:
    def __init__(self):
        self.up, self.slowness = True, 1
        self.claims = {}
        self.catalogs = {}
        # By prefix, the cell at each txid.
        self.replicas = {}

    def highest_claim(self):
        return max(self.claims, default=0)

    def delete(self, garbage):
        for item in garbage:
            (self.catalogs if isinstance(item, int) else self.replicas).pop(item, None)
