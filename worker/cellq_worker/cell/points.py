"""The place that a restore or a fork takes for a point.

A thread's state exists only at its checkpoints, and one of those may add several messages. No place among
them has a state of its own, so the one before them all is taken, and nothing after the point is kept.
"""

import re

from cellq_core.api.branches import Point
from cellq_core.transcript.reading import REMOVED
from cellq_worker.cell import changes, tree
from cellq_worker.cell.paths import Place
from cellq_worker.cell.state import CellState
from cellq_worker.cell.thread import conversation, marks

# The checkpoint id of an event with the changes that directly follow it. It needs no row.
_AFTER = re.compile(r"after-([0-9]{1,18})")


def locate(cell: CellState, point: Point) -> Place:
    after = _AFTER.fullmatch(point.checkpoint_id or "")
    place = tree.place_at(cell, int(after[1]), later_changes=True) if after else tree.locate(cell, point)
    is_event = after or point.sequence is not None or point.event_id is not None
    following = conversation.next_type(cell, place.sequence) if is_event and cell.header.thread else None
    if following is None:
        return place
    if changes.last_after(cell, marks.MARK, place.sequence):
        # The last marks hold what the next event says, so the place goes only as far as KV needs.
        version = after and changes.last_after(cell, changes.KV, place.sequence)
        return Place(place.sequence, version) if version else tree.place_at(cell, place.sequence)
    # The event that names what a checkpoint has removed comes after its last message.
    earlier = None if following == REMOVED else marks.event_before(cell, place.version)
    return place if earlier is None else tree.place_at(cell, earlier)
