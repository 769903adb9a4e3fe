"""Appending and reading events, messages and KV."""

import json
from uuid import UUID

import pytest

from cellq_core import limits
from cellq_core.api.branches import MakeCheckpoint, Point, Restore
from cellq_core.api.cells import Create, GetCell
from cellq_core.api.events import Append, ReadContext, ReadEvents, ReadMessages
from cellq_core.api.kv import DeleteKv, GetKv, ReadKv, SetKv
from cellq_core.api.streams import ReadStream
from cellq_core.api.transfer import Export
from cellq_core.errors import (
    CellNotFound,
    EntryNotFound,
    KeyNotFound,
    SequenceConflict,
    TooLarge,
    VersionConflict,
)
from tests.unit.cell.harness import event

AWKWARD = [
    rb'"a\u0000b"',
    rb'"\udc88"',
    rb'{"\udc88":["\ud83d"]}',
    b"18446744073709551616",
    b"9" * 5000,
    b"1.0",
    b"1e999",
    b'{"b":1,"a":2}',
    b'{ "spaced" :\n[1, 2] }',
    b"null",
    b"[" * 199 + b"]" * 199,
]


def test_an_append_creates_its_cell_and_numbers_from_one(cell):
    first = cell.append("user_message", {"content": "Hello"}, turn_id="t1")
    assert UUID(first.pop("id")).version == 7
    assert first == {
        "sequence": 1,
        "cell_id": "agent",
        "turn_id": "t1",
        "event_type": "user_message",
        "payload": {"content": "Hello"},
        "created_at": "2027-01-15T08:00:00.000Z",
        "parent_sequence": None,
    }
    assert cell.append()["parent_sequence"] == 1
    assert (cell.meta()["name"], cell.meta()["event_sequence"]) == ("agent", 2)


def test_ids_rise_within_a_cell_and_differ_between_cells_at_one_position(world):
    ids = []
    for cell in (world.cell("a"), world.cell("A")):
        position = world.position
        own = [found["id"] for found in cell.say("a", "b", "c") + cell.say("d")]
        assert own == sorted(own)
        ids += own
        world.position = position
    assert len(set(ids)) == 8


def test_new_events_are_reported_for_live_streams(cell):
    applied = cell.apply(Append([event("a", 1, key="k"), event("b", 2)], batch=True))
    assert [(n, kind, json.loads(data)) for n, kind, data in applied.events] == [
        (found["sequence"], found["event_type"], found) for found in cell.events()
    ]
    assert (applied.incarnation, applied.event_sequence) == (cell.world.position, 2)
    assert not cell.apply(Append([event("a", 1, key="k")])).events
    assert [entry[:2] for entry in cell.apply(Restore(Point(1))).events] == [(3, "rewound")]


def test_an_empty_batch_adds_nothing(cell):
    cell.say("a", "b")
    assert cell.batch([], parent_sequence=1) == []
    assert cell.sequences() == [1, 2]


def test_only_appends_and_restores_raise_the_sequence(cell):
    cell.say("a")
    cell.set("k", 1)
    cell.write(MakeCheckpoint())
    cell.write(DeleteKv("k"))
    assert cell.meta()["event_sequence"] == 1


def test_of_two_writers_with_one_expected_sequence_one_wins(cell):
    cell.append(expected_sequence=0)
    with pytest.raises(SequenceConflict, match="at sequence 1, not 0"):
        cell.append(expected_sequence=0)
    assert cell.sequences() == [1]


@pytest.mark.parametrize(
    ("op", "error"),
    [
        (Append([event("a", 1)], expected_sequence=3), SequenceConflict),
        (Append([event("a", 1)], parent_sequence=3), EntryNotFound),
        (SetKv("k", b"1", expected_version=3), VersionConflict),
    ],
)
def test_a_refused_write_does_not_create_the_cell(cell, op, error):
    with pytest.raises(error):
        cell.write(op)
    with pytest.raises(CellNotFound):
        cell.meta()


def test_an_event_with_a_known_key_is_not_added_again_on_any_branch(cell):
    first = cell.append("note", "first", key="k")
    cell.write(Restore(Point(0)))
    again = [
        event("x", 0, key="new"),
        event("note", "second", key="k"),
        event("y", 1),
        event("z", 2, key="new"),
    ]
    found = cell.batch(again)
    assert [entry["sequence"] for entry in found] == [3, 1, 4, 3]
    assert (found[1], found[3]) == (first, found[0])


def test_pages_go_both_ways_and_filters_apply_before_the_limit(cell):
    cell.batch([event("ab"[n % 2], n, turn_id=f"t{n // 5}") for n in range(10)])

    def page(**options):
        result = cell.read(ReadEvents(**options))
        return [found["sequence"] for found in result["events"]], result["has_more"]

    assert page(since=2, limit=3) == ([3, 4, 5], True)
    assert page(since=7, limit=3) == ([8, 9, 10], False)
    assert page(descending=True, limit=2) == ([10, 9], True)
    assert page(descending=True, before=3) == ([2, 1], False)
    assert page(event_type="b", limit=2) == ([2, 4], True)
    assert page(event_type="a", turn_id="t1") == ([7, 9], False)
    assert page(limit=0) == ([], True)
    assert page(since=-5, before=2) == ([1], False)
    assert page(since=limits.INTEGER) == page(before=0) == page(turn_id="t") == ([], False)


def test_a_page_holds_500_events_unless_told(cell):
    cell.say(*"x" * 501)
    page = cell.read(ReadEvents())
    assert (len(page["events"]), page["has_more"], len(cell.events())) == (500, True, 501)


def test_stream_pages_are_bounded_and_carry_every_branch_once(cell):
    cell.say(*["x" * 1000] * 600)
    cell.write(Restore(Point(5)))
    cell.say("y" * 300_000, "z")
    seen = []
    while len(seen) < 603:
        text = cell.raw(ReadStream(len(seen)))
        page = json.loads(text)
        assert len(text) < 210 * 1024 or len(page["events"]) == 1
        seen += page["events"]
    assert [data for _, _, data in seen] == cell.events(all_branches=True)
    assert seen[600][:2] == [601, "rewound"]
    assert cell.read(ReadStream())["events"] == cell.read(ReadStream(limits.INTEGER))["events"] == []


def test_messages_are_the_chat_events_with_content_of_any_type(cell):
    stored = cell.batch(
        [
            event("system_message", {"content": "Be brief"}),
            event("user_message", {"content": [{"type": "text"}], "name": "ann", "tool_call_id": None}),
            event("tool_call", {"content": "no"}),
            event("agent_message", {"content": None, "tool_call_id": "c1", "name": 7}),
            event("tool_result", {"content": "no"}),
            event("user_message", "not an object"),
        ]
    )
    found = cell.read(ReadMessages())["messages"]
    assert [message.pop("id") for message in found] == [stored[n]["id"] for n in (0, 1, 3, 5)]
    assert [message.pop("sequence") for message in found] == [1, 2, 4, 6]
    assert {message.pop("created_at") for message in found} == {stored[0]["created_at"]}
    assert found == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text"}], "name": "ann"},
        {"role": "assistant", "content": None, "tool_call_id": "c1"},
        {"role": "user", "content": "not an object"},
    ]


@pytest.mark.parametrize("value", AWKWARD, ids=range(len(AWKWARD)))
def test_json_comes_back_as_it_was_sent(world, cell, value):
    payload = b'{"content":%b}' % value
    cell.write(Create(metadata=value))
    cell.append("user_message", payload)
    cell.write(SetKv("k\0ey", value))
    for copy in (cell, cell.fork(), world.cell().load(cell.raw(Export()))):
        assert b'"metadata":%b,' % value in copy.raw(GetCell())
        assert copy.raw(ReadKv()) == b'{"kv":{"k\\u0000ey":%b}}' % value
        assert b'"value":%b,' % value in copy.raw(GetKv("k\0ey"))
        assert b'"content":%b,' % value in copy.raw(ReadMessages())
        for op in (ReadEvents(), ReadStream(0), Export()):
            assert b'"payload":%b,' % payload in copy.raw(op)
        assert len(copy.read(ReadContext())["messages"]) == (value != b"null")


def test_a_value_of_three_megabytes_is_stored_streamed_and_forked(cell):
    big = "x" * 3_000_000
    cell.append("blob", big)
    cell.set("k", big)
    child = cell.fork()
    assert child.read(ReadStream(0))["events"][0][2]["payload"] == child.kv()["k"] == big


def test_kv_versions_guard_writes_and_never_repeat(cell):
    first = cell.set("k", 1, expected_version=0)
    with pytest.raises(VersionConflict):
        cell.set("k", 2, expected_version=0)
    second = cell.set("k", None, expected_version=first)
    assert cell.read(GetKv("k")) == {"key": "k", "value": None, "version": second}
    cell.write(DeleteKv("k"))
    for attempt in (lambda: cell.read(GetKv("k")), lambda: cell.write(DeleteKv("k"))):
        with pytest.raises(KeyNotFound):
            attempt()
    third = cell.set("k", 3, expected_version=0)
    cell.write(Restore(Point(0)))
    assert 0 < first < second < third < cell.set("k", 4, expected_version=0)


def test_a_full_cell_refuses_growth_whole(cell, monkeypatch):
    cell.say("a", "b")
    before = cell.export()
    monkeypatch.setattr(limits, "CELL_BYTES", before["meta"]["size_bytes"] + 140)
    for op in (
        Append([event("a", 1), event("b", 2)], batch=True, parent_sequence=1),
        SetKv("k", b'"%b"' % (b"x" * 100)),
        MakeCheckpoint("x" * 100),
        Restore(Point(1)),
    ):
        with pytest.raises(TooLarge):
            cell.write(op)
    assert cell.export() == before
    assert cell.append("a", 1)["sequence"] == 3
