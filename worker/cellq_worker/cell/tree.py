"""The history tree, and the path from its root to the head.

An entry is an *event*, numbered by its sequence, or a *change* to a key (of KV, or of another kind),
numbered by its version. A *place* in the tree is the last event and the last change on the way there. The
root is sequence 0.

Only a new event can start a branch, and it becomes the head. So the head is always the newest entry, and the
tree falls into *runs*: stretches of consecutive sequences and versions in which each entry follows the one
before. Three small tables then keep reads independent of the history's length:

- `runs` has each run's first sequence, the place it hangs from, and the version that its changes lie above.
- `path` has the runs on the active branch, and the place at which the branch leaves each. The newest run is
  open-ended, so appending touches neither table.
- `on_path` lists the active branch's changes by key, and its *landmarks*: system messages and compactions.

Moving the head costs as much as the two branches differ in runs, changes and landmarks. A branch that the
head comes back to from far away gets a *tail*, which makes the next return cheap: see `paths`.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from cellq_core import limits
from cellq_core.api.branches import Point, undo_id
from cellq_core.api.events import REWOUND
from cellq_core.errors import CheckpointNotFound, EntryNotFound
from cellq_worker.cell import costs, paths
from cellq_worker.cell.paths import Place, Stretch, Track
from cellq_worker.cell.state import CellState

SYSTEM_MESSAGE, COMPACTION = LANDMARKS = ("system_message", "compaction")

# A move that brings more runs than this onto the active branch starts a tail.
_LONG_ROUTE = 16
_UNDO = re.compile(r"undo-([0-9]{1,18})-")


class Run(NamedTuple):
    first: int
    parent_sequence: int
    parent_version: int
    base_version: int
    # Its last event, once a newer run exists; and its branch's id, while that event is a leaf.
    tip: int | None
    branch_id: str | None


ROOT = Place(0, 0)
_OPEN_END = Place(limits.INTEGER, limits.INTEGER)


def head(cell: CellState) -> Place:
    return Place(cell.header.event_sequence, cell.header.head_version)


def run_of(cell: CellState, sequence: int) -> Run:
    return Run(*cell.run("SELECT * FROM runs WHERE first <= ? ORDER BY first DESC LIMIT 1", (sequence,)).get)


def last_version_before(cell: CellState, sequence: int) -> int:
    """The last change, on any branch, that was made before the event with this sequence."""
    found = cell.run(
        "SELECT version FROM changes WHERE sequence < ? ORDER BY sequence DESC, version DESC LIMIT 1",
        (sequence,),
    ).get
    return int(found or 0)


def place_at(cell: CellState, sequence: int, *, later_changes: bool = False) -> Place:
    """The place just after an event, or after the changes that directly follow it too."""
    if not sequence and not later_changes:
        return ROOT
    if sequence and not cell.run("SELECT 1 FROM events WHERE sequence = ?", (sequence,)).get:
        raise EntryNotFound(f"The cell has no event with sequence {sequence}.")
    run = run_of(cell, sequence)
    version = last_version_before(cell, sequence + later_changes)
    return Place(sequence, version if version > run.base_version else run.parent_version)


def locate(cell: CellState, point: Point) -> Place:
    if point.sequence is not None:
        return place_at(cell, point.sequence)
    if point.event_id is not None:
        # A scan: an index by id would slow every append for the sake of a few forks.
        cell.spend_on_file()
        sequence = cell.run("SELECT sequence FROM events WHERE id = ? LIMIT 1", (point.event_id,)).get
        if sequence is None:
            raise EntryNotFound("The cell has no event with this id.")
        return place_at(cell, sequence)
    if point.checkpoint_id is not None:
        row = cell.run("SELECT sequence, version FROM checkpoints WHERE id = ?", (point.checkpoint_id,)).get
        return Place(*row) if row else _left_by_restore(cell, point.checkpoint_id)
    if point.branch_id is not None:
        cell.spend(costs.ROW_READ * cell.run("SELECT count(*) FROM runs").get // 16)
        found = cell.run("SELECT first, tip FROM runs WHERE branch_id = ?", (point.branch_id,)).get
        if found is None:
            raise EntryNotFound("The cell has no branch with this id.")
        return head(cell) if found[1] is None else place_at(cell, found[1], later_changes=True)
    return head(cell)


def _left_by_restore(cell: CellState, checkpoint_id: str) -> Place:
    """The head is always the newest entry, so a restore left the one written just before its event."""
    named = _UNDO.match(checkpoint_id)
    sequence, origin = int(named[1]) if named else 0, cell.description.forked_from
    event_id = cell.run(
        "SELECT id FROM events WHERE sequence = ? AND event_type = ?", (sequence, REWOUND)
    ).get
    # A fork has the restores on its path, but not what they left.
    if (
        event_id is None
        or checkpoint_id != undo_id(sequence, event_id)
        or (origin and sequence <= origin.sequence)
    ):
        raise CheckpointNotFound("The cell has no checkpoint with this id.")
    previous = cell.run("SELECT ifnull(max(sequence), 0) FROM events WHERE sequence < ?", (sequence,)).get
    return place_at(cell, previous, later_changes=True)


def plant(cell: CellState) -> None:
    """Start the first run, as the only branch."""
    cell.insert_later("INSERT INTO runs VALUES (0, 0, 0, 0, NULL, ?)", [(cell.new_id(),)], 0)
    cell.insert_later("INSERT INTO path VALUES (0, ?, 0, ?)", [_OPEN_END], 0)


def activate(cell: CellState) -> None:
    """Build the path for entries and runs that were copied in. The newest entry is the head."""
    header = cell.header
    header.event_sequence = cell.run("SELECT ifnull(max(sequence), 0) FROM main.events").get
    header.last_version = cell.run("SELECT ifnull(max(version), 0) FROM main.changes").get
    newest = place_at(cell, header.event_sequence, later_changes=True)
    cell.run("INSERT OR REPLACE INTO path VALUES (0, 0, 0, 0)")
    _move_path(cell, newest)
    Track(cell).end_at(_OPEN_END)
    _note_head(cell, newest)


def branch_from(cell: CellState, place: Place) -> None:
    """Make `place` the parent of the next event, which the caller must append at once."""
    if place == head(cell):
        return
    with cell.all_or_none():
        header = cell.header
        cell.run(
            "UPDATE runs SET tip = ? WHERE first = (SELECT max(first) FROM runs)", (header.event_sequence,)
        )
        paths.of_head(cell).end_at(head(cell))
        _move_head(cell, place)
    parent = run_of(cell, place.sequence)
    branch_id = parent.branch_id
    if branch_id is not None and parent.tip == place.sequence:
        # Going on from a leaf extends its branch.
        cell.run("UPDATE runs SET branch_id = NULL WHERE first = ?", (parent.first,))
    else:
        branch_id = cell.new_id()
    first = header.event_sequence + 1
    cell.run("INSERT INTO runs VALUES (?, ?, ?, ?, NULL, ?)", (first, *place, header.last_version, branch_id))
    paths.of_head(cell).put(Stretch(first, header.last_version, _OPEN_END))
    _note_head(cell, place)


def add_landmark(cell: CellState, event_type: str, sequence: int) -> None:
    paths.of_head(cell).add_entry(event_type, "", sequence)
    if event_type == COMPACTION:
        cell.header.compaction_boundary = sequence


def _note_head(cell: CellState, place: Place) -> None:
    cell.header.head_version = place.version
    cell.header.compaction_boundary = paths.last_landmark(cell, COMPACTION)


def _climb(cell: CellState, place: Place) -> Iterator[Stretch]:
    """The stretches from a place up to the root."""
    while True:
        cell.spend(4 * costs.ROW_WRITTEN)
        run = run_of(cell, place.sequence)
        yield Stretch(run.first, run.base_version, place)
        place = Place(run.parent_sequence, run.parent_version)


def _move_path(cell: CellState, target: Place) -> None:
    path, route = Track(cell), []
    for stretch in _climb(cell, target):
        route.append(stretch)
        if path.end_of(stretch.first):
            break
    path.follow(route)


def _move_head(cell: CellState, target: Place) -> None:
    """Make the path lead to `target`, by itself or through a tail."""
    path, route = Track(cell), []
    for stretch in _climb(cell, target):
        route.append(stretch)
        end, tail = path.end_of(stretch.first), paths.tail_with(cell, stretch.first)
        if end or tail is not None:
            break
    if len(route) > _LONG_ROUTE:
        # The run in which the branches part joins the tail too if this branch goes further along it.
        own = route if tail is None and end and stretch.end > end else route[:-1]
        track = paths.start_tail(cell, own[-1].first)
        track.follow(own)
    else:
        track = path if end else Track(cell, tail)
        track.follow(route)
    cell.header.tail = track.tail
    if track.tail is not None:
        first = run_of(cell, track.tail)
        _move_path(cell, track.last_on_path() or Place(first.parent_sequence, first.parent_version))
