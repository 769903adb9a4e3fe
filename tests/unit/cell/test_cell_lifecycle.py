"""Creating, closing, expiring, deleting and redacting, and what each leaves in the file."""

import json

import pytest

from cellq_core.api.branches import MakeCheckpoint, Point, ReadBranches, ReadCheckpoints, Restore
from cellq_core.api.cells import Close, Create, Delete, Expire, GetCell, Patch, Redact, Reopen
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.events import Append, ReadContext, ReadEvents, ReadMessages
from cellq_core.api.kv import DeleteKv, GetKv, ReadKv, SetKv
from cellq_core.api.streams import ReadStream
from cellq_core.api.transfer import Export
from cellq_core.errors import CellClosed, CellExists, CellNotFound, EntryNotFound, KeyNotFound
from cellq_worker.cell import read_missing
from tests.unit.cell.harness import WORKSPACE, event

MARKER = "c0ffee5ecret"
SECRET = json.dumps({"content": f"{MARKER} " * 2000}).encode()
REDACTED = {"redacted": True}
READS = [
    GetCell(),
    ReadEvents(),
    ReadMessages(),
    ReadContext(),
    ReadKv(),
    GetKv("k"),
    ReadCheckpoints(),
    ReadBranches(),
    Export(),
]


def test_a_new_cell_has_its_defaults_and_cannot_be_created_twice(cell):
    assert cell.write(Create())["cell"] == {
        "id": "agent",
        "name": "agent",
        "status": "active",
        "event_sequence": 0,
        "created_at": "2027-01-15T08:00:00.000Z",
        "updated_at": "2027-01-15T08:00:00.000Z",
        "metadata": {},
        "kind": "session",
        "caller_id": None,
        "outcome": "open",
        "summary": None,
        "ended_at": None,
        "expires_at": None,
        "idle_seconds": None,
        "compaction_boundary": None,
        "forked_from": None,
        "size_bytes": 0,
    }
    with pytest.raises(CellExists):
        cell.write(Create())


@pytest.mark.parametrize("op", READS, ids=lambda op: type(op).__name__)
def test_a_missing_cell_cannot_be_read(cell, op):
    with pytest.raises(CellNotFound):
        cell.read(op)
    with pytest.raises(CellNotFound):
        read_missing(WORKSPACE, "agent", op)


def test_a_stream_and_a_receipt_can_be_asked_of_a_cell_with_no_file():
    page = json.loads(read_missing(WORKSPACE, "agent", ReadStream(0)))
    assert page == {"incarnation": 0, "event_sequence": 0, "events": []}
    assert read_missing(WORKSPACE, "agent", FindReceipt("key", b"")) == b""


def test_only_appends_and_kv_writes_create_a_cell(cell):
    for op in (
        Patch(),
        Close("success"),
        Reopen(),
        Delete(),
        MakeCheckpoint(),
        Restore(Point(0)),
        Redact([1]),
    ):
        with pytest.raises(CellNotFound):
            cell.write(op)
    assert cell.file.outline().shown() == b""
    cell.set("k", 1)
    assert json.loads(cell.file.outline().shown()) == cell.meta()


def test_a_patch_changes_only_what_it_names(world, cell):
    before = cell.write(Create("old", b'{"a":1,"b":2}', ttl_seconds=60))["cell"]
    world.wait(5)
    changed = {"metadata": {"c": 3}, "summary": "s", "updated_at": "2027-01-15T08:00:05.000Z"}
    assert cell.write(Patch(metadata=b'{"c":3}', summary="s"))["cell"] == before | changed
    assert cell.write(Patch(ttl_seconds=10))["cell"]["expires_at"] == "2027-01-15T08:00:15.000Z"
    cell.write(Patch(name="new", summary=None, ttl_seconds=None))
    cell.reopen()
    assert cell.meta() == before | changed | {"name": "new", "summary": None, "expires_at": None}


def test_a_closed_cell_refuses_to_change_its_history_until_reopened(world, cell):
    cell.say("a")
    cell.set("k", 1)
    closed = cell.write(Close("failure", "why"))["cell"]
    assert (closed["status"], closed["outcome"], closed["summary"]) == ("terminated", "failure", "why")
    for op in (Append([event("a", 1)]), SetKv("k", b"2"), DeleteKv("k"), Restore(Point(0)), Close("success")):
        with pytest.raises(CellClosed):
            cell.write(op)
    world.wait(1)
    for op in (Redact([1]), Patch(name="n"), Close("failure")):
        cell.write(op)
    assert (cell.meta()["ended_at"], cell.meta()["summary"]) == (closed["updated_at"], "why")
    opened = cell.write(Reopen())["cell"]
    assert (opened["status"], opened["outcome"], opened["ended_at"]) == ("active", "open", None)
    assert cell.append()["sequence"] == 2


def test_a_cell_created_after_a_delete_is_a_new_incarnation(cell):
    first = cell.apply(Append([event("a", 1, key="k")])).incarnation
    cell.set("k", 1)
    cell.write(Close("success"))
    assert cell.apply(Delete()).incarnation == cell.read(ReadStream(0))["incarnation"] == 0
    assert cell.apply(Append([event("b", 2, key="k")])).incarnation > first
    assert ([(e["sequence"], e["payload"]) for e in cell.events()], cell.kv()) == ([(1, 2)], {})


def test_a_cell_is_gone_the_moment_it_expires(world, cell):
    cell.write(Create(ttl_seconds=10))
    cell.say("old")
    assert cell.file.outline().chores == {"expire": world.now_ms + 10_000}
    world.wait(9.999)
    cell.write(Expire())
    assert cell.sequences() == [1]
    world.wait(0.001)
    with pytest.raises(CellNotFound):
        cell.meta()
    assert cell.read(ReadStream(0))["incarnation"] == 0
    assert cell.append()["sequence"] == 1
    assert cell.file.outline().chores == {"purge": world.now_ms}
    cell.empty_trash()
    outline = cell.file.outline()
    assert outline.header.erased_position == world.position
    assert (outline.description.expires_ms, outline.chores) == (None, {})


def test_a_redaction_reaches_every_branch_and_version_and_no_byte_is_left(world, cell):
    append = Append([event("user_message", SECRET)])
    cell.write(append, "append")
    cell.write(SetKv("k", SECRET))
    early = cell.write(MakeCheckpoint())["checkpoint"]["id"]
    cell.write(DeleteKv("k"))
    cell.append("note", f"short {MARKER}")
    cell.append("note", "kept", parent_sequence=1)
    cell.write(SetKv("k", SECRET))
    cell.set("other", "kept")
    assert MARKER.encode() in cell.vacuumed().read_bytes()

    cell.write(Redact([1, 2], ["k"]))
    erased_position = world.position
    assert MARKER.encode() not in cell.vacuumed().read_bytes()
    assert [found["payload"] for found in cell.events(all_branches=True)] == [REDACTED, REDACTED, "kept"]
    assert cell.kv() == {"k": REDACTED, "other": "kept"}
    assert (cell.fork(checkpoint_id=early).kv(), cell.fork(sequence=2).kv()) == ({"k": REDACTED}, {})
    assert cell.write(append, "append")["event"] == cell.events()[0]
    cell.write(Redact([1], ["k"]))
    assert cell.file.outline().header.erased_position == erased_position
    assert cell.meta()["size_bytes"] == world.cell().load(cell.export()).meta()["size_bytes"] < 2000


@pytest.mark.parametrize(
    ("op", "error"), [(Redact([1, 9]), EntryNotFound), (Redact([1], ["typo"]), KeyNotFound)]
)
def test_a_redaction_that_names_something_unknown_does_nothing(cell, op, error):
    cell.say("a")
    before = cell.export()
    with pytest.raises(error):
        cell.write(op)
    assert (cell.export(), cell.file.outline().header.erased_position) == (before, 0)


@pytest.mark.parametrize("ending", [Delete(), Delete(now=True), Expire()], ids=["deleted", "now", "expired"])
def test_a_tombstone_holds_no_byte_of_the_cell_yet_knows_every_repeat(world, cell, ending):
    ops = [
        Create(MARKER, SECRET, MARKER, MARKER, ttl_seconds=60),
        Append([event(MARKER, SECRET, turn_id=MARKER, key=MARKER)] * 2, batch=True),
        SetKv(MARKER, SECRET),
        SetKv(MARKER, SECRET, expected_version=0),
        DeleteKv(f"no {MARKER}"),
        Redact(keys=[f"no {MARKER}"]),
        Restore(Point(checkpoint_id=MARKER)),
        MakeCheckpoint(MARKER),
        Patch(summary=MARKER),
        Close("success", MARKER),
    ]
    first = [cell.apply(op, f"key-{n}") for n, op in enumerate(ops)]
    cell.file._db.execute(
        "INSERT INTO records VALUES (?, 1, ?); CREATE VIRTUAL TABLE words USING fts5 (text, content='');"
        "INSERT INTO words (rowid, text) VALUES (1, ?)",
        (SECRET, SECRET, MARKER),
    )
    if ending == Expire():
        world.wait(60)
        assert MARKER.encode() not in cell.raw(FindReceipt("key-0", ops[0].fingerprint()))
    cell.write(ending)
    if ending != Delete(now=True):
        cell.empty_trash()
    assert MARKER.encode() not in cell.vacuumed().read_bytes()
    again = [cell.apply(op, f"key-{n}") for n, op in enumerate(ops)]
    assert [applied.code for applied in again] == [applied.code for applied in first]
    assert again[1].body == first[1].body
    assert not any(applied.incarnation or applied.events for applied in again)


def test_deleting_gives_the_space_back(cell):
    cell.say(*["x" * 10_000] * 300)
    cell.file.commit()
    cell.write(Delete())
    cell.empty_trash()
    cell.file.commit()
    cell.file.checkpoint()
    assert cell.path.stat().st_size <= 68 * 1024
