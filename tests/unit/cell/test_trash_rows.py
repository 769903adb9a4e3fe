"""A catalog's part of the trash, also from a catalog and from cells that stored no causes."""

import json
from contextlib import closing

import apsw
import pytest
from msgspec.structs import replace

from cellq_core.api.callers import ForgetCaller
from cellq_core.api.cells import Create, Delete, Expire, Redact
from cellq_core.api.documents import KIND, NewDocument, WriteDocuments
from cellq_core.api.listing import CellFilter, ListCells
from cellq_core.api.redaction import RedactCopy
from cellq_core.api.trash import Undelete
from cellq_core.errors import CellNotFound, EntryNotFound
from cellq_core.identity import cell_name
from cellq_worker.cell import check_file
from cellq_worker.protocol.tenure import Round
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.changes import Changes
from cellq_worker.storage.listings import Entry
from tests.unit.cell.harness import WORKSPACE
from tests.unit.cell.test_cell_trash import TRASH_MS, fill, indexes

TO_FORMAT_2 = "ALTER TABLE listed DROP COLUMN ttl_ms; PRAGMA user_version = 2;" + "".join(
    f"ALTER TABLE trash DROP COLUMN {name};"
    for name in ("cause", "ttl_ms", "kind", "forked_from", "ancestors", "is_latest")
)


def without_causes(outline):
    copies = tuple(replace(each, cause=None) for each in outline.description.trash)
    return replace(outline, description=replace(outline.description, trash=copies))


@pytest.mark.parametrize("format_", [2, 3])
def test_a_copy_with_no_stored_cause_gets_the_safest_that_fits(world, tmp_path, format_):
    described = {
        "deleted": Create(ttl_seconds=100),
        "owned": Create(caller_id="ada"),
        "ttl": Create(ttl_seconds=1),
        "unmoved ttl": Create(ttl_seconds=1),
        "idle": Create(idle_seconds=1),
        "unmoved idle": Create(idle_seconds=1),
        "store": Create(kind=KIND),
        "parent": Create(),
    }
    cells = {cell_id: world.cell(cell_id) for cell_id in (*described, "fork", "reused")}
    for cell_id, create in described.items():
        cells[cell_id].write(create)
    for cell_id in "fork", "reused":
        cells["parent"].fork(cells[cell_id])
    world.wait(2)
    for cell_id in "deleted", "owned", "store", "fork", "reused":
        cells[cell_id].write(Delete())
    for cell_id in "ttl", "idle":
        cells[cell_id].write(Expire())
    cells["reused"].append()
    entries = {
        cell_name(WORKSPACE, cell.id): (Entry(without_causes(cell.file.outline()), 1), None)
        for cell in cells.values()
    }
    with closing(Catalog(tmp_path / "catalog", 0)) as catalog:
        catalog.write(Round(1, 9, 9, {}), Changes(outlines=entries), 1)
    if format_ == 2:
        with closing(apsw.Connection(str(tmp_path / "catalog"))) as db:
            db.execute(TO_FORMAT_2)

    with closing(Catalog(tmp_path / "catalog", 0)) as catalog:

        def causes(kind="*", **wanted):
            request = ListCells(CellFilter(kind, **wanted), 100, order="deleted")
            page = json.loads(catalog.listings.trash_page(WORKSPACE, request, world.now_ms, TRASH_MS))
            return {cell["id"]: cell["cause"] for _, _, cell in page["cells"]}

        assert causes() == {
            **dict.fromkeys(("deleted", "store", "fork", "reused"), "deleted"),
            **{cell_id: cell_id.split()[-1] for cell_id in ("ttl", "idle", "unmoved ttl", "unmoved idle")},
            "owned": "caller",
        }
        assert set(causes(KIND)) == {"store"}
        assert set(causes(descends_from=["parent"])) == {"fork", "reused"}
        assert set(causes(descends_from=["parent"], is_latest=True)) == {"fork"}
        catalog.rewrite(tmp_path / "next")


def test_copies_that_are_deleted_in_one_millisecond_are_told_apart(cell, world):
    for text in "first", "second":
        cell.say(text)
        cell.write(Delete())
    cell.write(Undelete(TRASH_MS, world.now_ms))
    assert cell.events()[0]["payload"] == {"content": "first"}


def test_erasing_from_a_copy_leaves_no_byte_and_the_live_cell_as_it_was(cell, world):
    cell.write(WriteDocuments(put=[NewDocument([b"n"], b"k", b'{"v": "an item"}', caller_id="ada")]))
    cell.say("a secret")
    cell.write(Delete())
    deleted_ms = world.now_ms
    before, tables = fill(cell, "live"), indexes(cell)
    with pytest.raises(EntryNotFound):
        cell.write(RedactCopy(Redact([1, 2]), deleted_ms))
    with pytest.raises(CellNotFound):
        cell.write(RedactCopy(Redact([1]), deleted_ms + 1))
    assert cell.write(ForgetCaller("ada"))["store_items"] == 0
    for op, text in (
        (RedactCopy(Redact([1]), deleted_ms), b"a secret"),
        (ForgetCaller("ada", trashed_stores=True), b"an item"),
    ):
        assert text in cell.vacuumed().read_bytes()
        cell.write(op)
        assert text not in cell.vacuumed().read_bytes()
        assert cell.file.outline().header.erased_position == world.position
    assert (cell.export(), indexes(cell)) == (before, tables)
    assert check_file(cell.vacuumed(), WORKSPACE, cell.id) == world.position


def test_a_redaction_is_known_by_the_receipt_of_a_plain_one(cell):
    cell.say("hi")
    assert cell.write(Redact([1]), "key") == cell.write(RedactCopy(Redact([1])), "key")
