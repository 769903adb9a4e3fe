"""One contract, for both clients over both transports."""

import io
from datetime import UTC, datetime, timedelta
from itertools import islice

import pytest
from msgspec import Raw

import cellq
from cellq import NewEvent

AWKWARD = {"b": "a\0b", "a": "\udc88", "big": 2**64, "one": 1.0, "lines": "x\u2028y\x85z\n", "none": None}


def say(cell, *texts):
    return cell.append_batch([NewEvent("user_message", {"content": text}) for text in texts])


def said(cell):
    return [message.content for message in cell.messages()]


def test_an_append_creates_the_cell_and_returns_its_event(cell):
    assert not cell.exists()
    event = cell.append("user_message", {"content": "Hello"}, turn_id="t1")
    assert (event.sequence, event.parent_sequence, event.cell_id, event.turn_id) == (1, None, cell.id, "t1")
    assert abs(datetime.now(UTC) - event.created_at) < timedelta(minutes=5)
    assert cell.exists()
    assert cell.events() == [event]
    assert cell.context() == [{"role": "user", "content": "Hello"}]


def test_awkward_json_comes_back_equal_from_every_read(client, name):
    cell = client.create(name, metadata=AWKWARD)
    appended = cell.append("note", AWKWARD)
    cell.set("k", AWKWARD)
    copies = [
        appended.payload,
        cell.events()[0].payload,
        next(cell.stream(0)).payload,
        cell.get("k"),
        cell.kv()["k"],
        cell.info().metadata,
        client.list_cells(id_prefix=name)[0].metadata,
        cell.export()["export"]["events"][0]["payload"],
    ]
    assert [repr(copy) for copy in copies] == [repr(AWKWARD)] * len(copies)


def test_raw_json_passes_through_unchanged(cell):
    text = b'{"n": 1e999,\n "s": "\\udc88"}'
    cell.append("note", Raw(text))
    assert bytes(cell.events(raw=True)[0].payload) == text
    assert next(cell.stream(0)).payload == {"n": float("inf"), "s": "\udc88"}


def test_any_id_and_any_kv_key_stay_apart(client, name):
    ids = [
        name + end for end in ("a:b", "a/b", "/../x", "a[b]", "A", "a", "会话 1", "?x#y", "%2F", "/events")
    ]
    for cell_id in ids:
        client.cell(cell_id).append("note", cell_id)
    assert [client.cell(cell_id).events()[0].payload for cell_id in ids] == ids
    cell, keys = client.cell(name), [".", "..", "a/b", "a b+c", "%2E", "\n"]
    for key in keys:
        cell.set(key, key)
    assert [cell.get(key) for key in keys] == keys
    cell.unset("..")
    assert set(cell.kv()) == set(keys) - {".."}


def test_bad_input_is_refused_and_leaves_the_cell_usable(client, cell):
    attempts = [
        lambda: client.cell("\x1fmemory"),
        lambda: client.cell(".."),
        lambda: cell.fork("\x1fmemory"),
        lambda: client.import_cell({"export": {}}, "\x1fmemory"),
        lambda: cell.append("note", float("nan")),
        lambda: cell.append("note", object()),
        lambda: cell.append("note", {"bytes": b"x"}),
        lambda: cell.append("note", [{1, 2}]),
        lambda: cell.append("rewound", {}),
        lambda: cell.append("note", 1, turn_id="\udc88"),
        lambda: cell.append("note", 1, expected_sequence=0.0),
        lambda: cell.append("note", 1, idempotency_key="two\nlines"),
        lambda: cell.append_batch([{"type": "note"}]),
        lambda: cell.enqueue("note", float("inf")),
        lambda: client.create(cell.id, ttl_seconds=1.5),
        lambda: cell.get(""),
        lambda: cell.close("open"),
        lambda: cell.fork(sequence=1, checkpoint_id="c"),
        lambda: client.list_cells(since=datetime.now()),
    ]
    for attempt in attempts:
        with pytest.raises(cellq.InvalidRequest):
            attempt()
    with pytest.raises(cellq.TooLarge):
        cell.append("note", "x" * 17 * 2**20)
    assert cell.append("note", None).sequence == 1


def test_refusals_have_their_own_classes(client, cell):
    with pytest.raises(cellq.CellNotFound, match=r"\w+ \w+"):
        cell.events()
    say(cell, "a")
    for error, attempt in [
        (cellq.CellExists, lambda: client.create(cell.id)),
        (cellq.SequenceConflict, lambda: cell.append("note", 1, expected_sequence=0)),
        (cellq.SequenceConflict, lambda: cell.stream(9)),
        (cellq.VersionConflict, lambda: cell.set("k", 1, expected_version=7)),
        (cellq.KeyNotFound, lambda: cell.entry("k")),
        (cellq.EntryNotFound, lambda: cell.fork(sequence=9)),
        (cellq.CheckpointNotFound, lambda: cell.restore("nowhere")),
    ]:
        with pytest.raises(error):
            attempt()
    assert cell.get("k", "default") == "default"


def test_a_repeated_key_gives_the_first_result(client, cell, name):
    assert cell.append("note", 1, idempotency_key="k") == cell.append("note", 1, idempotency_key="k")
    with pytest.raises(cellq.IdempotencyMismatch):
        cell.append("note", 2, idempotency_key="k")
    assert cell.append("note", 3, key="e") == cell.append("note", 4, key="e")
    assert client.create(idempotency_key=name).id == client.create(idempotency_key=name).id
    assert cell.fork(idempotency_key=f"{name}f").id == cell.fork(idempotency_key=f"{name}f").id
    assert cell.info().event_sequence == 2


def test_events_are_paged_and_filtered(cell):
    cell.append_batch(
        {"event_type": "ab"[n % 2], "payload": n, "turn_id": f"t {n // 300}"} for n in range(600)
    )
    assert len(cell.events()) == 600
    page = cell.events(order="desc", before=10, limit=2, event_type="a")
    assert ([event.sequence for event in page], page.has_more) == ([9, 7], True)
    page = cell.events(since=298, turn_id="t 0")
    assert ([event.sequence for event in page], page.has_more) == ([299, 300], False)
    assert cell.append_batch([]) == []


def test_restore_and_fork_take_kv_with_them(cell):
    first = say(cell, "A")[0]
    version = cell.set("step", 1, expected_version=0)
    checkpoint = cell.checkpoint("before")
    say(cell, "B")
    assert cell.set("step", 2, expected_version=version) == cell.entry("step").version
    child = cell.fork(checkpoint_id=checkpoint.id, name="child")
    assert (said(child), child.kv(), child.info().name) == (["A"], {"step": 1}, "child")
    assert cell.fork(event_id=first.id).kv() == {}
    assert cell.restore(checkpoint.id) == 1
    say(cell, "C")
    assert (said(cell), cell.get("step"), cell.checkpoints()) == (["A", "C"], 1, [checkpoint])
    cell.append("user_message", {"content": "D"}, parent_sequence=1)
    assert [branch.head_sequence for branch in cell.branches() if branch.active] == [5]
    assert len(cell.events(branch="all")) == 5
    assert cell.restore(sequence=2) == 2
    assert cell.context(max_messages=1) == [{"role": "user", "content": "B"}]


def test_a_cell_lives_and_ends(client, name):
    cell = client.create(name, caller_id=name, metadata={"a": 1}, ttl_seconds=3600)
    info = cell.update(name="Title", summary="So far")
    assert (info.name, info.summary, info.metadata, bool(info.expires_at)) == (
        "Title",
        "So far",
        {"a": 1},
        True,
    )
    info = cell.update(metadata={}, summary=None, ttl_seconds=None)
    assert (info.name, info.summary, info.metadata, info.expires_at) == ("Title", None, {}, None)
    assert cell.close("success", "Done").status == "terminated"
    with pytest.raises(cellq.CellClosed):
        say(cell, "late")
    assert cell.reopen().outcome == "open"
    say(cell, "secret")
    child = cell.fork()
    assert cell.redact([1]) == [child.id]
    cell.backup()
    assert cell.evict() is True
    assert cell.events()[0].payload == {"redacted": True}
    cell.delete()
    assert not cell.exists()


def test_listings_filter_and_page(client, name):
    cells = [client.create(f"{name}&{n}", caller_id=name) for n in range(3)]
    cells[0].close("failure", "No luck")
    client.create(f"{name}&other", kind="other", caller_id=name)

    def ids(**filters):
        return {cell.id for cell in client.list_cells(caller_id=name, **filters)}

    first = client.list_cells(id_prefix=f"{name}&", limit=2)
    rest = client.list_cells(id_prefix=f"{name}&", limit=2, cursor=first.next_cursor)
    assert (sorted(cell.id for cell in first + rest), rest.next_cursor) == ([c.id for c in cells], None)
    assert len(ids(kind="*")) == 4
    assert ids(outcome="failure") == ids() - ids(open_only=True) == {cells[0].id}
    created = cells[1].info().created_at
    assert cells[1].id in ids(since=created, until=created)
    assert cells[1].id not in ids(since=created + timedelta(microseconds=1))


def test_a_stream_can_be_of_some_types(cell):
    one, two = cell.stream(event_type="a"), cell.stream(event_type=["a", "c"])
    cell.append_batch([NewEvent(event_type, None) for event_type in "abcab"])
    assert [[event.sequence for event in islice(stream, 2)] for stream in (one, two)] == [[1, 4], [1, 3]]
    with pytest.raises(cellq.InvalidRequest, match="event_type"):
        cell.stream(event_type="")


def test_a_stream_catches_up_follows_and_ends_with_its_cell(cell):
    waiting = cell.stream()
    say(cell, "a", "b")
    behind, live = cell.stream(1), cell.stream()
    cell.restore(sequence=1)
    assert [event.sequence for event in islice(waiting, 3)] == [1, 2, 3]
    assert [event.sequence for event in islice(behind, 2)] == [2, 3]
    assert next(live).event_type == "rewound"
    cell.delete()
    assert list(waiting) == list(behind) == list(live) == []


def test_enqueued_events_keep_their_order_among_other_calls(cell):
    for n in range(300):
        cell.enqueue("delta", n)
    cell.append("done", 300)
    cell.enqueue("delta", 301)
    assert [event.payload for event in cell.events()] == list(range(302))
    cell.flush()


def test_a_failed_enqueue_is_raised_by_flush_and_by_close(client, name):
    cell = client.create(name)
    cell.close("aborted", "Stopped")
    cell.enqueue("delta", 1)
    with pytest.raises(cellq.CellClosed):
        client.flush()
    client.flush()
    cell.enqueue("delta", 2)
    with pytest.raises(cellq.CellClosed):
        client.close()
    with pytest.raises(cellq.Unavailable, match="closed"):
        cell.info()


def test_an_export_comes_back_through_a_file(client, cell, tmp_path, monkeypatch):
    monkeypatch.setattr("cellq.cell.transfer.PART_BYTES", 2**16)
    say(cell, "a", "é" * 100_000)
    cell.set("k", AWKWARD)
    cell.restore(sequence=1)
    before, path, moved = cell.events(branch="all"), tmp_path / "cell.json", []
    assert cell.export_to(path) == path.stat().st_size
    assert client.import_cell(cell.export(), f"{cell.id}-copy").info().event_sequence == 3
    cell.delete()
    assert client.import_cell(path, progress=moved.append).events(branch="all") == before
    assert len(moved) > 2
    assert moved[-1] == path.stat().st_size
    with pytest.raises(cellq.CellExists):
        client.import_cell(io.BytesIO(path.read_bytes()))


def test_a_failed_export_leaves_the_file_as_it_was(cell, tmp_path):
    path = tmp_path / "cell.json"
    path.write_text("earlier")
    with pytest.raises(cellq.CellNotFound):
        cell.export_to(path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("cell.json", "earlier")]


def test_an_empty_filter_or_redaction_is_refused(client, cell):
    cell.append("note", "kept")
    for name in ("kind", "id_prefix", "caller_id", "forked_from"):
        with pytest.raises(cellq.InvalidRequest, match=f"{name} is empty"):
            client.list_cells(**{name: ""})
    for name in ("event_type", "turn_id"):
        with pytest.raises(cellq.InvalidRequest, match=f"{name} is empty"):
            cell.events(**{name: ""})
    with pytest.raises(cellq.InvalidRequest, match="names nothing"):
        cell.redact()
    with pytest.raises(cellq.InvalidRequest, match="names nothing"):
        cell.commit([cellq.ops.redact()])


def test_turns_say_what_events_of_any_spelling_say(cell):
    use = {"type": "tool_use", "id": "c", "name": "price", "input": {"of": "tea"}}
    cell.append("agent_message", {"content": [{"type": "thinking", "thinking": "Hm"}, use]})
    cell.append("item.function_call_output", {"call_id": "c", "output": "3"})
    cell.append("custom", [1])
    asked, answered, other = cell.turns()
    assert (asked.role, asked.reasoning, asked.calls[0].name) == ("assistant", "Hm", "price")
    assert (answered.role, answered.results[0].id, answered.results[0].text) == ("tool", "c", "3")
    assert (other.sequence, other.event_id, other.role, other.text) == (
        3,
        cell.events()[2].id,
        "other",
        "[1]",
    )
    cell.restore(sequence=1)
    assert [turn.sequence for turn in cell.turns(order="desc")] == [4, 1]
    assert cell.turns(since=1, limit=1, branch="all") == [answered]


def test_a_cleared_cell_keeps_only_its_description(client, name):
    cell = client.create(name, name="Trip", metadata={"a": 1, "derived": 2}, caller_id="ada", ttl_seconds=999)
    say(cell, "secret")
    cell.set("k", 1)
    cell.checkpoint()
    cell.commit([cellq.ops.put_record(b"r", b"v")])
    before = cell.close("success", "a summary")
    after = cell.clear()
    assert (after.name, after.metadata, after.caller_id) == ("Trip", {"a": 1}, "ada")
    assert (after.expires_at, after.outcome, after.summary) == (before.expires_at, "open", None)
    assert (cell.events(branch="all"), cell.kv(), cell.checkpoints()) == ([], {}, [])
    assert cell.read([cellq.RecordQuery(prefix=b"")]).results[0].records == []
    assert say(cell, "again")[0].sequence == 1
    with pytest.raises(cellq.CellNotFound):
        client.cell(name + "-missing").clear()


def test_a_listing_takes_a_second_kind(client, name):
    for kind in ("session", "job", "other"):
        client.create(f"{name}/{kind}", kind=kind)
    assert {info.kind for info in client.list_cells(id_prefix=name, or_kind="job")} == {"session", "job"}
