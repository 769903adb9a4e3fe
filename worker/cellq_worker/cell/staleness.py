"""Which messages of a context are *stale*: what stands before them is not what their model was sent.

Anthropic refuses the signed thinking of such a message, on every later turn. A reply is taken to answer the
context as it was when the reply was stored. So it is stale if anything before it in the context was stored
after it, such as a summary, a late result or a system message, or if anything before it has gone since.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from cellq_core import limits
from cellq_core.positions import ms_of, rfc3339
from cellq_core.transcript.pairing import Place, Step
from cellq_core.transcript.reading import REMOVED
from cellq_core.transcript.turn import Turn
from cellq_worker.cell import events
from cellq_worker.cell.spoken import Spoken
from cellq_worker.cell.state import CellState


class Staleness:
    def __init__(self, cell: CellState, spoken: Spoken) -> None:
        self._cell, self._spoken = cell, spoken
        self._changed_at = 0
        self._first_redacted = limits.INTEGER

    def changed_at(self, sequence: int) -> None:
        """The start of the context changed with this event."""
        self._changed_at = max(self._changed_at, sequence)

    def redacted(self, number: int) -> None:
        self._first_redacted = min(self._first_redacted, number)

    def sequence(self, number: int) -> int:
        return int(self._spoken.get(number, "sequence")) if self._spoken.is_thread else number

    def judged(self, steps: list[Step], load: Callable[[Place], Turn]) -> Iterator[tuple[Step, bool]]:
        """The steps, oldest first, each with whether it is stale."""
        newest = self._changed_at
        if newest == limits.INTEGER or not steps:
            yield from ((step, True) for step in steps)
            return
        sequences = dict(self._spoken.scan("sequence", "1")) if self._spoken.is_thread else {}
        newest = max(newest, self._last_removal) if sequences else newest
        redacted, unseen_until = self._first_redacted, self._unseen_until(steps, load)
        for step in steps:
            first, last = step.places[0][0], step.places[-1][0]
            yield step, sequences.get(first, first) < newest or (last > redacted and first <= unseen_until)
            newest = max(newest, sequences.get(last, last))
            for _, ((number, _), _) in step.pairs:
                newest = max(newest, sequences.get(number, number))

    @cached_property
    def _last_removal(self) -> int:
        rows = events.scan(self._cell, "sequence", where=events.of_types(REMOVED), descending=True)
        return next((int(sequence) for (sequence,) in rows), 0)

    def _unseen_until(self, steps: list[Step], load: Callable[[Place], Turn]) -> int:
        """The number of the last event whose model may have been sent what is now redacted.

        The first reply after an erasure may have been under way, and so may all that was stored with it. A
        copy of a cell does not know when its events were redacted, only that it was before the copy was made.
        """
        if self._first_redacted == limits.INTEGER:
            return 0
        header = self._cell.header
        erased_at, replied_at = rfc3339(ms_of(max(header.erased_position, header.incarnation))), None
        for step in (each for each in steps if each.places[0][0] > 0):
            created_at = self._spoken.get(step.places[0][0], "created_at")
            if replied_at and created_at > replied_at:
                return step.places[0][0] - 1
            if not replied_at and created_at > erased_at and load(step.places[0]).role == "assistant":
                replied_at = created_at
        return limits.INTEGER
