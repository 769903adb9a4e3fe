"""Files as `cellq import` reads them, in cells of the unit tests' harness."""

import io
import json

from cellq_ops.importing.transcripts import read_transcripts
from tests.unit.cell.harness import event


def lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def read(text, **options):
    return list(read_transcripts(io.BytesIO(text if isinstance(text, bytes) else text.encode()), **options))


def into_a_cell(world, text, **options):
    (found,), cell = read(text, **options), world.cell()
    starts = sorted({1, *found.parents})
    for start, end in zip(starts, [*starts[1:], len(found.events) + 1], strict=True):
        batch = [event(new.event_type, bytes(new.payload)) for new in found.events[start - 1 : end - 1]]
        cell.batch(batch, parent_sequence=found.parents.get(start))
    return found, cell
