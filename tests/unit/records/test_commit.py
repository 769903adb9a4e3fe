"""Records, `commit` and `read`, on a cell's file alone."""

from base64 import b64decode

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cellq import ops
from cellq_core import limits
from cellq_core.api.branches import Fork, Point, ReadForkSeed, Restore
from cellq_core.api.cells import Close, Create, Delete, GetCell
from cellq_core.api.events import ReadEvents
from cellq_core.api.kv import ReadKv
from cellq_core.api.records import CommitOps, Node, ReadRecords, RecordQuery
from cellq_core.errors import (
    CellClosed,
    CellNotFound,
    InvalidRequest,
    KeyNotFound,
    SequenceConflict,
    TooLarge,
    VersionConflict,
)
from tests.unit.cell.harness import FOREVER

put, delete = ops.put_record, ops.delete_records


def commit(cell, *changes, key=None, **options):
    return cell.write(CommitOps(list(changes), **options).command(), key)


def node(key, *connections, parent=None, **named):
    return put(key, msgspec.msgpack.encode(Node(b"data", list(connections), named, parent)), linked=True)


def keys_of(records):
    return [b64decode(record["key"]) for record in records]


def find(cell, known=(), **query):
    result = cell.read(ReadRecords([RecordQuery(**query)], list(known)))
    return keys_of(result["results"][0]["records"]), set(keys_of(result["linked"]))


def stored(cell):
    records = cell.read(ReadRecords([RecordQuery(prefix=b"")]))["results"][0]["records"]
    return {b64decode(record["key"]): b64decode(record["value"]) for record in records}


def test_a_commit_applies_every_kind_of_op_and_answers_each(cell):
    done = commit(
        cell,
        ops.append("note", {"n": 1}),
        ops.set("k", 2),
        put(b"r", b"\0\xff"),
        ops.update(name="named"),
        delete(key=b"none"),
        create=ops.create(kind="job"),
    )
    event, kv, record, patch, deletion = done["results"]
    assert (event["event"]["sequence"], kv["version"], record["version"]) == (1, 1, 1)
    assert (patch, deletion, done["event_sequence"]) == ({"status": "ok"}, {"deleted": 0}, 1)
    about = cell.read(GetCell())["cell"]
    assert (about["name"], about["kind"], stored(cell)) == ("named", "job", {b"r": b"\0\xff"})


def test_a_refused_commit_changes_nothing_and_names_its_op(cell):
    commit(cell, put(b"r", b"old"))
    before = cell.read(GetCell()), cell.file.outline().header.erased_position
    changes = ops.append("note", 1), ops.set("k", 2), delete(prefix=b""), put(b"x", b"", expected_version=7)
    applied = cell.apply(CommitOps(list(changes)).command())
    assert (applied.code, list(applied.events)) == ("version_conflict", [])
    assert b"ops[3]" in applied.body
    assert (cell.read(GetCell()), cell.file.outline().header.erased_position) == before
    assert (cell.read(ReadEvents())["events"], cell.read(ReadKv())["kv"]) == ([], {})
    assert stored(cell) == {b"r": b"old"}


def test_only_a_write_creates_a_missing_cell(cell):
    commit(cell, delete(prefix=b""), ops.collect_records(b"p"))
    with pytest.raises(VersionConflict):
        commit(cell, put(b"a", b""), put(b"b", b"", expected_version=5))
    with pytest.raises(CellNotFound):
        stored(cell)


def test_conditions_on_versions_which_never_come_again(cell):
    assert commit(cell, put(b"r", b"1", expected_version=0))["results"] == [{"version": 1}]
    assert commit(cell, put(b"r", b"2", if_absent=True))["results"] == [{"version": 1}]
    for change in (put(b"r", b"2", expected_version=0), delete(key=b"r", expected_version=2)):
        with pytest.raises(VersionConflict, match="at version 1"):
            commit(cell, change)
    assert stored(cell) == {b"r": b"1"}
    assert commit(cell, delete(key=b"r", expected_version=1), put(b"r", b"3"))["results"][1] == {"version": 2}


def test_an_event_id_tells_a_reused_cell_from_the_old_one(cell):
    old = cell.append()
    cell.write(Delete())
    new = cell.append()
    with pytest.raises(SequenceConflict):
        commit(cell, put(b"r", b""), expected_sequence=1, expected_event_id=old["id"])
    with pytest.raises(SequenceConflict):
        commit(cell, put(b"r", b""), expected_sequence=0)
    commit(cell, put(b"r", b""), expected_sequence=1, expected_event_id=new["id"])


def test_a_repeat_says_how_many_records_the_first_deleted(cell):
    commit(cell, put(b"a1", b""), put(b"a2", b""))
    changes = delete(prefix=b"a"), delete(key=b"none"), put(b"a3", b"")
    for _ in range(2):
        assert commit(cell, *changes, key="once")["results"] == [
            {"deleted": 2},
            {"deleted": 0},
            {"version": 3},
        ]


def test_a_repeat_gets_the_first_result_from_a_receipt_without_values(cell):
    changes = put(b"r", b"SECRET"), ops.append("a", "SECRET"), ops.update(name="SECRET"), ops.append("b", 2)
    first = commit(cell, *changes, key="once")
    assert commit(cell, *changes, key="once") == first
    assert len(cell.read(ReadEvents())["events"]) == 2
    cell.write(Delete())
    assert commit(cell, *changes, key="once") == first
    cell.empty_trash()
    assert b"SECRET" not in cell.vacuumed().read_bytes()


def test_deletions_ask_for_erasure_and_ordinary_puts_do_not(cell):
    def erases(change):
        commit(cell, change)
        return cell.file.outline().header.erased_position == cell.file.position

    assert not any(map(erases, [put(b"r", b"1", erase=True), put(b"r", b"2"), delete(key=b"none")]))
    assert all(map(erases, [put(b"r", b"3", erase=True), delete(key=b"r")]))


def test_a_closed_cell_takes_deletions_but_no_puts(cell):
    commit(cell, put(b"r", b""))
    cell.write(Close("success"))
    with pytest.raises(CellClosed):
        commit(cell, put(b"s", b""))
    assert commit(cell, delete(key=b"r"))["results"] == [{"deleted": 1}]


def test_a_fork_copies_records_and_a_restore_leaves_them(world, cell):
    cell.append()
    commit(cell, put(b"r", b"1"))
    cell.write(Restore(Point(0)))
    child = world.cell()
    child.write(Fork(cell.id, Point(), seed=FOREVER), seed=cell.raw(ReadForkSeed(Point(), target=child.id)))
    assert commit(child, put(b"s", b"2"))["results"] == [{"version": 2}]
    assert (stored(cell), stored(child)) == ({b"r": b"1"}, {b"r": b"1", b"s": b"2"})


def test_records_count_towards_the_cells_limit(cell, monkeypatch):
    monkeypatch.setattr(limits, "CELL_BYTES", 1000)
    commit(cell, put(b"a", bytes(800)))
    with pytest.raises(TooLarge):
        commit(cell, put(b"b", bytes(800)))
    commit(cell, delete(key=b"a"), put(b"b", bytes(800)))


def test_repeated_queries_cannot_fill_the_workers_disk(cell, monkeypatch):
    monkeypatch.setattr(limits, "REQUEST_BYTES", 1000)
    commit(cell, put(b"a", bytes(10_000)))
    assert len(cell.read(ReadRecords([RecordQuery(key=b"a")] * 2))["results"]) == 2
    with pytest.raises(TooLarge):
        cell.read(ReadRecords([RecordQuery(key=b"a")] * 1000))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            b'{"a":1.0,"derived":{"text":"x"},"b":{"derived":"\\udc88"}}',
            b'{"a":1.0,"b":{"derived":"\\udc88"}}',
        ),
        (b'{"\\udc88":1e999, "derived":1}', b'{"\\udc88":1e999}'),
        (b'{"derived":1}', b"{}"),
        (b'["derived"]', b'["derived"]'),
    ],
)
def test_a_redaction_drops_what_the_metadata_derived_from_events(cell, before, after):
    commit(cell, ops.append("note", "x"), create=Create(metadata=before))
    commit(cell, ops.redact([1]))
    assert b'"metadata":%b,' % after in cell.raw(GetCell())


def test_links_must_lead_somewhere(cell):
    with pytest.raises(KeyNotFound, match="links"):
        commit(cell, node(b"a", name=b"none"))
    for junk in (b"", b"\xc1", b"\x91" * 100_000, b"\x95\xc4\x00\x90\x80\xc0" + b"\x91" * 100_000):
        with pytest.raises(InvalidRequest, match="msgpack"):
            commit(cell, put(b"a", junk, linked=True))
        commit(cell, put(b"junk", junk), ops.collect_records(b"p"))
        assert find(cell, key=b"junk", follow=True, lineage=["x"]) == ([b"junk"], set())


def test_a_read_brings_what_is_linked_but_not_what_is_known(cell):
    commit(cell, put(b"p1", b""), put(b"p2", b""), put(b"p9", b""), node(b"p3", b"p1"), node(b"c1", b"p3"))
    commit(cell, node(b"wc1/task", value=b"p2"), node(b"wc2/task", value=b"p9"))
    query = {"prefix": b"c", "join": b"w", "follow": True}
    assert find(cell, **query) == ([b"c1", b"wc1/task"], {b"p1", b"p2", b"p3"})
    assert find(cell, known=[b"p3"], **query)[1] == {b"p2"}


def test_a_lineage_stops_where_each_name_was_found(cell):
    commit(cell, *(put(b"p%d" % n, b"") for n in range(6)))
    commit(cell, node(b"c0", a=b"p0"), node(b"c1", parent=b"c0", a=b"p1", other=b"p5"))
    commit(cell, node(b"c2", parent=b"c1", b=b"p2"), node(b"c3", parent=b"c2", a=b"p5"))
    commit(cell, node(b"wc1/a", a=b"p3"), node(b"wc1/b", b=b"p4"), node(b"wc3/a", a=b"p5"))
    found = find(cell, key=b"c3", join=b"w", follow=True, lineage=["a", "b"])
    assert found == ([b"c3", b"c2", b"c1", b"wc1/a"], {b"p1", b"p2", b"p3"})


def test_cycles_end(cell):
    commit(cell, node(b"a", parent=b"b"), node(b"b", b"a", parent=b"a"), node(b"a", b"b", parent=b"b"))
    assert find(cell, key=b"a", follow=True)[1] == {b"a", b"b"}
    assert find(cell, key=b"a", lineage=["x"])[0] == [b"a", b"b"]


def test_collecting_frees_what_nothing_leads_to(cell):
    commit(cell, put(b"p1", b""), put(b"p2", b""), put(b"p5", b""), node(b"p3", b"p1"), node(b"p4", b"p2"))
    commit(cell, node(b"a", b"p3"), node(b"z", name=b"p5"))
    assert commit(cell, ops.collect_records(b"p"))["results"] == [{"deleted": 2}]
    assert set(stored(cell)) == {b"a", b"p1", b"p3", b"p5", b"z"}


@pytest.mark.parametrize(
    "change",
    [
        delete(),
        delete(key=b"a", prefix=b"a"),
        delete(prefix=b"a", expected_version=1),
        put(bytes(5000), b""),
        put(b"a", b"", expected_version=2**63),
        ops.collect_records(b""),
    ],
)
def test_an_op_that_could_never_apply_is_not_sent(change):
    with pytest.raises(InvalidRequest):
        CommitOps([change]).check()


KEYS = st.lists(st.sampled_from(b"\0a\xfe\xff"), max_size=3).map(bytes)
RANGES = st.fixed_dictionaries({"prefix": KEYS}, optional={"start": KEYS, "end": KEYS})


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(KEYS, st.binary(max_size=3)), max_size=20), RANGES, st.booleans(), st.integers(0, 5)
)
def test_ranges_and_sizes_agree_with_a_dict(world, puts, bounds, descending, limit):
    cell, model = world.cell(), dict(puts)
    commit(cell, *(put(*pair) for pair in puts), create=ops.create())
    inside = [
        key
        for key in sorted(model, reverse=descending)
        if key.startswith(bounds["prefix"])
        and bounds.get("start", b"") <= key < bounds.get("end", b"\xff" * 4)
    ]
    (page,) = cell.read(ReadRecords([RecordQuery(**bounds, descending=descending, limit=limit)]))["results"]
    assert (keys_of(page["records"]), page["has_more"]) == (inside[:limit], len(inside) > limit)
    assert commit(cell, delete(**bounds))["results"] == [{"deleted": len(inside)}]
    left = {key: value for key, value in model.items() if key not in inside}
    assert stored(cell) == left
    assert cell.read(GetCell())["cell"]["size_bytes"] == sum(100 + len(k + v) for k, v in left.items())
