"""A catalog's part of the feed, when tombstones are forgotten."""

import json
from contextlib import closing

import pytest

from cellq_core.api.changes import CursorExpired, ListChanges, Place
from cellq_core.api.listing import CellFilter
from cellq_worker.cell import Outline
from cellq_worker.cell.state import Header
from cellq_worker.protocol.tenure import Round
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.changes import Changes, ReplicaRow
from cellq_worker.storage.listings import Entry


def test_only_a_reader_that_has_missed_a_forgotten_deletion_is_refused(tmp_path):
    empty = Outline.empty("w", "chat-7")
    tombstone = Outline(Header("w", "chat-7", 9, erased_position=9), empty.description, empty.keys, {})

    def read(catalog, began, after, workspace="w"):
        page = catalog.listings.changes(
            workspace, ListChanges(CellFilter(), 10), Place(0, 0, began, after), 7, 1
        )
        return [change for _, _, change in json.loads(page)["changes"]]

    with closing(Catalog(tmp_path / "db", 0)) as catalog:
        row = ReplicaRow("name", "w", "chat-7", "prefix", 1, 9, 9, None, 0)
        catalog.write(
            Round(1, 9, 9, {}), Changes({"name": (row, 9)}, {"name": (Entry(tombstone, 5), None)}), 1
        )
        assert read(catalog, 4, 4) == [{"cell_id": "chat-7", "deleted": True, "cell": None}]
        assert catalog.listings.count() == 0
        catalog.write(Round(1, 9, 9, {}), Changes(forgotten={"name"}), 1)
        catalog.rewrite(tmp_path / "next")
    assert b"chat-7" not in (tmp_path / "next").read_bytes()
    with closing(Catalog(tmp_path / "next", 0)) as catalog:
        with pytest.raises(CursorExpired, match="forgotten"):
            read(catalog, 4, 4)
        assert read(catalog, 0, 5) == read(catalog, 5, 0) == read(catalog, 4, 4, "other") == []
