"""A search names a cell that it cannot read, and goes on. Only a shard that is away fails it."""

import asyncio

import msgspec
import pytest

from cellq_core.api.base import Asked
from cellq_core.api.listing import Listed
from cellq_core.api.search import Candidate, Candidates, ListCandidates, Search
from cellq_core.errors import TooLarge, Unavailable


class OneShard:
    def __init__(self, error, is_served=True):
        self.error, self.is_served = error, is_served

    async def shards(self):
        return 1

    async def ask(self, shard, workspace, op):
        if isinstance(op, ListCandidates):
            ids = enumerate(["a", "bad", "c"])
            cells = [Listed(9 - n, id, msgspec.Raw(msgspec.json.encode(Candidate(id)))) for n, id in ids]
            return msgspec.json.encode(Candidates(cells, False, 10))
        if not self.is_served:
            raise self.error
        return b""

    async def send(self, workspace, cell, op):
        if cell == "bad":
            raise self.error
        return msgspec.json.encode({"hits": [{"cell_id": cell, "sequence": 1}], "has_more": False})


def search(sender):
    async def page():
        return [piece async for piece in Search(q="word").run(Asked(sender, "default", "", None))]

    return msgspec.json.decode(b"".join(asyncio.run(page())))


@pytest.mark.parametrize("error", [TooLarge("Out of memory."), Unavailable("The runner died.")])
def test_a_cell_that_cannot_be_read_is_named(error):
    page = search(OneShard(error))
    assert ([hit["cell_id"] for hit in page["hits"]], page["unread_cells"]) == (["a", "c"], ["bad"])


def test_a_shard_that_is_away_fails_the_search():
    with pytest.raises(Unavailable):
        search(OneShard(Unavailable("No worker answered."), is_served=False))
