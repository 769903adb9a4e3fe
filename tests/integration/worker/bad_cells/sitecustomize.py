"""Makes one step fail for one cell, in a worker and its children, while the test keeps a file of that name.

The cell has the step's name as its id or its name, as its queue, and in its events.
"""

import os
from pathlib import Path

from cellq_worker.cell import Outline, registry
from cellq_worker.cell.duty import Duty
from cellq_worker.cell.state import Header
from cellq_worker.runners import indexing
from cellq_worker.storage.queued import QueuedCells

FOLDER = Path(os.environ["BAD_CELLS"])


def check(step, *arguments):
    if (FOLDER / step).exists() and step in repr(arguments):
        raise OverflowError


def break_for(step, owner, name):
    real = getattr(owner, name)

    def broken(*arguments):
        check(step, *arguments)
        return real(*arguments)

    setattr(owner, name, broken)


break_for("bad-round", Header, "must_be_scrubbed")
break_for("bad-outline", Outline, "pack")
break_for("bad-listing", Outline, "shown")
break_for("bad-name", Outline, "shown")
break_for("bad-queue", QueuedCells, "put")
break_for("bad-timers", Duty, "queued")
break_for("bad-takeover", Outline, "unpack")
break_for("bad-index", indexing, "text_of")
registry.chore("never")(lambda cell: check("bad-chore", cell.id))
