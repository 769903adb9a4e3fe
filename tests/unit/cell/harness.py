"""Cells driven as a shard loop would drive them, with a log and a clock of the test's own."""

from contextlib import suppress
from itertools import count

from cellq_core.api.branches import Fork, Point, ReadForkSeed
from cellq_core.api.cells import GetCell
from cellq_core.api.events import Append, NewEvent, ReadContext, ReadEvents
from cellq_core.api.kv import ReadKv, SetKv
from cellq_core.api.seeds import Seed, SeededWrite
from cellq_core.api.transfer import Export, Import
from cellq_core.api.trash import Purge
from cellq_core.errors import Refused, error_for
from cellq_core.json import jsontext
from cellq_core.positions import ms_of, position_at
from cellq_worker.cell import CellFile, Costly, read_view
from cellq_worker.cell.recent import read_recent

WORKSPACE = "team"
START_MS = 1_800_000_000_000
FOREVER = Seed(expires_ms=2**50)


def event(event_type, payload, **fields):
    return NewEvent(event_type, payload if isinstance(payload, bytes) else jsontext.dumps(payload), **fields)


class World:
    def __init__(self, directory):
        self.directory = directory
        self.position = position_at(START_MS)
        self._numbers = count()
        self._cells = {}

    @property
    def now_ms(self):
        return ms_of(self.position)

    def wait(self, seconds):
        self.position = position_at(self.now_ms + round(1000 * seconds))

    def new_path(self):
        return self.directory / f"file-{next(self._numbers)}"

    def cell(self, cell_id=None):
        cell_id = cell_id or f"cell-{next(self._numbers)}"
        if cell_id not in self._cells:
            self._cells[cell_id] = Driver(self, cell_id)
        return self._cells[cell_id]

    def close(self):
        for driver in self._cells.values():
            driver.file.close()


class Driver:
    def __init__(self, world, cell_id):
        self.world, self.id, self.path = world, cell_id, world.new_path()
        self.file = CellFile(self.path, WORKSPACE, cell_id)
        # How many writes were too much for a quick try.
        self.costly = 0
        # How many the outline could answer.
        self.outlined = 0
        # The last plain appends, and how many reads they could answer.
        self._plain, self.recent = [], 0

    def apply(self, op, key=None, seed=None):
        """Whatever the cell's outline can answer, it must answer as the file does."""
        op.check()
        self.world.position += 1
        position = self.world.position
        key, foreseen = key or f"{position:029x}", None
        with suppress(Costly):
            if not isinstance(op, SeededWrite):
                foreseen = self.file.outline().apply(position, key, op.fingerprint(), op)
        applied = self._apply_to_file(position, key, op, seed)
        self._plain = [*self._plain[-300:], (position, op)] if applied.plain else []
        if foreseen:
            self.outlined += 1
            assert foreseen == (self.file.outline(), applied)
        return applied

    def _apply_to_file(self, position, key, op, seed):
        seed_path = None
        if isinstance(op, SeededWrite) and self.file.needs_seed(position, key, op):
            self.file.commit()
            seed_path = self.world.new_path()
            seed_path.write_bytes(seed)
        if seed_path is None:
            with suppress(Costly):
                return self.file.apply(position, key, op.fingerprint(), op, quick=True)
        self.costly += 1
        return self.file.apply(position, key, op.fingerprint(), op, seed_path)

    def write(self, op, key=None, seed=None):
        applied = self.apply(op, key, seed)
        if applied.code:
            raise error_for(applied.code, applied.body.decode())
        return jsontext.loads(applied.body)

    def raw(self, op):
        op.check()
        if op.slow:
            self.file.commit()
            return b"".join(self.snapshot(op))
        result = self.file.read(op, self.world.now_ms)
        return result if isinstance(result, bytes) else b"".join(result)

    def empty_trash(self):
        self.write(Purge(trash_ms=0))

    def snapshot(self, op):
        return read_view(self.path, WORKSPACE, self.id, op, self.world.now_ms)

    def read(self, op):
        """Whatever the last plain appends can answer, they must answer as the file does."""
        foreseen = None
        with suppress(Costly):
            if isinstance(op, ReadEvents):
                foreseen = read_recent(self.file.outline(), op, self.world.now_ms, self._plain[::-1])
        try:
            found = jsontext.loads(self.raw(op))
        except Refused:
            assert foreseen is None
            raise
        if foreseen:
            self.recent += 1
            assert jsontext.loads(foreseen) == found
        return found

    def reopen(self, commit=True):
        if commit:
            self.file.commit()
        else:
            self._plain = []
        self.file.close()
        self.file = CellFile(self.path, WORKSPACE, self.id)

    def vacuumed(self):
        self.file.commit()
        path = self.world.new_path()
        self.file.vacuum_into(path)
        return path

    def append(self, event_type="user_message", payload=None, *, key=None, turn_id=None, **options):
        new = event(event_type, {"content": "hi"} if payload is None else payload, key=key, turn_id=turn_id)
        return self.write(Append([new], **options))["event"]

    def say(self, *contents, **options):
        return self.batch([event("user_message", {"content": text}) for text in contents], **options)

    def batch(self, events, **options):
        return self.write(Append(events, batch=True, **options))["events"]

    def set(self, key, value, **options):
        return self.write(SetKv(key, jsontext.dumps(value), **options))["version"]

    def meta(self):
        return self.read(GetCell())["cell"]

    def events(self, **options):
        return self.read(ReadEvents(**{"limit": -1} | options))["events"]

    def sequences(self, **options):
        return [found["sequence"] for found in self.events(**options)]

    def kv(self):
        return self.read(ReadKv())["kv"]

    def context(self, max_messages=None):
        return self.read(ReadContext(max_messages))["messages"]

    def request(self, max_messages=None):
        return self.read(ReadContext(max_messages, "anthropic"))

    def fork(self, child=None, name=None, **point):
        child = child or self.world.cell()
        seed = self.raw(ReadForkSeed(Point(**point), target=child.id))
        child.write(Fork(self.id, Point(**point), name, seed=FOREVER), seed=seed)
        return child

    def export(self):
        return self.read(Export())["export"]

    def load(self, document):
        text = document if isinstance(document, bytes) else jsontext.dumps({"export": document})
        self.write(Import(b"digest", revised=True, seed=FOREVER), seed=text)
        return self


def anonymous(export):
    """An export without the id of the cell that it came from."""
    sections = {
        name: [{k: v for k, v in entry.items() if k != "cell_id"} for entry in section]
        for name, section in export.items()
        if isinstance(section, list)
    }
    return export | sections | {"meta": export["meta"] | {"id": None}}
