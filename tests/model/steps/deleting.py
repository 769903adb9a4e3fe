"""Deleting, the trash, and the erasure of a caller."""

import json

from typer.testing import CliRunner

from cellq import CellExists, CellLocked, CellNotFound
from cellq_ops.cli import deleting as commands
from tests.model import checks
from tests.model.model import History, Store, words_of
from tests.model.step import EITHER, refused_if, step
from tests.model.steps.cells import CELL_IDS
from tests.model.steps.history import is_barred, rewinding
from tests.model.values import CALLERS


@step(2)
def delete(s):
    cell, handle = s.any_of(CELL_IDS, evenly=True)
    with refused_if({CellNotFound: not cell}):
        handle.delete()
    s.space.throw_away(cell, "deleted")


@step(1)
def delete_for_good(s):
    """Of an id with no live cell, that empties the trash."""
    cell, handle = s.any_of(CELL_IDS, evenly=True)
    with refused_if({CellNotFound: not cell and not s.space.trashed(handle.id)}):
        handle.delete(now=True)
    if not s.space.cells.pop(handle.id, None):
        s.space.purge(s.space.trashed(handle.id))


@step(1)
def clear(s):
    cell, handle = s.live(evenly=True)
    handle, preempt = rewinding(s, cell, handle)
    with refused_if({CellLocked: is_barred(cell, handle, preempt)}):
        info = handle.clear(preempt=preempt)
    kept = "name", "metadata", "kind", "caller_id", "idle_seconds", "has_ttl", "wakes", "birth"
    del s.space.cells[cell.id]
    cleared = s.space.create(cell.id, **{name: getattr(cell, name) for name in kept})
    cleared.lock = None if preempt else cell.lock
    checks.check_info(info, cleared)


def _some_copy(s, trash):
    """A cell in the trash, and the time by which a request names it."""
    trashed = s.pick(trash)
    listed = [each for each in s.client.trash(id_prefix=trashed.cell.id) if each.id == trashed.cell.id]
    checks.check_trash(listed, copies := s.space.trashed(trashed.cell.id))
    return trashed, listed[::-1][copies.index(trashed)].deleted_at


@step(2)
def undelete(s):
    cell, handle = s.any_of(CELL_IDS, evenly=True)
    copies = s.space.trashed(handle.id)
    with refused_if({CellExists: cell, CellNotFound: not copies}):
        info = handle.undelete()
    checks.check_info(info, back := s.space.bring_back(copies[-1]))
    checks.check_content(s, back)


@step(1, EITHER)
def erase_a_copy(s):
    trashed, deleted_at = _some_copy(s, s.space.trash)
    s.client.cell(trashed.cell.id).delete(now=True, deleted_at=deleted_at)
    s.space.purge([trashed])


@step(1, EITHER)
def undelete_a_copy(s):
    trashed, deleted_at = _some_copy(s, s.space.trash)
    live = s.space.cells.get(trashed.cell.id)
    info = s.client.cell(trashed.cell.id).undelete(deleted_at=deleted_at, replace=True)
    s.space.purge([trashed])
    if live:
        s.space.throw_away(live, "deleted")
    checks.check_info(info, back := s.space.bring_back(trashed))
    checks.check_export(s, back)


@step(1, EITHER)
def redact_in_the_trash(s):
    sessions = [each for each in s.space.trash if isinstance(each.cell.content, History)]
    trashed, deleted_at = _some_copy(s, [each for each in sessions if each.cell.content.events])
    sequence = s.pick(trashed.cell.content.events)
    s.client.cell(trashed.cell.id).redact([sequence], deleted_at=deleted_at)
    trashed.cell.content.redact([sequence], [])


def undelete_all(s):
    """`cellq undelete --all` takes each id's latest copy, unless its time was up or its owner was deleted."""
    where = ["--url", s.access.url]
    if s.access.transport == "direct":
        where = ["--url", s.cluster.fleet.redis.url, "--workspace", s.space.name]
    done = CliRunner().invoke(
        commands.app,
        ["undelete", "--all", "--json", *where],
        env={"CELLQ_API_KEY": s.access.key},
        catch_exceptions=False,
    )
    latest = {each.cell.id: each for each in s.space.trash if each.cell.id not in s.space.cells}
    wanted = [each for each in latest.values() if each.cause in ("deleted", "idle")]
    assert sorted(json.loads(done.stdout)["undeleted"]) == sorted(each.cell.id for each in wanted)
    for trashed in wanted:
        checks.check_content(s, s.space.bring_back(trashed))


def erase_caller(s, caller_id, now, beside=()):
    """`beside` names cells of the caller's that the model does not have."""
    live, report = list(s.space.cells.values()), s.client.delete_caller(caller_id, now=now)
    theirs, items = s.space.erase_caller(caller_id, now)
    assert set(report.cells) - set(beside) == {cell.id for cell in theirs if now or cell in live}
    assert report.store_items == items


@step(1, EITHER)
def delete_a_caller(s):
    erase_caller(s, s.pick(CALLERS), now=s.chance(0.5))
    checks.check_trash(s.client.trash(), s.space.trash)
    for name in s.space.branches:
        checks.check_branch(s, name)
    if s.chance(0.5):
        undelete_all(s)


@step(1, EITHER, slow=True)
def delete_a_caller_while_the_store_is_in_the_trash(s):
    cell, handle = s.live(Store)
    caller_id = s.pick(owner for _, owner in cell.content.items.values() if owner)
    handle.delete()
    s.space.throw_away(cell, "deleted")
    erase_caller(s, caller_id, now=s.chance(0.5))
    handle.undelete()
    checks.check_export(s, s.space.bring_back(s.space.trashed(cell.id)[-1]))


@step(1)
def look_for_what_was_erased(s):
    words = words_of(s.space)
    erased, s.kept.words = sorted(s.kept.words - words), words
    for word in s.random.sample(erased, min(len(erased), 2)):
        assert s.client.search(word) == []
        found = s.access.memory("*", s.pick(s.space.branches)).search(word, semantic=False)
        checks.check_memories(found, {})
