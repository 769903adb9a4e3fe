"""What the cluster should hold, as plain data. Nothing here talks to a server.

What is erased is dropped from the model. So a workspace may show only the words that `words_of` finds in it.
"""

import pickle
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count, pairwise
from typing import Any

from tests.model.values import SESSION_IDS, words_in

REDACTED = {"redacted": True}
# The value of a KV write that removes its key. No JSON is this, and a copy of it is itself.
REMOVED = ...
SHAPES = "flat", "subgraph", "delta"
THREAD_IDS = tuple(f"langgraph/{shape}-{number}" for shape in SHAPES for number in (1, 2))
STORE_ID = "langgraph-store/default"
_MOST_TRASHED = 4
_lives = count()


def words_of(part):
    return words_in(pickle.dumps(part))


@dataclass(eq=False)
class Event:
    sequence: int
    parent_sequence: int | None
    event_type: str
    payload: Any
    turn_id: str | None = None
    key: str | None = None
    id: str = ""


@dataclass(eq=False)
class KvWrite:
    key: str
    value: Any
    version: int | None = None


@dataclass
class History:
    """A session's content. A *path* is the tuple of all events and KV writes from the root to a place."""

    head: tuple = ()
    events: dict = field(default_factory=dict)
    kv_writes: list = field(default_factory=list)
    # By sequence: the path to that event, and the path to the last KV write that directly followed it.
    after: dict = field(default_factory=lambda: {0: ()})
    ends: dict = field(default_factory=lambda: {0: ()})
    # By id: (label, path) of each checkpoint, and the path that each restore left.
    checkpoints: dict = field(default_factory=dict)
    undos: dict = field(default_factory=dict)
    # By key: (version, value).
    records: dict = field(default_factory=dict)

    @property
    def sequence(self):
        return max(self.after)

    @property
    def active(self):
        return [entry for entry in self.head if isinstance(entry, Event)]

    @property
    def kv(self):
        last = {entry.key: entry for entry in self.head if isinstance(entry, KvWrite)}
        return {key: write for key, write in last.items() if write.value is not REMOVED}

    @property
    def leaves(self):
        return sorted(set(self.after) - {event.parent_sequence or 0 for event in self.events.values()})

    def append(self, event_type, payload, turn_id=None, key=None, onto=None):
        """Returns the new event, or the earlier one that has its key."""
        if key and (earlier := next((each for each in self.events.values() if each.key == key), None)):
            return earlier
        path = self.head if onto is None else onto
        event = Event(self.sequence + 1, sequence_at(path) or None, event_type, payload, turn_id, key)
        self.events[event.sequence] = event
        self.head = self.after[event.sequence] = self.ends[event.sequence] = (*path, event)
        return event

    def write(self, key, value, version=None):
        self.kv_writes.append(KvWrite(key, value, version))
        self.head = self.ends[self.sequence] = (*self.head, self.kv_writes[-1])

    def redact(self, sequences, keys):
        for sequence in sequences:
            self.events[sequence].payload = REDACTED
        for write in self.kv_writes:
            if write.key in keys and write.value is not REMOVED:
                write.value = REDACTED

    def fork(self, path):
        child = History(path, records=self.records)
        for length, entry in enumerate(path, 1):
            if isinstance(entry, Event):
                child.events[entry.sequence], child.after[entry.sequence] = entry, path[:length]
            else:
                child.kv_writes.append(entry)
            child.ends[child.sequence] = path[:length]
        child.checkpoints = {id: c for id, c in self.checkpoints.items() if path[: len(c[1])] == c[1]}
        return deepcopy(child)

    def said(self):
        """What a search looks through."""
        return [event.payload for event in self.active]


def sequence_at(path):
    return next((entry.sequence for entry in reversed(path) if isinstance(entry, Event)), 0)


@dataclass
class Thread:
    """A LangGraph thread's content. A *state* is a checkpoint's conversation: a tuple of (id, text)."""

    # The states on the active branch that no pruning has taken.
    line: tuple = ((),)
    # The messages of every branch, likewise.
    messages: list = field(default_factory=list)
    # By id, the line of each of the cell's own checkpoints, or None once its state has been pruned.
    checkpoints: dict = field(default_factory=dict)
    records: dict = field(default_factory=dict)

    @property
    def state(self):
        return self.line[-1]

    def move_to(self, state):
        self.messages += [message for message in state if message not in self.state]
        self.line += (state,)

    def added(self):
        """The messages that a state of the line added at its end, and that so name a point to go back to."""
        return [message for old, new in pairwise(self.line) for message in new[len(old) :]]

    def line_at(self, message):
        """Up to the last state that has nothing which came after the message."""
        first = next(at for at, state in enumerate(self.line) if message in state)
        return self.line[: first + (self.line[first][-1] == message)]

    def prune(self):
        left = {((),): ((),), self.line: (self.state,)}
        self.checkpoints = {id: left.get(line) for id, line in self.checkpoints.items()}
        self.line, self.messages = (self.state,), list(self.state)

    def fork(self, line):
        messages = list(dict.fromkeys(message for state in line for message in state))
        return Thread(line, messages, records=dict(self.records))

    def said(self):
        return self.line


@dataclass
class Store:
    """By (namespace, key): (value, caller)."""

    items: dict = field(default_factory=dict)

    def said(self):
        return ()


@dataclass
class Wake:
    queue: str
    at: datetime
    is_due: bool
    # Made by an append. Those that wait together are one.
    is_shared: bool = False


@dataclass(eq=False)
class Cell:
    id: str
    content: History | Thread | Store
    name: str
    metadata: Any = field(default_factory=dict)
    kind: str = "session"
    caller_id: str | None = None
    outcome: str = "open"
    summary: str | None = None
    idle_seconds: int | None = None
    has_ttl: bool = False
    # Numbers that tell it from other cells of its id. `birth` never changes, `creation` does when it is
    # cleared, and `life` also when it is undeleted.
    birth: int = 0
    creation: int = 0
    life: int = 0
    # The (id, birth) of its parent, of that one's, and so on.
    ancestors: tuple = ()
    # Its lock's token, and its wake-ups by id.
    lock: str | None = None
    wakes: dict = field(default_factory=dict)

    @property
    def forked_from(self):
        return self.ancestors[0][0] if self.ancestors else None

    @property
    def is_closed(self):
        return self.outcome != "open"


def empty_content(cell_id):
    return Thread() if cell_id in THREAD_IDS else Store() if cell_id == STORE_ID else History()


def ids_like(cell_id):
    """The ids under which a copy of this cell is of the same use."""
    return SESSION_IDS if cell_id in SESSION_IDS else [id for id in THREAD_IDS if id[:-1] == cell_id[:-1]]


@dataclass(eq=False)
class Trashed:
    cell: Cell
    cause: str
    has_run_out: bool


@dataclass(frozen=True)
class Memory:
    content: str
    caller_id: str | None
    type: str
    tags: tuple
    metadata: Any


@dataclass
class MemoryBranch:
    """`base` is what it last had in common with the trunk. Both hold a `Memory` by its id."""

    memories: dict = field(default_factory=dict)
    base: dict = field(default_factory=dict)


@dataclass
class Workspace:
    name: str
    cells: dict = field(default_factory=dict)
    # From the cell that was deleted first.
    trash: list = field(default_factory=list)
    branches: dict = field(default_factory=lambda: {"trunk": MemoryBranch()})
    retention_seconds: int | None = None

    def create(self, cell_id, **described):
        new = dict.fromkeys(("birth", "creation", "life"), next(_lives))
        new |= {"content": empty_content(cell_id), "name": cell_id}
        self.cells[cell_id] = Cell(cell_id, **new | described)
        return self.cells[cell_id]

    def get_or_create(self, cell_id, **described):
        return self.cells.get(cell_id) or self.create(cell_id, **described)

    def trashed(self, cell_id):
        return [each for each in self.trash if each.cell.id == cell_id]

    def throw_away(self, cell, cause):
        del self.cells[cell.id]
        cell.lock = None
        self.trash.append(Trashed(cell, cause, has_run_out=cause == "ttl"))
        self.purge(self.trashed(cell.id)[:-_MOST_TRASHED])

    def purge(self, some):
        self.trash = [each for each in self.trash if each not in some]

    def bring_back(self, trashed):
        self.purge([trashed])
        cell = self.cells[trashed.cell.id] = trashed.cell
        cell.life = next(_lives)
        cell.has_ttl &= not trashed.has_run_out
        return cell

    def forks_of(self, parent):
        return [cell for cell in self.every_cell() if (parent.id, parent.birth) in cell.ancestors]

    def erase_caller(self, caller_id, now):
        """Returns the caller's cells, and how many store items they had."""
        theirs = [cell for cell in self.every_cell() if cell.caller_id == caller_id]
        for cell in theirs:
            for fork in [each for each in self.forks_of(cell) if each.caller_id is None]:
                fork.caller_id = caller_id
                theirs.append(fork)
        items = 0
        for store in [cell.content for cell in self.every_cell() if isinstance(cell.content, Store)]:
            kept = {name: item for name, item in store.items.items() if item[1] != caller_id}
            items, store.items = items + len(store.items) - len(kept), kept
        for cell in [each for each in self.cells.values() if each in theirs]:
            self.throw_away(cell, "caller")
        # A copy with no owner may be the same session, from before it got one.
        for trashed in [each for cell in theirs for each in self.trashed(cell.id)]:
            if trashed.cell.caller_id in (None, caller_id):
                trashed.cause = "caller"
        self.purge([each for each in self.trash if now and each.cell in theirs])
        for branch in self.branches.values():
            branch.memories = {id: m for id, m in branch.memories.items() if m.caller_id != caller_id}
        return theirs, items

    def every_cell(self):
        return [*self.cells.values(), *(each.cell for each in self.trash)]
