"""The change feed, listings by activity, and a cell's file, for both clients over both transports."""

import asyncio
import random
import sqlite3
import threading
from contextlib import closing, suppress

import pytest

import cellq
from cellq import AsyncClient, Client, InvalidRequest


def catch_up(client, cursor, known, **options):
    while page := client.changes(cursor, **options):
        assert len(page) <= options.get("limit", 100)
        for change in page:
            assert change.deleted == (change.cell is None)
            known.pop(change.cell_id, None) if change.deleted else known.update({change.cell_id: change.cell})
        cursor = page.cursor
    return page.cursor


def test_a_reader_of_small_pages_ends_with_every_cell_as_it_is(client, name):
    chance, known, cursor = random.Random(1), {}, None
    moves = [
        *[lambda cell: cell.append("note", 1)] * 3,
        lambda cell: client.create(cell.id, kind="job"),
        lambda cell: cell.close("success"),
        lambda cell: cell.redact([1]),
        lambda cell: cell.delete(),
    ]
    for step in range(150):
        with suppress(cellq.Refused):
            chance.choice(moves)(client.cell(f"{name}/{chance.randrange(25)}"))
        if step % 30 == 29:
            cursor = catch_up(client, cursor, known, id_prefix=name, limit=chance.choice([1, 3, 100]))
            assert known == {info.id: info for info in client.list_cells(kind="*", id_prefix=name)}
    assert known


def test_a_change_comes_once_and_only_what_fits_or_is_deleted(client, name):
    def since(cursor, **filters):
        return [
            (c.cell_id.removeprefix(name), c.deleted)
            for c in client.changes(cursor, id_prefix=name, **filters)
        ]

    old, done, busy = (client.create(name + end) for end in "odb")
    start = client.changes("now", id_prefix=name)
    assert start == []
    for _ in range(3):
        busy.append("note", 1)
    done.close("failure")
    old.delete()
    with pytest.raises(cellq.CellNotFound):
        client.cell(name + "never").close("success")
    assert sorted(since(start.cursor)) == [("b", False), ("d", False), ("o", True)]
    assert sorted(since(start.cursor, outcome="failure")) == [("d", False), ("o", True)]
    assert sorted(since(None)) == [("b", False), ("d", False)]
    cursor = client.changes(start.cursor, id_prefix=name).cursor
    busy.evict()
    assert len(busy.events()) == 3
    assert since(cursor) == []


def test_a_bad_request_for_changes_names_its_cause(client, stack):
    with Client(stack.redis_url, workspace="another") as other:
        foreign = other.changes().cursor
    for cursor in ("x", "é", "kZQBAQH_", foreign, foreign[:-9]):
        with pytest.raises(InvalidRequest, match="cursor is not one"):
            client.changes(cursor)
    for options in ({"limit": 0}, {"limit": 1001}, {"wait_seconds": 61}, {"wait_seconds": float("nan")}):
        with pytest.raises(InvalidRequest, match=next(iter(options))):
            client.changes(**options)


def test_a_feed_waits_resumes_and_ends_with_its_client(url, name):
    with Client(url) as client:
        feed = client.feed("now", id_prefix=name)
        assert client.changes(feed.cursor, wait_seconds=0.3, id_prefix=name) == []
        (timer := threading.Timer(0.3, client.create, [name + "a"])).start()
        assert next(feed).cell_id == name + "a"
        timer.join()
        for end in "bc":
            client.create(name + end)
        first, midway = next(feed).cell_id, feed.cursor
    assert [first, *(change.cell_id for change in feed)] in (
        [name + "b", name + "c"],
        [name + "c", name + "b"],
    )

    async def resume(cursor):
        async with AsyncClient(url) as client:
            return [c.cell_id async for c in await client.feed(cursor, follow=False, id_prefix=name)]

    assert sorted(asyncio.run(resume(midway))) == [name + "b", name + "c"]
    assert asyncio.run(resume(feed.cursor)) == []


def test_a_listing_goes_by_last_activity(client, name):
    cells, times = [client.create(f"{name}/{n}") for n in range(5)], []
    for number in (3, 0, 4):
        latest = max(info.updated_at for info in client.list_cells(id_prefix=name))
        while (time := cells[number].append("note", 1).created_at) == latest:
            pass
        times.append(time)
    first = client.list_cells(id_prefix=name, order="updated", limit=2)
    rest = client.list_cells(id_prefix=name, order="updated", cursor=first.next_cursor)
    assert ([info.id[-1] for info in first + rest][:3], len(rest)) == (["4", "0", "3"], 3)
    assert {info.id[-1] for info in client.list_cells(id_prefix=name, updated_since=times[1])} == {"0", "4"}
    with pytest.raises(InvalidRequest, match="in this order"):
        client.list_cells(id_prefix=name, cursor=first.next_cursor)


def test_a_cells_file_has_its_events_and_no_erased_byte_or_receipt(cell, tmp_path):
    cell.append_batch(
        [cellq.NewEvent("note", "the secret " * 999), cellq.NewEvent("note", {"n": "x" * 2**21})]
    )
    cell.redact([1], idempotency_key="a-callers-key")
    path = tmp_path / "cell.db"
    assert cell.export_to(path, format="sqlite") == path.stat().st_size
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert db.execute("SELECT length(payload) FROM events").fetchall() == [(17,), (2**21 + 8,)]
    assert [text for text in (b"secret", b"callers-key") if text in path.read_bytes()] == []
