"""A cell as a whole, of any kind: its description, its copies, and its place on a worker."""

import io
from copy import deepcopy

from cellq import CellClosed, CellExists, CellNotFound
from cellq_core.api.transfer import ImportCell
from tests.model import checks
from tests.model.model import STORE_ID, THREAD_IDS, History, Thread, ids_like
from tests.model.step import refused_if, step
from tests.model.steps.history import free_id
from tests.model.values import CALLERS, FAR_SECONDS, SESSION_IDS

CELL_IDS = *SESSION_IDS, *THREAD_IDS, STORE_ID
KINDS = "session", "session", "job/é😀"


@step(2)
def create(s):
    cell, handle = s.any_of(SESSION_IDS)
    described = {
        "name": s.values.text() if s.chance(0.8) else "",
        "metadata": s.values.object(),
        "kind": s.pick(KINDS),
        "caller_id": s.caller(),
        "idle_seconds": s.maybe(FAR_SECONDS, 0.3),
    }
    ttl_seconds = s.maybe(FAR_SECONDS, 0.2)
    with refused_if({CellExists: cell}):
        s.client.create(handle.id, ttl_seconds=ttl_seconds, **described)
    s.space.create(handle.id, has_ttl=ttl_seconds is not None, **described)


@step(4)
def read_info(s):
    cell, handle = s.any_of(CELL_IDS)
    with refused_if({CellNotFound: not cell}):
        info = handle.info()
    checks.check_info(info, cell)


@step(3)
def update(s):
    cell, handle = s.live(History, Thread)
    values = {
        "name": s.values.text,
        "metadata": s.values.object,
        "summary": lambda: s.values.text() if s.chance(0.7) else None,
        "caller_id": lambda: s.maybe(CALLERS, 0.9),
        "idle_seconds": lambda: s.maybe(FAR_SECONDS),
        "ttl_seconds": lambda: s.maybe(FAR_SECONDS),
    }
    changes = {name: values[name]() for name in s.random.sample(list(values), 2)}
    info = handle.update(**changes)
    if "ttl_seconds" in changes:
        cell.has_ttl = changes.pop("ttl_seconds") is not None
    vars(cell).update(changes)
    checks.check_info(info, cell)


@step(1)
def close(s):
    (cell, handle), outcome = s.live(History, Thread), s.pick(["success", "failure", "aborted"])
    summary = s.values.text() if s.chance(0.5) else None
    with refused_if({CellClosed: cell.outcome not in ("open", outcome)}):
        info = handle.close(outcome, summary)
    cell.outcome, cell.summary = outcome, summary or cell.summary
    checks.check_info(info, cell)


@step(3)
def reopen(s):
    cell, handle = s.live(fits=lambda cell: cell.is_closed)
    cell.outcome = "open"
    checks.check_info(handle.reopen(), cell)


@step(1)
def export_and_import(s):
    checks.check_export(s, s.live()[0])


@step(1)
def export_file(s):
    checks.check_file(s, s.live()[0])


@step(1)
def go_on_with_an_imported_copy(s):
    """Not of a fork, since an export does not have all of its ancestors."""
    cell, handle = s.live(History, Thread, fits=lambda cell: not cell.ancestors)
    handle.export_to(file := io.BytesIO())
    copy_id = free_id(s, cell, ids_like(cell.id))
    s.access.send(copy_id, ImportCell(file.getvalue()))
    kept = {name: value for name, value in vars(cell).items() if name not in ("id", "life", "lock", "wakes")}
    changed = {"name": copy_id if cell.name == cell.id else cell.name, "birth": cell.creation}
    checks.check_content(s, s.space.create(copy_id, **deepcopy(kept) | changed))


@step(1, slow=True)
def back_up(s):
    """Its answer takes a round of its shard, which so has to get past every cell that has changed."""
    s.live()[1].backup()


@step(1, slow=True)
def evict(s):
    cell, handle = s.live()
    handle.evict()
    checks.check_content(s, cell)
