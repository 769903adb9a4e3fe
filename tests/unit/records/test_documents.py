"""Documents, on a cell's file alone and by the log's clock."""

import struct
from base64 import b64decode

import msgspec
import pytest

from cellq import ops
from cellq_core.api.cells import GetCell
from cellq_core.api.documents import (
    ExpireDocuments,
    GetDocument,
    ListNamespaces,
    Name,
    NewDocument,
    ReadDocuments,
    SearchDocuments,
    WriteDocuments,
)
from cellq_core.api.records import Commit, PutRecord, ReadRecords, RecordQuery
from cellq_core.errors import InvalidRequest
from cellq_worker.cell.handlers.documents import layout


def put(cell, key, value=b"{}", namespace=(b"n",), **fields):
    cell.write(WriteDocuments(put=[NewDocument(list(namespace), key, value, **fields)]))


def ask(cell, query):
    return cell.read(ReadDocuments([query]))["results"][0]


def keys(cell, **search):
    return [b64decode(each["key"]) for each in ask(cell, SearchDocuments(**search))["documents"]]


def vector(*numbers):
    return struct.pack(f"<{len(numbers)}f", *numbers)


def test_a_ttl_runs_from_the_last_write_or_refresh(world, cell):
    for key in (b"left", b"refreshed", b"made to last"):
        put(cell, key, ttl_ms=10_000)
    world.wait(6)
    cell.write(WriteDocuments(refresh=[Name([b"n"], b"refreshed")]))
    put(cell, b"made to last")
    world.wait(6)
    cell.write(WriteDocuments(refresh=[Name([b"n"], b"left")]))
    assert keys(cell) == [b"made to last", b"refreshed"]
    assert ask(cell, GetDocument([b"n"], b"left")) == {"documents": []}
    world.wait(6)
    assert keys(cell) == [b"made to last"]


def test_the_chore_erases_what_has_expired_and_then_rests(world, cell):
    many = [NewDocument([b"n"], b"%d" % n, b'{"a":"SECRET"}', [vector(1)], 5000) for n in range(250)]
    cell.write(WriteDocuments(put=many))
    assert cell.file.outline().chores == {"expire_documents": world.now_ms + 5000}
    assert (cell.write(ExpireDocuments()), cell.file.outline().header.erased_position) == (
        {"has_more": False},
        0,
    )
    world.wait(5)
    assert ask(cell, ListNamespaces()) == {"namespaces": []}
    assert [cell.write(ExpireDocuments())["has_more"] for _ in range(2)] == [True, False]
    outline = cell.file.outline()
    assert (outline.chores, outline.header.erased_position) == ({}, world.position)
    assert cell.read(GetCell())["cell"]["size_bytes"] == 0
    assert b"SECRET" not in cell.vacuumed().read_bytes()


def test_writing_and_refreshing_ask_for_no_erasure(cell):
    put(cell, b"a", vectors=[vector(1)], ttl_ms=1000)
    cell.write(WriteDocuments(refresh=[Name([b"n"], b"a")]))
    put(cell, b"a")
    assert cell.file.outline().header.erased_position == 0


def test_odd_vectors_rank_without_failing(cell):
    put(cell, b"none")
    put(cell, b"other size", vectors=[vector(1, 0, 0)])
    put(cell, b"opposite", vectors=[vector(-1, 0)])
    put(cell, b"no direction", vectors=[vector(0, 0), vector(float("nan"), 1), vector(float("inf"), 1)])
    put(cell, b"best of two", vectors=[vector(0, 1), vector(3e38, 0)])
    assert keys(cell, vector=vector(1, 0)) == [
        b"best of two",
        b"no direction",
        b"opposite",
        b"other size",
        b"none",
    ]


@pytest.mark.parametrize(
    ("wanted", "found"),
    [
        (b'{"a":{"$gt":1}}', [b"huge"]),
        (b'{"a":{"$gte":"2030-01-01"}}', [b"date"]),
        (b'{"a":{"$lt":[]}}', []),
        (b'{"a":null}', [b"missing"]),
    ],
)
def test_a_value_that_has_no_order_passes_no_ordering(cell, wanted, found):
    put(cell, b"huge", b'{"a":1e999}')
    put(cell, b"date", b'{"a":"2031-05-01"}')
    put(cell, b"missing")
    put(cell, b"list", b'{"a":[1]}')
    assert keys(cell, filter=wanted) == found


def test_a_long_search_leaves_the_shard_loop(cell):
    put(cell, b"small")
    assert not cell.file.is_slow(ReadDocuments([SearchDocuments()]))
    cell.write(WriteDocuments(put=[NewDocument([b"n"], b"%d" % n, b"{}") for n in range(1000)]))
    assert cell.file.is_slow(ReadDocuments([SearchDocuments()]))
    assert not cell.file.is_slow(ReadDocuments([GetDocument([b"n"], b"small")]))


@pytest.mark.parametrize("junk", [b"", b"\xc1", b"\x96\x01\xff\xff\xc0\xc0\xc4\x00"])
def test_records_overwritten_by_a_commit_do_not_stop_the_cell(world, cell, junk):
    put(cell, b"a", vectors=[vector(1)], ttl_ms=1)
    (page,) = cell.read(ReadRecords([RecordQuery(prefix=b"")]))["results"]
    taken = [b64decode(record["key"]) for record in page["records"]]
    cell.write(Commit([ops.put_record(key, junk) for key in (*taken, b"\xffx", b"\xffn", b"\xffo\0")]))
    assert keys(cell, vector=vector(1)) == []
    world.wait(1)
    cell.write(ExpireDocuments())
    assert cell.file.outline().chores == {}
    put(cell, b"a")
    assert set(keys(cell)) == {b"a"}


@pytest.mark.parametrize(
    "query",
    [
        SearchDocuments([b""]),
        SearchDocuments([b"a\0"]),
        SearchDocuments(filter=b"[]"),
        SearchDocuments(filter=b'{"a":[{"$in":[1]}]}'),
        SearchDocuments(vector=b"abc"),
        SearchDocuments(limit=-1),
        GetDocument([b"n"], bytes(5000)),
    ],
)
def test_a_query_that_could_never_be_answered_is_not_sent(query):
    with pytest.raises(InvalidRequest):
        ReadDocuments([query]).check()


def test_documents_of_format_1_are_ordered_by_their_last_put_too(world, cell):
    """There the order's key has only the ordinal of the first put."""
    for ordinal, (key, updated_ms) in enumerate([(b"edited", 30), (b"first", 10), (b"second", 20)]):
        name, stored = (
            layout.name_of([b"n"], key),
            layout.Stored(ordinal, ordinal, updated_ms, None, None, b"{}"),
        )
        rows = {
            layout.DOCUMENT + name: msgspec.msgpack.encode(stored),
            layout.ORDER + b"n\0\0" + ordinal.to_bytes(8): name,
            layout.NAMESPACE + b"n\0": b"",
        }
        cell.write(Commit([PutRecord(*row) for row in rows.items()]))
    assert keys(cell) == [b"edited", b"second", b"first"]
    put(cell, b"first")
    cell.write(WriteDocuments(delete=[Name([b"n"], b"second")]))
    assert keys(cell) == [b"first", b"edited"]
