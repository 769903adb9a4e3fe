"""Positions, receipts, lazy commits, and the checks on a file."""

from contextlib import closing

import apsw
import pytest

from cellq_core.api.cells import Create, Delete, Patch
from cellq_core.api.delivery import FindReceipt
from cellq_core.api.events import Append, ReadContext, ReadEvents
from cellq_core.api.kv import SetKv
from cellq_core.errors import CellExists, IdempotencyMismatch, SequenceConflict
from cellq_worker.cell import BadCellFile, CellFile, check_file, content_digest, read_identity
from tests.unit.cell.harness import WORKSPACE, event

DAY = 24 * 3600
NOTE = Append([event("note", {"a": 1, "b": 2})])


def test_a_repeat_gets_the_first_result_whatever_its_key_order(cell):
    first = cell.apply(NOTE, "key")
    cell.say("between")
    cell.reopen()
    again = cell.apply(Append([event("note", {"b": 2, "a": 1})]), "key")
    assert (again.body, again.events, again.event_sequence) == (first.body, (), 2)
    assert cell.raw(FindReceipt("key", NOTE.fingerprint())) == first.body
    assert cell.raw(FindReceipt("other", NOTE.fingerprint())) == b""


def test_a_key_cannot_serve_another_request(cell):
    first = cell.write(NOTE, "key")
    with pytest.raises(IdempotencyMismatch):
        cell.write(SetKv("k", b"1"), "key")
    with pytest.raises(IdempotencyMismatch):
        cell.raw(FindReceipt("key", b"another"))
    assert (cell.write(NOTE, "key"), cell.kv()) == (first, {})


def test_a_refusal_stands_even_when_the_request_would_now_succeed(cell):
    op = Append(NOTE.events, expected_sequence=1)
    assert cell.apply(op, "key").code == "sequence_conflict"
    cell.say("a")
    assert cell.apply(op, "key").code == "sequence_conflict"
    with pytest.raises(SequenceConflict):
        cell.raw(FindReceipt("key", op.fingerprint()))


def test_receipts_outlast_a_delete_and_a_new_cell_and_are_not_forked(cell):
    first = cell.write(NOTE, "key")
    assert cell.fork().write(NOTE, "key")["event"]["sequence"] == 2
    cell.write(Delete(), "delete")
    cell.say("new")
    cell.write(Delete(), "delete")
    assert cell.write(NOTE, "key") == first
    assert [found["payload"] for found in cell.events()] == [{"content": "new"}]


def test_a_receipt_counts_for_a_day(world, cell):
    cell.write(Create(), "key")
    world.wait(DAY)
    cell.write(Create(), "key")
    world.wait(0.001)
    with pytest.raises(CellExists):
        cell.write(Create(), "key")


def test_expired_receipts_are_swept_away_behind_live_ones(world, cell):
    for n in range(300):
        cell.write(NOTE, f"z{n}")
    cell.file.commit()
    world.wait(DAY + 1)
    for n in range(200):
        cell.write(NOTE, f"a{n}")
        if n % 10 == 0:
            cell.reopen()
    cell.file.commit()
    assert cell.file._db.execute("SELECT count(*), max(key) < 'b' FROM receipts").get == (200, 1)


def test_receipts_do_not_store_payloads_again(cell):
    for _ in range(200):
        cell.append("note", "x" * 20_000)
    assert cell.vacuumed().stat().st_size < 1.1 * 200 * 20_000


def test_an_old_position_is_never_applied_again(world, cell):
    first = cell.apply(NOTE, "key")
    cell.file.commit()
    assert cell.file.apply(world.position, "key", NOTE.fingerprint(), NOTE).body == first.body
    assert cell.file.apply(world.position - 1, "other", NOTE.fingerprint(), NOTE).code == "unavailable"
    assert (cell.file.dirty, cell.file.position, cell.sequences()) == (False, world.position, [1])


def test_what_is_uncommitted_is_seen_by_reads_only_and_lost_on_close(world, cell):
    cell.say("kept")
    cell.file.commit()
    committed = world.position, cell.meta()
    cell.say("lost")
    cell.write(Patch(name="lost"))
    assert (cell.file.dirty, cell.sequences()) == (True, [1, 2])
    assert b"lost" not in b"".join(cell.snapshot(ReadEvents()))
    cell.reopen(commit=False)
    assert (cell.file.position, cell.meta()) == committed


def test_a_snapshot_holds_still_while_the_cell_goes_on(cell):
    cell.say(*["x" * 1000] * 300)
    cell.file.commit()
    expected = cell.raw(ReadEvents())
    chunks = cell.snapshot(ReadEvents())
    first = next(chunks)
    cell.write(Delete())
    cell.file.commit()
    cell.file.checkpoint()
    assert first + b"".join(chunks) == expected != first


def test_a_locked_file_changes_nothing_and_the_command_can_be_retried(world, cell):
    with closing(apsw.Connection(str(cell.path))) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(apsw.BusyError):
            cell.apply(NOTE, "key")
        assert (cell.file.position, cell.file.dirty) == (0, False)
    assert not cell.file.apply(world.position, "key", NOTE.fingerprint(), NOTE).code


def test_only_a_checkpoint_moves_the_wal_into_the_file(cell):
    empty_bytes = cell.path.stat().st_size
    for _ in range(3):
        cell.say(*["x" * 10_000] * 200)
        cell.reopen()
    assert cell.path.stat().st_size == empty_bytes <= 68 * 1024
    cell.file.checkpoint()
    assert cell.path.stat().st_size > 6_000_000
    assert cell.path.with_name(f"{cell.path.name}-wal").stat().st_size == 0


def test_a_wal_left_by_a_removed_file_is_not_replayed(cell):
    cell.say("old")
    cell.file.commit()
    cell.file.close()
    cell.path.unlink()
    cell.reopen()
    assert cell.file.position == 0


def test_reads_that_may_scan_far_are_sent_to_a_snapshot(cell):
    searches = [ReadEvents(event_type="rare"), ReadContext()]
    cell.say("a")
    assert not any(map(cell.file.is_slow, searches))
    cell.say(*"x" * 3000)
    assert all(map(cell.file.is_slow, searches))
    cell.append("compaction", {"summary": "s"})
    assert not any(map(cell.file.is_slow, [ReadEvents(), ReadEvents(2990, event_type="rare"), ReadContext()]))


def test_a_vacuumed_copy_is_the_same_cell(world, cell):
    cell.say("a")
    cell.file._db.execute("INSERT INTO _litestream_seq VALUES (1, 1)")
    copy = cell.vacuumed()
    with closing(CellFile(copy, WORKSPACE, cell.id)) as opened:
        assert opened.outline() == cell.file.outline()
        opened._db.execute("UPDATE _litestream_seq SET seq = 2")
    assert check_file(copy, WORKSPACE, cell.id) == world.position
    assert content_digest(copy) == content_digest(cell.path)
    cell.set("k", 1)
    cell.file.commit()
    assert content_digest(copy) != content_digest(cell.path)


@pytest.mark.parametrize("look", [CellFile, check_file])
def test_a_file_of_another_cell_or_format_is_refused(cell, look):
    cell.say("a")
    path = cell.vacuumed()
    for workspace, cell_id in ((WORKSPACE, "Agent"), ("other", cell.id)):
        with pytest.raises(BadCellFile, match="another cell"):
            look(path, workspace, cell_id)
    with closing(apsw.Connection(str(path))) as db:
        db.execute("PRAGMA user_version = 4")
    with pytest.raises(BadCellFile, match="has format 4"):
        look(path, WORKSPACE, cell.id)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"text" * 999,
        lambda data: data[:-8192],
        lambda data: data[:-4096] + b"\7" * 4096,
    ],
    ids=["empty", "not SQLite", "cut short", "a bad page"],
)
def test_a_damaged_file_fails_its_check(world, cell, damage):
    cell.say(*["x" * 500] * 200)
    path = cell.vacuumed()
    path.write_bytes(damage(path.read_bytes()))
    files = set(world.directory.iterdir())
    with pytest.raises(BadCellFile):
        check_file(path, WORKSPACE, cell.id)
    assert set(world.directory.iterdir()) == files


def test_a_file_says_whose_it_is_even_as_a_tombstone(cell):
    with pytest.raises(BadCellFile):
        read_identity(cell.path)
    cell.say("a")
    cell.write(Delete())
    assert read_identity(cell.vacuumed()) == (WORKSPACE, "agent")
