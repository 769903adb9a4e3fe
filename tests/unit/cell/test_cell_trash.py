"""The trash, idle times, and whose a cell is."""

import random
from contextlib import closing

import apsw
import pytest

from cellq_core.api.branches import MakeCheckpoint
from cellq_core.api.callers import ForgetCaller
from cellq_core.api.cells import Clear, Close, Create, Defaults, Delete, Expire, Patch, Redact
from cellq_core.api.documents import GetDocument, NewDocument, ReadDocuments, WriteDocuments
from cellq_core.api.events import Append
from cellq_core.api.locks import Acquire, ReadLock, Terms
from cellq_core.api.queues import ReadWakes, Wake
from cellq_core.api.records import Commit, PutRecord
from cellq_core.api.transfer import ReadFile
from cellq_core.api.trash import Purge, Undelete
from cellq_core.errors import CellExists, CellNotFound, InvalidRequest
from cellq_worker.cell import check_file, content_digest, schema
from tests.unit.cell.harness import WORKSPACE, World, event

TRASH_MS = 60_000
UNDELETE, PURGE = Undelete(TRASH_MS), Purge(TRASH_MS)


def exists(cell):
    try:
        return bool(cell.meta())
    except CellNotFound:
        return False


def fill(cell, word, **described):
    """Branches that are written in turn have tables of their own, and so has long metadata."""
    cell.write(Create(metadata=b'"%b"' % (word.encode() * 2000), **described))
    heads = [cell.append(payload=word, key="first")["sequence"]] * 2
    for turn in range(80):
        heads[turn % 2] = cell.append("system_message", turn, parent_sequence=heads[turn % 2])["sequence"]
        cell.set("turn", turn)
    cell.write(MakeCheckpoint(word))
    cell.write(Commit([PutRecord(b"key", word.encode())]))
    assert cell.file.outline().header.has_tails
    return cell.export()


def indexes(cell):
    with closing(apsw.Connection(str(cell.vacuumed()))) as db:
        return sorted(db.execute("SELECT name, tbl_name FROM sqlite_schema WHERE name NOT GLOB '*quotes*'"))


def test_a_deleted_cell_comes_back_whole_and_goes_on(cell):
    before, tables = fill(cell, "old"), indexes(cell)
    cell.write(Delete())
    assert not exists(cell)
    cell.reopen()
    assert cell.write(UNDELETE)["cell"] == before["meta"]
    assert (cell.export(), indexes(cell)) == (before, tables)
    assert cell.append(key="first")["sequence"] == 1
    assert cell.append(parent_sequence=80)["sequence"] == 82
    assert check_file(cell.vacuumed(), WORKSPACE, cell.id) == cell.world.position


def test_the_id_is_free_meanwhile_and_the_last_deleted_comes_back_first(cell):
    first = fill(cell, "first")
    cell.write(Delete())
    second = fill(cell, "second")
    with pytest.raises(CellExists, match="`replace`"):
        cell.write(UNDELETE)
    assert b"firstfirst" not in cell.raw(ReadFile())
    cell.write(Delete())
    cell.write(UNDELETE)
    assert cell.export() == second
    cell.write(Delete(now=True))
    cell.write(UNDELETE)
    assert cell.export() == first
    assert b"secondsecond" not in cell.vacuumed().read_bytes()


def test_the_trash_ends_at_its_time_and_then_leaves_no_byte(cell, world):
    fill(cell, "secret", caller_id="secret")
    cell.write(Delete())
    cell.say("another cell's")
    cell.write(Clear())
    world.wait(59.9)
    cell.write(PURGE)
    assert b"secret" in cell.vacuumed().read_bytes()
    cell.write(Delete(now=True))
    world.wait(0.1)
    with pytest.raises(CellNotFound):
        cell.write(UNDELETE)
    assert cell.file.outline().chores == {"purge": world.now_ms - TRASH_MS}
    cell.write(PURGE)
    assert b"secret" not in cell.vacuumed().read_bytes()
    assert (cell.file.outline().chores, cell.file.outline().header.erased_position) == ({}, world.position)


def test_now_empties_the_trash_of_an_id_that_is_gone_and_a_redaction_stays(cell):
    cell.say("secret", "kept")
    cell.write(Redact([1]))
    cell.write(Delete())
    cell.write(UNDELETE)
    assert [each["payload"] for each in cell.events()] == [{"redacted": True}, {"content": "kept"}]
    cell.write(Delete())
    cell.write(Delete(now=True))
    for op in UNDELETE, Delete(now=True):
        with pytest.raises(CellNotFound):
            cell.write(op)


def test_an_id_that_is_deleted_over_and_over_keeps_a_few(cell):
    for turn in range(10):
        cell.say(f"turn {turn}")
        cell.write(Delete())
    data = cell.vacuumed().read_bytes()
    assert [turn for turn in range(10) if b"turn %d" % turn in data] == [6, 7, 8, 9]


def test_a_repeat_from_the_cell_between_is_not_answered_from_the_one_that_came_back(cell):
    cell.say("first")
    cell.write(Delete())
    between = Append([event("note", 1), event("note", 2)], batch=True)
    answer = cell.write(between, "key")
    cell.write(Delete(now=True))
    back = cell.write(UNDELETE, "back")
    assert (cell.write(between, "key"), cell.write(Undelete(1), "back")) == (answer, back)
    assert cell.sequences() == [1]


def test_wake_ups_and_the_summary_come_back_and_the_lock_does_not(cell):
    cell.write(Wake("q", delay_ms=5000))
    cell.write(Acquire(Terms(600)))
    cell.write(Close("success", "a summary"))
    cell.write(Delete())
    cell.write(UNDELETE)
    assert (len(cell.read(ReadWakes())["wakes"]), cell.read(ReadLock())["lock"]) == (1, None)
    assert cell.file.outline().header.summary_changed == cell.world.position


@pytest.mark.parametrize("limit", [{"ttl_seconds": 10}, {"idle_seconds": 10}])
def test_an_expired_cell_is_in_the_trash_from_its_time_on(world, limit):
    early, late = world.cell(), world.cell()
    for cell in early, late:
        cell.write(Create(**limit))
        cell.say("hi")
    world.wait(69)
    assert not exists(early)
    early.write(UNDELETE)
    world.wait(1)
    assert early.sequences() == [1]
    with pytest.raises(CellNotFound):
        late.write(UNDELETE)


def test_the_idle_time_runs_from_the_last_write_lock_or_wake_up(cell, world):
    cell.write(Create(idle_seconds=10))
    for write in lambda: cell.say("hi"), lambda: cell.set("k", 1), lambda: cell.write(Patch(name="n")):
        world.wait(9)
        write()
        assert cell.file.outline().chores == {"expire": world.now_ms + 10_000}
    for write in Acquire(Terms(100)), Wake("q", delay_ms=100_000):
        cell.write(write)
        world.wait(109)
        cell.write(Expire())
        assert exists(cell)
    world.wait(1)
    assert not exists(cell)


def test_the_owner_and_the_idle_time_pass_to_forks_and_imports_and_outlast_clearing(cell, world):
    cell.say("hi")
    cell.write(Patch(caller_id="ada", idle_seconds=10))
    document = cell.export()
    world.wait(9)
    copies = cell.fork(), world.cell().load(document)
    cell.write(Clear())
    world.wait(9)
    assert {(c.meta()["caller_id"], c.meta()["idle_seconds"]) for c in (cell, *copies)} == {("ada", 10)}
    cleared = cell.write(Patch(caller_id=None, idle_seconds=None))["cell"]
    assert (cleared["caller_id"], cleared["expires_at"]) == (None, None)


def test_defaults_fill_a_gap_and_lengthen_but_never_take_away(cell):
    def after(*defaults):
        cell.append(defaults=Defaults(*defaults))
        return cell.meta()["caller_id"], cell.meta()["idle_seconds"]

    cell.say("made without")
    assert [after("ada"), after("bob", 20), after(None, 10), after(None, 30)] == [
        ("ada", None),
        ("ada", 20),
        ("ada", 20),
        ("ada", 30),
    ]
    assert cell.outlined == 5


def test_the_default_takes_only_idle_cells_that_have_no_time_of_their_own(world):
    idle, busy, own, store, imported = (world.cell() for _ in range(5))
    own.write(Create(idle_seconds=1000))
    store.write(WriteDocuments(put=[NewDocument([b"n"], b"k", b"{}")]))
    for cell in idle, busy:
        cell.say("hi")
    world.wait(10)
    busy.say("again")
    imported.load(idle.export())
    for cell in idle, busy, own, store, imported:
        cell.write(Expire(10))
    assert list(map(exists, (idle, busy, own, store, imported))) == [False, True, True, True, True]
    idle.write(UNDELETE)
    idle.write(Expire(10))
    assert exists(idle)


def test_a_callers_documents_go_and_one_that_changed_hands_is_erased_at_once(cell):
    def put(key, caller_id):
        value = b'{"of": "%b"}' % str(caller_id).encode()
        cell.write(WriteDocuments(put=[NewDocument([b"n"], key, value, caller_id=caller_id)]))

    for key, caller_id in (b"a", "ada"), (b"b", "adam"), (b"c", None), (b"d", "ada"):
        put(key, caller_id)
    assert not cell.file.outline().header.erased_position
    put(b"d", None)
    assert cell.file.outline().header.erased_position == cell.world.position
    assert cell.write(ForgetCaller("ada")) == {"cells": [], "store_items": 1, "memories": 0}
    found = cell.read(ReadDocuments([GetDocument([b"n"], key) for key in (b"a", b"b", b"c", b"d")]))
    assert [len(each["documents"]) for each in found["results"]] == [0, 1, 1, 1]


def test_a_document_cannot_have_a_caller_where_a_deletion_would_not_look(cell):
    cell.say("hi")
    with pytest.raises(InvalidRequest, match="kind 'documents'"):
        cell.write(WriteDocuments(put=[NewDocument([b"n"], b"k", b"{}", caller_id="ada")]))


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_these_follows_a_stack_and_replays_the_same(tmp_path, seed):
    def play(folder, reopens):
        choices, live, trash = random.Random(seed), None, []
        folder.mkdir()
        with closing(World(folder)) as world:
            cell = world.cell("c")
            for step in range(120):
                op = choices.choice(
                    ["say", "say", Delete(), Delete(now=True), UNDELETE, UNDELETE, PURGE, "wait"]
                )
                fresh = [each for each in trash if each[0] + TRASH_MS > world.now_ms]
                if op == "say":
                    cell.say(str(step))
                    live = [*(live or []), str(step)]
                elif op == "wait":
                    world.wait(25)
                elif cell.apply(op).code:
                    assert op != PURGE
                    assert (live or not fresh) if op == UNDELETE else not (live or (op.now and trash))
                elif op == UNDELETE:
                    assert fresh
                    live = trash.pop()[1]
                elif op == PURGE:
                    trash = fresh
                else:
                    trash = [*trash, (world.now_ms, live)][-4:] if not op.now else trash if live else []
                    live = None
                assert ([e["payload"]["content"] for e in cell.events()] if exists(cell) else None) == live
                if reopens:
                    cell.reopen()
            path = cell.vacuumed()
            with closing(apsw.Connection(str(path))) as db:
                assert len({n.split("/")[1] for n in schema.table_names(db) if "/" in n}) == len(trash)
            return content_digest(path)

    assert play(tmp_path / "a", False) == play(tmp_path / "b", True)
