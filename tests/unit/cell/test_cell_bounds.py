"""Small commands that ask for much: their results, receipts and memory, and which of them leave the loop."""

import tracemalloc

import msgspec
import pytest

from cellq_core import limits
from cellq_core.api.branches import MakeCheckpoint, Point, Restore
from cellq_core.api.cells import Close, Create, Delete, Expire, Patch, Redact, Reopen
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.documents import (
    GetDocument,
    ListNamespaces,
    Name,
    NewDocument,
    ReadDocuments,
    SearchDocuments,
    WriteDocuments,
)
from cellq_core.api.events import Append, ReadContext, ReadEvents, ReadMessages
from cellq_core.api.kv import DeleteKv, ReadKv, SetKv
from cellq_core.api.records import (
    CollectRecords,
    Commit,
    DeleteRecords,
    Node,
    PutRecord,
    ReadRecords,
    RecordQuery,
)
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.json import jsontext
from cellq_worker.cell import Costly, content_digest
from tests.unit.cell.harness import World, event

MIB = 2**20
SECRET = "the vault code is 4711"


def text(size_bytes):
    return b'"%b"' % (b"x" * (size_bytes - 2))


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def file_bytes(cell):
    return cell.vacuumed().read_bytes()


@pytest.mark.parametrize("as_commit", [False, True])
def test_events_that_repeat_the_key_of_a_large_one_have_a_bounded_result(cell, as_commit):
    first = cell.append("large", text(MIB), key="k")
    events = [*[event("tiny", 0, key="k")] * 1000, event("new", 1)]
    op = Commit([Append([each]) for each in events]) if as_commit else Append(events, batch=True)
    applied, peak_bytes = with_peak(lambda: cell.apply(op, "once"))
    assert peak_bytes < 5 * limits.ECHO_BYTES
    result = jsontext.loads(applied.body)
    shown = [each["event"] for each in result["results"]] if as_commit else result["events"]
    assert shown[:1000] == [first] * 32 + [first | {"payload": {"omitted": True}}] * 968
    assert cell.events(since=1) == shown[1000:]
    assert cell.apply(op, "once").body == cell.raw(FindReceipt("once", op.fingerprint())) == applied.body


def test_a_full_batch_that_is_sent_again_with_its_keys_is_shown_whole(cell):
    events = [event("part", text(MIB), key=str(number)) for number in range(16)]
    assert cell.batch(events) == cell.batch(events)


def test_small_commands_do_not_copy_a_large_description_into_their_receipts(world, cell):
    cell.write(Create("n" * 60_000, text(MIB)))
    ops = [Close("success", "s" * 60_000), Reopen(), Patch(ttl_seconds=10**6)] * 10
    ops += [Patch("short", text(MIB + 1), None), Reopen(), Patch(metadata=b"{}")]
    answers = [cell.apply(op, f"key-{number}").body for number, op in enumerate(ops)]
    assert len(file_bytes(cell)) < 3 * MIB
    cell.reopen()
    assert [cell.apply(op, f"key-{number}").body for number, op in enumerate(ops)] == answers
    world.wait(limits.RECEIPT_MS / 1000 + 1)
    cell.append()
    assert len(file_bytes(cell)) < MIB / 8


def test_a_deleted_cell_keeps_nothing_that_its_receipts_quoted(cell):
    cell.write(Create(SECRET * 500, jsontext.dumps(SECRET * 500)))
    cell.write(Close("success", SECRET * 500), "close")
    cell.write(Delete())
    assert cell.write(Close("success", SECRET * 500), "close")["cell"]["metadata"] == {"redacted": True}
    cell.empty_trash()
    assert SECRET.encode() not in file_bytes(cell)


@pytest.mark.parametrize("padding", [0, 10_000])
@pytest.mark.parametrize("name", [b"derived", rb"d\u0065rived"])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_redaction_takes_derived_metadata_out_of_every_receipt(world, cell, name, padding, replaced):
    kept = {"kept": "x" * padding}
    metadata = b'{"%b":"%b",%b' % (name, SECRET.encode(), jsontext.dumps(kept)[1:])
    ops = [Create(metadata=metadata), Patch("n"), Close("success"), Reopen()]
    for number, op in enumerate(ops):
        assert cell.write(op, f"key-{number}")["cell"]["metadata"]["derived"] == SECRET
    cell.say(SECRET)
    child = cell.fork()
    if replaced:
        cell.write(Patch(metadata=b"{}"))
    for each in (cell, child):
        each.write(Redact([1]))
        assert SECRET.encode() not in file_bytes(each)
    assert [cell.write(op, f"key-{n}")["cell"]["metadata"] for n, op in enumerate(ops)] == [kept] * len(ops)


def test_the_receipt_of_a_refused_import_quotes_nothing_from_the_document(world, cell):
    cell.say("a")
    document, copy = cell.export(), world.cell()
    document["meta"]["outcome"] = SECRET
    with pytest.raises(InvalidRequest, match="outcome"):
        copy.load(document)
    assert SECRET.encode() not in file_bytes(copy)


def test_a_document_that_is_refreshed_many_times_is_written_twice_and_ends_as_if_each_had_been(world):
    names = [Name([b"n"], key) for key in (b"a", b"b", b"a", b"lasting", b"a", b"absent", b"b") * 30]
    at_once, singly, statements = world.cell(), world.cell(), []
    for cell in (at_once, singly):
        ttls = {b"a": 5000, b"b": 9000, b"lasting": None}
        cell.write(WriteDocuments(put=[NewDocument([b"n"], key, b"{}", [], ms) for key, ms in ttls.items()]))
    world.wait(1)
    at_once.file._db.exec_trace = lambda cursor, sql, values: statements.append(sql) or True
    at_once.write(WriteDocuments(refresh=names))
    assert sum(sql.startswith("UPDATE records") for sql in statements) == 4
    for name in names:
        singly.write(WriteDocuments(refresh=[name]))
    for part in ("records", "record_version"):
        assert at_once.export()[part] == singly.export()[part]


def test_collecting_holds_the_links_of_one_record_at_a_time(cell):
    for root in range(20):
        connections = [b"piece/%d/%d" % (root, number) for number in range(5000)]
        cell.write(Commit([PutRecord(b"root/%d" % root, msgspec.msgpack.encode(Node(b"", connections)))]))
    cell.write(Commit([PutRecord(b"piece/7/7", b""), PutRecord(b"piece/loose", b"")]))
    result, peak_bytes = with_peak(lambda: cell.write(Commit([CollectRecords(b"piece/")])))
    assert result["results"] == [{"deleted": 1}]
    assert peak_bytes < 2 * MIB


def test_ranking_holds_the_vectors_of_few_documents_at_a_time(cell):
    vector = b"\0\0\x80\x3f" * 1024
    for number in range(30):
        cell.write(WriteDocuments(put=[NewDocument([b"n"], b"%d" % number, b"{}", [vector] * 256)]))
    search = ReadDocuments([SearchDocuments(vector=vector, limit=100)])
    assert len(cell.read(search)["results"][0]["documents"]) == 30
    assert with_peak(lambda: cell.read(search))[1] < 16 * MIB


@pytest.mark.parametrize(
    "op",
    [
        ReadRecords([], [b""] * (limits.REQUEST_ITEMS + 1)),
        ReadRecords([RecordQuery(key=b"k", lineage=[""] * 1001)] * 1000),
        ReadDocuments([ListNamespaces([[]] * 1001)]),
        ReadDocuments([ListNamespaces([[b"*"]] * 1000)] * 1000),
        ReadDocuments([SearchDocuments(filter=b'{"a":%b}' % text(MIB))]),
        WriteDocuments(refresh=[Name([b"n"] * 101, b"")] * 10_000),
        WriteDocuments(put=[NewDocument([b"n"], b"", b"{}", [b"1234"] * limits.REQUEST_ITEMS)]),
    ],
    ids=lambda op: type(op).__name__,
)
def test_lists_that_would_take_many_times_their_bytes_are_refused(op):
    with pytest.raises(TooLarge):
        op.check()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A cell with something large or numerous of every kind."""
    world = World(tmp_path_factory.mktemp("large"))
    cell = world.cell()
    cell.write(Create(ttl_seconds=60))
    cell.append("user_message", b'{"other":%b}' % text(5 * MIB), key="large")
    for keys in ([f"{half}{number}" for number in range(5000)] for half in "ab"):
        cell.write(Commit([op for key in keys for op in (SetKv(key, b"1"), DeleteKv(key))]))
    cell.write(Commit([PutRecord(b"many/%d" % number, b"") for number in range(10_000)]))
    cell.write(Commit([PutRecord(b"large", bytes(5 * MIB))]))
    cell.write(WriteDocuments(put=[NewDocument([b"n"], b"large", b'{"a":%b}' % text(3 * MIB), [], 10**6)]))
    cell.say("the last")
    yield cell
    world.close()


@pytest.mark.parametrize(
    "op",
    [
        Delete(),
        Redact([1]),
        Restore(Point(1)),
        Restore(Point(event_id="unknown")),
        Append([event("t", 0)], parent_sequence=1),
        Append([event("t", 0, key="large")]),
        Append([event("t", 0)] * 10_000, batch=True),
        Commit([SetKv("before", b"1"), PutRecord(b"large", b"")]),
        Commit([Append([event("before", 0)]), DeleteRecords(prefix=b"many/")]),
        Commit([CollectRecords(b"many/")]),
        WriteDocuments(refresh=[Name([b"n"], b"large")]),
    ],
    ids=lambda op: type(op).__name__,
)
def test_a_quick_try_of_long_work_gives_up_and_changes_nothing(large, op):
    large.file.commit()
    before = content_digest(large.path), large.file.position, large.file.outline()
    with pytest.raises(Costly):
        large.file.apply(large.world.position + 1, "key", b"", op, quick=True)
    assert not large.file._db.in_transaction
    assert (content_digest(large.path), large.file.position, large.file.outline()) == before


def test_a_quick_try_that_gives_up_keeps_the_uncommitted_commands_before_it(large):
    large.set("uncommitted", 1)
    for ms, op in ((0, Commit([SetKv("undone", b"1"), CollectRecords(b"many/")])), (61_000, Expire())):
        with pytest.raises(Costly):
            large.file.apply(large.world.position + 1 + (ms << 20), "key", b"", op, quick=True)
    large.reopen()
    assert large.file.position == large.world.position
    assert {"uncommitted", "undone"} & large.kv().keys() == {"uncommitted"}


@pytest.mark.parametrize(
    "op",
    [
        ReadKv(),
        ReadMessages(),
        ReadContext(),
        ReadRecords([RecordQuery(key=b"large", values=False, follow=True)]),
        ReadRecords([RecordQuery(prefix=b"many/", join=b"none")]),
        ReadDocuments([GetDocument([b"n"], b"large")] * 2),
    ],
    ids=lambda op: type(op).__name__,
)
def test_a_quick_try_of_a_read_that_passes_over_much_gives_up(large, op):
    with pytest.raises(Costly):
        list(large.file.read(op, large.world.now_ms, quick=True))


def test_everyday_commands_stay_quick_in_a_large_cell(large):
    costly = large.costly
    large.say(*["hello"] * 100)
    large.append(key="new", parent_sequence=large.meta()["event_sequence"] - 1)
    large.write(MakeCheckpoint())
    large.write(Commit([PutRecord(b"a", b"1"), SetKv("k", b"1"), DeleteRecords(key=b"a"), Patch("n")]))
    large.write(WriteDocuments(put=[NewDocument([b"n"], b"small", b"{}")]))
    large.write(Close("success"))
    large.write(Reopen())
    assert large.costly == costly
    assert list(large.file.read(ReadEvents(limit=50, descending=True), large.world.now_ms, quick=True))
