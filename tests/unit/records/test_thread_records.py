"""A thread's records can be anything that a commit has set, and no such thing may park its cell."""

import random
import sqlite3
from base64 import b64decode
from contextlib import closing
from uuid import UUID

import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from cellq.adapters.langgraph.codec import Codec
from cellq.adapters.langgraph.pieces import Memo, Piece, unsent
from cellq_core import threads
from cellq_core.api.adoption import Adopt, NotAdopted
from cellq_core.api.branches import MakeCheckpoint, Point, Restore
from cellq_core.api.cells import Create, Redact
from cellq_core.api.records import CollectRecords, Commit, DeleteRecords, Node, PutRecord
from cellq_core.errors import Conflict
from cellq_core.threads import CHUNKS, ITEMS, Saved, Written, pack
from cellq_worker.cell import BadCellFile, content_digest
from cellq_worker.cell.thread import runs
from tests.unit.cell.harness import Driver

SERDE = JsonPlusSerializer()
DELTA = {"counters_since_delta_snapshot": {"messages": (1, 1)}}


def key(number):
    return threads.checkpoint_key("", f"{number:05}")


def checkpoint(number, value=None, metadata=None, own_key=None):
    saved = Saved(None, SERDE.dumps_typed({}), SERDE.dumps_typed(metadata or {}))
    node = Node(pack(saved), named={"messages": value.key} if value else {}, parent=key(number - 1))
    return [
        *(piece.put() for piece in unsent([value] if value else [], {})),
        PutRecord(own_key or key(number), pack(node)),
    ]


def write(number, value):
    node = Node(pack(Written("", "task", 0)), named={"messages": value.key})
    return [
        *(piece.put() for piece in unsent([value], {})),
        PutRecord(threads.WRITE + key(number) + b"t", pack(node)),
    ]


def encode(value):
    return Codec(SERDE, Memo()).encode(value)


def chat(count):
    return [HumanMessage(str(n), id=str(n)) for n in range(count)]


def commit(cell, ops):
    return cell.apply(Commit(ops, create=Create(kind=threads.KIND), thread=True, revised=True))


@pytest.mark.parametrize("seed", range(4))
def test_damaged_records_are_shown_as_unreadable_at_worst(world, seed):
    chance = random.Random(seed)
    values = [
        chat(3),
        ("user", "hi"),
        [[1], {}],
        {"value": 1},
        None,
        {(1, 2): b"x"},
        [{"type": [], "id": 1}],
        7,
    ]
    for _ in range(25):
        cell = world.cell()
        for number in range(4):
            value = encode(chance.choice(values))
            ops = chance.choice(
                [checkpoint(number, value), [*write(number - 1, value), *checkpoint(number, None, DELTA)]]
            )
            damaged = chance.choice(ops)
            data, at = bytearray(damaged.value), chance.randrange(len(damaged.value))
            data[at : at + chance.randrange(2)] = chance.randbytes(chance.randrange(2))
            damaged.value, damaged.linked = bytes(data), False
            assert commit(cell, ops).code in ("", "key_not_found")
        commit(cell, checkpoint(9, encode(chat(5)[3:])))
        assert [message["content"] for message in cell.context()] == ["3", "4"]
        assert cell.apply(Restore(Point(1))).code == ""


def test_pieces_that_link_to_billions_of_messages_are_not_unfolded(cell):
    piece = Piece(ITEMS, (encode(chat(1)[0]),) * 64)
    for _ in range(6):
        piece = Piece(CHUNKS, (piece,) * 64)
    commit(cell, checkpoint(0, piece))
    (notice,) = cell.context()
    assert "cannot read" in notice["content"]


def test_one_long_message_that_is_listed_again_and_again_does_not_fill_the_cell(cell):
    commit(cell, checkpoint(0, Piece(ITEMS, (encode(HumanMessage("x" * 10**6)),) * 10_000)))
    assert cell.meta()["size_bytes"] < 200 * 2**20


def test_adding_to_a_long_conversation_is_a_quick_command(cell):
    codec, messages = Codec(SERDE, memo := Memo()), chat(3000)
    for number in range(6):
        value = codec.encode(messages[: 2995 + number])
        new = unsent([value], memo.stored)
        memo.note_stored(new)
        commit(cell, [*(piece.put() for piece in new), checkpoint(number, value)[-1]])
    assert (cell.costly, cell.meta()["event_sequence"]) == (1, 3000)


def made_now(world):
    """A checkpoint's key, with the time in its id as LangGraph puts it there."""
    ticks = (world.now_ms + 12_219_292_800_000) * 10_000
    return threads.checkpoint_key(
        "", str(UUID(int=(ticks >> 12 << 16 | 0x6000 | ticks & 0xFFF) << 64 | 1 << 63))
    )


def test_commands_from_before_adoption_replay_unchanged_and_their_checkpoints_then_find_their_place(
    world, cell
):
    points = []
    for count in (1, 2):
        ops = checkpoint(count, encode(chat(count)), own_key=made_now(world))
        assert cell.write(Commit(ops, create=Create(kind=threads.KIND)))["event_sequence"] == 0
        world.wait(1)
        points.append(cell.write(MakeCheckpoint())["checkpoint"])
        world.wait(1)
    assert [point["sequence"] for point in points] == [0, 0]
    with pytest.raises(NotAdopted):
        cell.context()
    cell.write(Adopt())
    assert [
        event["created_at"] < point["created_at"] for event, point in zip(cell.events(), points, strict=True)
    ] == [True] * 2
    for count, point in enumerate(points, 1):
        cell.write(Restore(Point(checkpoint_id=point["id"])))
        assert len(cell.context()) == count


def test_a_replay_gives_the_same_thread(world):
    digests, start = [], world.position
    for _ in range(2):
        world.position, cell = start, Driver(world, "same")
        for number, messages in enumerate([chat(2), chat(5)[1:], chat(1)]):
            commit(cell, checkpoint(number, encode(messages)))
            if digests:
                cell.reopen()
        cell.write(Restore(Point(4)))
        digests.append(content_digest(cell.vacuumed()))
        cell.file.close()
    assert digests[0] == digests[1]


@pytest.mark.parametrize("count", [1, 64, 65, 500])
def test_the_filter_of_runs_has_every_run_and_few_others(count):
    known = runs.with_runs(b"", map(threads.run_key, range(count)))
    assert all(runs.may_have(known, threads.run_key(run)) for run in range(count))
    assert sum(runs.may_have(known, threads.run_key(-run)) for run in range(1, 2000)) <= (
        count // 25 if count > 64 else 0
    )


def long(text):
    """With what JSON must escape, so that an event does not hold the piece's own bytes."""
    return f'{text} "é\n\0\\ ' * 500


def records_of(cell):
    return cell.export()["records"]


def copies(cell, text):
    return round(cell.vacuumed().read_bytes().count(text.encode()) / 500)


def test_a_long_text_is_stored_once_and_comes_back_whole_in_a_fork_and_an_import(world, cell):
    messages, sent = [HumanMessage(long(word), id=word) for word in ("first", "second")], {}
    for number in (1, 2):
        ops = checkpoint(number, encode(messages[:number]))
        sent |= {op.key: op.value for op in ops}
        commit(cell, ops)
    assert {b64decode(row["key"]): b64decode(row["value"]) for row in records_of(cell)} == sent
    assert (copies(cell, "first"), copies(cell, "second")) == (1, 1)
    imported = world.cell().load(cell.export())
    assert (records_of(imported), imported.meta()["size_bytes"]) == (
        records_of(cell),
        cell.meta()["size_bytes"],
    )
    assert (copies(imported, "first"), copies(imported, "second")) == (1, 1)
    # The second text now stands in an event of another branch.
    cell.write(Restore(Point(1)))
    commit(cell, checkpoint(3, encode([messages[0], HumanMessage(long("second"), id="again")])))
    child = cell.fork()
    assert all(row in records_of(cell) for row in records_of(child))
    assert [message["content"] for message in child.context()] == [long("first"), long("second")]


def test_a_text_outlives_the_event_that_held_it_while_a_checkpoint_has_it(cell):
    first, second = (HumanMessage(long("shared"), id=name) for name in "ab")
    commit(cell, checkpoint(1, encode([first])))
    commit(cell, checkpoint(2, kept := encode([second])))
    commit(cell, [DeleteRecords(key=key(1)), CollectRecords(threads.PIECE)])
    assert cell.events()[0]["payload"] == {"redacted": True}
    assert {piece.value() for piece in unsent([kept], {})} < {b64decode(r["value"]) for r in records_of(cell)}
    commit(cell, [DeleteRecords(key=key(2)), CollectRecords(threads.PIECE)])
    assert b"shared" not in cell.vacuumed().read_bytes()


def prune(cell, *numbers):
    commit(cell, [*(DeleteRecords(key=key(number)) for number in numbers), CollectRecords(threads.PIECE)])


def test_pruning_packs_a_message_and_it_comes_back_whole_on_any_branch(world, cell):
    messages = [
        HumanMessage(text, id=text[:5]) for text in ("short words", long("word")[:900], "other words")
    ]
    commit(cell, checkpoint(1, encode(messages[:1])))
    commit(cell, checkpoint(2, encode(messages[:2])))
    # The second message's piece now has an event on each of two branches.
    cell.write(Restore(Point(1)))
    commit(cell, checkpoint(3, encode(messages)))
    before = records_of(cell)
    assert b"HumanMessage" in cell.vacuumed().read_bytes()
    for _ in range(2):
        prune(cell)
        assert b"HumanMessage" not in cell.vacuumed().read_bytes()
        assert records_of(cell) == before
    child, imported = cell.fork(), world.cell().load(cell.export())
    assert records_of(imported) == before
    assert all(row in before for row in records_of(child))
    for each in cell, child, imported:
        assert [message["content"] for message in each.context()] == [m.content for m in messages]
    with pytest.raises(Conflict, match="prune the thread"):
        cell.write(Redact([2]))
    prune(cell, 1, 2, 3)
    assert b"word" not in cell.vacuumed().read_bytes()


def test_a_message_that_a_released_worker_packed_reads_the_same(cell, monkeypatch):
    """The dictionary that it was deflated against is a part of the format, whatever a saver cuts out."""
    commit(cell, checkpoint(1, value := encode([HumanMessage(long("word")[:900], id="1")])))
    before, (piece,) = records_of(cell), value.links
    loan = '[180,1,"m3JkNrL1NidY4ljJcsMt5mtHAsh3yEJDXKGDnlgaDgAA"]'
    cell.file.commit()
    cell.file._db.execute("UPDATE records SET value = ? WHERE key = ?", (loan, piece.key))
    monkeypatch.setattr(threads, "LONG_TEXT", 10_000)
    assert records_of(cell) == before


@pytest.mark.parametrize("text", ["pay 100 euros to Ada", "pay 100 euros to Ada" + "." * 300])
def test_a_message_whose_event_is_damaged_is_not_given_out_as_another(cell, text):
    commit(cell, checkpoint(1, encode([HumanMessage(text, id="1")])))
    prune(cell)
    cell.file.commit()
    cell.file._db.execute("UPDATE events SET payload = CAST(replace(payload, '100', '900') AS BLOB)")
    with pytest.raises(BadCellFile, match="checksum"):
        records_of(cell)


def test_commands_that_0_2_0_logged_keep_their_results(cell):
    ops = [*checkpoint(1, encode(chat(2))), PutRecord(b"pdf/0", b"")]
    cell.write(Commit(ops, create=Create(kind=threads.KIND), thread=True))
    assert cell.write(Commit([CollectRecords(threads.PIECE)]))["results"] == [{"deleted": 1}]
    assert cell.write(Restore(Point(1)))["target_sequence"] == 1
    assert cell.write(Restore(Point(1), revised=True))["target_sequence"] == 0


@pytest.mark.parametrize("revised", [False, True])
def test_a_thread_whose_item_has_a_line_break_in_its_type_is_imported(world, cell, revised):
    ops = checkpoint(1, encode([{"type": "a\n_call", "arguments": "x" * 99}]))
    cell.write(Commit(ops, create=Create(kind=threads.KIND), thread=True, revised=revised))
    assert (cell.events()[0]["event_type"] == "thread_item") == revised
    assert world.cell().load(cell.export()).events()[0]["event_type"] == "thread_item"


def marks_in(cell):
    with closing(sqlite3.connect(cell.vacuumed())) as db:
        return db.execute("SELECT count(*) FROM changes WHERE kind = 'mark'").fetchone()[0]


@pytest.mark.parametrize("seed", range(6))
def test_pruning_drops_marks_and_every_point_restores_or_is_refused_as_before(world, monkeypatch, seed):
    def outcomes():
        chance, cell, points, numbers, seen = random.Random(seed), world.cell(), [], [], []
        for number in range(1, 80):
            if points and chance.random() < 0.15:
                seen.append((cell.apply(Restore(chance.choice(points))).code,))
            if chance.random() < 0.2:
                cell.set("k", number)
            commit(cell, checkpoint(number, encode(chat(chance.randrange(1, 9)))))
            commit(cell, write(number, encode(number)))
            numbers.append(number)
            points += Point(cell.meta()["event_sequence"]), Point(checkpoint_id=named(cell))
            if number % 25 == 0:
                gone = [each for each in numbers[:-1] if chance.random() < 0.8]
                # A few writes stay, as a transcript's segments do.
                writes = [threads.WRITE + key(each) for each in gone if chance.random() < 0.9]
                commit(cell, [DeleteRecords(prefix=each) for each in writes])
                prune(cell, *gone)
        marks, size_bytes = marks_in(cell), cell.meta()["size_bytes"]
        for point in chance.sample(points, len(points)):
            code = cell.apply(Restore(point)).code
            seen.append((code, cell.context(), cell.kv(), [row["key"] for row in records_of(cell)]))
        return marks, size_bytes, seen

    def named(cell):
        return cell.write(MakeCheckpoint())["checkpoint"]["id"]

    marks, size_bytes, seen = outcomes()
    monkeypatch.setattr("cellq_worker.cell.thread.marks.drop_unused", lambda cell: None)
    all_marks, whole_bytes, expected = outcomes()
    assert seen == expected
    assert {outcome[0] for outcome in seen} == {"", "checkpoint_not_found"}
    assert marks < 0.7 * all_marks
    assert size_bytes < whole_bytes
