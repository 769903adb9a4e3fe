"""Across a workspace's cells: listings, search and the feed."""

from tests.model import checks
from tests.model.model import words_of
from tests.model.step import step
from tests.model.steps.cells import KINDS
from tests.model.values import CALLERS, SESSION_IDS


def _pages(read, limit, **filters):
    found = list(page := read(limit=limit, **filters))
    while page.next_cursor:
        found += (page := read(limit=limit, cursor=page.next_cursor, **filters))
    return found


@step(2)
def list_cells(s):
    kind, prefix, order = (
        s.maybe(KINDS, 0.3),
        s.maybe(["s", "s/", "lang"], 0.2),
        s.pick(["created", "updated"]),
    )
    equal = {"caller_id": s.maybe(CALLERS, 0.3), "outcome": s.maybe(["open", "failure"], 0.2)}
    equal["forked_from"] = s.maybe(SESSION_IDS, 0.1)
    limit = s.maybe([5], 0.3)
    found = _pages(s.client.list_cells, limit, kind=kind or "*", id_prefix=prefix, order=order, **equal)
    cells = [
        cell
        for cell in s.space.cells.values()
        if cell.id.startswith(prefix or "")
        and all(value in (None, getattr(cell, name)) for name, value in (equal | {"kind": kind}).items())
    ]
    checks.check_listing(found, cells)
    times = [getattr(info, f"{order}_at") for info in found]
    assert times == sorted(times, reverse=True)


@step(1)
def list_trash(s):
    caller_id = s.maybe(CALLERS)
    trash = [each for each in s.space.trash if caller_id in (None, each.cell.caller_id)]
    checks.check_trash(_pages(s.client.trash, s.maybe([10], 0.3), caller_id=caller_id), trash)


@step(2)
def search(s):
    """For a word of either workspace, which may be on a branch, in the trash, or in no event at all."""
    word = s.pick(sorted(words_of(s.pick(s.pick(s.run.spaces.values()).every_cell()))))
    checks.check_search(s, word, s.maybe(CALLERS, 0.3))


@step(1)
def follow_the_feed(s):
    """A copy that is kept by the feed alone stays equal to the workspace."""
    mirror, feed = s.kept.mirror, s.client.feed(s.kept.cursor, follow=False)
    for change in feed:
        assert change.deleted == (change.cell is None)
        mirror[change.cell_id] = change.cell
    s.kept.cursor = feed.cursor
    checks.check_listing(list(filter(None, mirror.values())), s.space.cells.values())


def search_beside_a_text_that_swells(s):
    """Made ready for a search, each of these characters becomes eighteen."""
    handle, word = s.client.cell(checks.SCRATCH_ID), s.values.word()
    handle.append("note", f"{word} {'ﷺ' * 1_600_000}")
    hits = s.client.search(word)
    assert [*(hit.cell_id for hit in hits), *hits.unread_cells] == [handle.id]
    handle.delete(now=True)
