"""A summary's memory on a real stack: who finds it, how its copies follow the cell, and corrections."""

import asyncio
from uuid import uuid4

import msgspec
import pytest

from cellq import Client, MemoryNotFound
from cellq_core.api.summaries import ReadSummaryChange
from cellq_core.identity import DEFAULT_WORKSPACE
from cellq_core.redis.sender import Sender
from tests.support.programs import wait_until


class Site:
    def __init__(self, stack, client):
        self.stack, self.client, self.trunk, self.branches = stack, client, client.memory(), []

    def branch(self):
        self.branches.append(self.trunk.create_branch(uuid4().hex))
        return self.trunk.on(self.branches[-1])

    def summarized(self, text, cell_id=None, **about):
        cell = self.client.create(cell_id, **about)
        cell.close("success", text)
        return cell

    def settle(self, *cells):
        """Wait until the jobs have taken these cells' changes to the memories."""

        async def pending():
            async with Sender(self.stack.redis_url) as sender:
                answers = [await sender.send(DEFAULT_WORKSPACE, c.id, ReadSummaryChange()) for c in cells]
            return any(msgspec.json.decode(answer)["position"] for answer in answers)

        wait_until(lambda: not asyncio.run(pending()), "the summaries to be filed")


@pytest.fixture
def site(stack):
    with Client(stack.url) as client:
        yield (site := Site(stack, client))
        for branch in site.branches:
            site.trunk.delete_branch(branch)


def summary_of(memory, cell):
    [found] = memory.memories(caller_id="*", session_id=cell.id)
    return found


def seen(memory, cell):
    return [(each.content, each.caller_id) for each in memory.memories(caller_id="*", session_id=cell.id)]


def test_a_summary_with_no_owner_is_for_calls_that_name_nobody(site, stack):
    word, ada = uuid4().hex, uuid4().hex
    empty = site.branch()
    site.settle(cell := site.summarized(f"the card is {word}"))
    key, branch = summary_of(site.trunk, cell).id, site.branch()
    for url in stack.url, stack.redis_url:
        with Client(url) as client:
            for name in "trunk", branch.branch:
                nobody, bob = (client.memory(caller_id=caller).on(name) for caller in (None, "bob"))
                for handle, finds in (nobody, True), (bob, False):
                    for found in (
                        handle.search(word, semantic=False),
                        handle.search(word, top_k=100),
                        handle.search(word, session_id=cell.id),
                        handle.memories(),
                        handle.diff(empty.branch).entity_diffs,
                    ):
                        assert (key in [each.id for each in found]) == finds
                for call in bob.recall, bob.forget:
                    with pytest.raises(MemoryNotFound):
                        call(key)
    cell.update(caller_id=ada)
    site.settle(cell)
    assert seen(site.trunk, cell) == seen(branch, cell) == [(f"the card is {word}", ada)]
    assert branch.search(word, semantic=False) == seen(empty, cell) == []
    cell.delete(now=True)
    site.settle(cell)
    assert seen(site.trunk, cell) == seen(branch, cell) == []


def test_a_correction_holds_until_the_cell_has_another_summary(site):
    ada = uuid4().hex
    site.settle(*(cells := [site.summarized("old") for _ in range(2)]))
    edited, deleted = cells
    site.trunk.update(summary_of(site.trunk, edited).id, "corrected")
    site.trunk.forget(summary_of(site.trunk, deleted).id)
    for change, expected in (
        (lambda cell: cell.update(caller_id=ada), [[("corrected", ada)], []]),
        (lambda cell: cell.delete(), [[], []]),
        (lambda cell: cell.undelete(), [[("corrected", ada)], []]),
        (lambda cell: cell.update(summary="new"), [[("new", ada)]] * 2),
    ):
        for cell in cells:
            change(cell)
        site.settle(*cells)
        assert [seen(site.trunk, cell) for cell in cells] == expected
    site.client.delete_caller(ada, now=True)


def test_deleting_a_user_spares_the_summary_of_another_who_has_her_cells_id(site):
    ada, bob = uuid4().hex, uuid4().hex
    site.settle(cell := site.summarized("hers", caller_id=ada))
    before = site.branch()
    cell.delete()
    site.settle(site.summarized("his", cell.id, caller_id=bob))
    after = site.branch()
    site.client.delete_caller(ada, now=True)
    assert seen(site.trunk, cell) == seen(after, cell) == [("his", bob)]
    assert ("hers", ada) not in seen(before, cell)
    site.client.delete_caller(bob, now=True)
