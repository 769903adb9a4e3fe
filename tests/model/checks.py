"""Comparisons of the cluster with the model, which steps share, and which end a run and follow a fault."""

import io
import json
from base64 import b64decode

from cellq import RecordQuery
from tests.model.graphs import config_of, shape_of
from tests.model.model import History, Store, Thread, words_of
from tests.model.values import words_in

SUMMARY_TYPE = "job_summary"
SCRATCH_ID = "scratch"


def exact(value):
    """`==` takes 1 for 1.0, and ignores the order of keys."""
    return json.dumps(value)


def brief(event):
    return (
        event.sequence,
        event.parent_sequence,
        event.id,
        event.event_type,
        event.turn_id,
        exact(event.payload),
    )


def check_events(found, expected):
    assert list(map(brief, found)) == list(map(brief, expected))


def check_info(info, cell):
    for name in ("id", "name", "kind", "caller_id", "outcome", "summary", "idle_seconds"):
        assert getattr(info, name) == getattr(cell, name), f"the {name} of {cell.id!r}"
    assert exact(info.metadata) == exact(cell.metadata)
    assert (info.status == "terminated", info.ended_at is not None) == (cell.is_closed, cell.is_closed)
    assert (info.forked_from and info.forked_from.cell_id) == cell.forked_from
    if cell.idle_seconds is None:
        assert (info.expires_at is not None) == cell.has_ttl
    if isinstance(cell.content, History):
        assert info.event_sequence == cell.content.sequence


def check_kv(handle, history):
    found = {key: exact(value) for key, value in handle.kv().items()}
    assert found == {key: exact(write.value) for key, write in history.kv.items()}


def check_records(handle, records, *prefixes):
    pages = handle.read([RecordQuery(prefix=prefix) for prefix in prefixes or [b""]]).results
    assert {r.key: (r.version, r.value) for page in pages for r in page.records} == records


def check_conversation(s, cell):
    """As LangGraph reads the thread, and as the cell's own readers do."""
    state = s.access.graphs[shape_of(cell.id)].get_state(config_of(cell.id))
    assert tuple((each.id, each.content) for each in state.values.get("messages", ())) == cell.content.state
    shown = [message.content for message in s.client.cell(cell.id).messages()]
    assert shown == [text for _, text in cell.content.state]


def check_items(s, store):
    found = s.access.store().search((), limit=1000)
    assert {(i.namespace, i.key): exact(i.value) for i in found} == {
        name: exact(value) for name, (value, _) in store.items.items()
    }


def check_content(s, cell):
    handle, content = s.client.cell(cell.id), cell.content
    if isinstance(content, Thread):
        check_conversation(s, cell)
        check_records(handle, content.records, b"pdf/", b"contract.")
    elif isinstance(content, Store):
        check_items(s, content)
    else:
        check_events(handle.events(), content.active)
        check_kv(handle, content)
        check_records(handle, content.records)


def _comparable(document):
    """An export without what an import under another id changes."""
    export = document["export"]
    meta = export["meta"] | {"id": None}
    meta["name"] = None if meta["name"] == export["meta"]["id"] else meta["name"]
    sections = {
        name: [{key: value for key, value in entry.items() if key != "cell_id"} for entry in section]
        for name, section in export.items()
        if isinstance(section, list)
    }
    return {name: exact(part) for name, part in (export | sections | meta).items() if name != "meta"}


def check_export(s, cell):
    """The export has the model's words and no others, and imports equal."""
    s.client.cell(cell.id).export_to(file := io.BytesIO())
    document = json.loads(file.getvalue())
    records = b" ".join(b64decode(record["value"]) for record in document["export"].get("records", ()))
    assert words_in(document) | words_in(records) == words_of(cell)
    copy = s.client.import_cell(io.BytesIO(file.getvalue()), SCRATCH_ID)
    assert _comparable(copy.export()) == _comparable(document)
    copy.delete(now=True)


def check_file(s, cell):
    s.client.cell(cell.id).export_to(file := io.BytesIO(), format="sqlite")
    assert file.getvalue().startswith(b"SQLite format 3\0")
    assert words_in(file.getvalue()) <= words_of(cell)


def check_listing(found, cells):
    assert sorted(info.id for info in found) == sorted(cell.id for cell in cells)
    by_id = {cell.id: cell for cell in cells}
    for info in found:
        check_info(info, by_id[info.id])


def check_trash(found, trash):
    """Copies of one id come from the latest. Cells that went together may come in any order."""
    assert [each.deleted_at for each in found] == sorted((each.deleted_at for each in found), reverse=True)
    found = sorted(found, key=lambda each: each.id)[::-1]
    trash = sorted(trash, key=lambda each: each.cell.id, reverse=True)
    assert [(each.id, each.cause) for each in found] == [(each.cell.id, each.cause) for each in trash]
    for info, each in zip(found, trash, strict=True):
        check_info(info, each.cell)


def check_search(s, word, caller_id=None):
    hits = s.client.search(word, limit=None, caller_id=caller_id)
    assert not hits.unread_cells
    cells = [cell for cell in s.space.cells.values() if caller_id in (None, cell.caller_id)]
    assert {hit.cell_id for hit in hits} == {c.id for c in cells if word in words_of(c.content.said())}


def is_visible(memory, caller_id):
    return caller_id == "*" or memory.caller_id in (None, caller_id)


def check_memories(found, expected):
    """`expected` has a `Memory` by its id. Summaries come by a job, and have checks of their own."""
    assert {
        m.id: (m.content, m.caller_id, m.memory_type, tuple(m.tags), exact(m.metadata))
        for m in found
        if m.memory_type != SUMMARY_TYPE
    } == {id: (m.content, m.caller_id, m.type, m.tags, exact(m.metadata)) for id, m in expected.items()}


def check_branch(s, name):
    check_memories(s.access.memory("*", name).memories(), s.space.branches[name].memories)


def check_lock_and_wakes(handle, cell):
    assert (handle.holder() is not None) == (cell.lock is not None)
    found = {wake.id: (wake.queue, wake.at, wake.state == "due") for wake in handle.wakes()}
    assert found == {id: (wake.queue, wake.at, wake.is_due) for id, wake in cell.wakes.items()}


def check_workspace(s):
    check_listing(s.client.list_cells(kind="*"), s.space.cells.values())
    check_trash(s.client.trash(), s.space.trash)
    for cell in s.space.cells.values():
        check_content(s, cell)
        check_lock_and_wakes(s.client.cell(cell.id), cell)
        check_export(s, cell)
    assert [branch.name for branch in s.access.memory(None).branches()] == list(s.space.branches)
    for name in s.space.branches:
        check_branch(s, name)
    assert s.client.retention().idle_seconds == s.space.retention_seconds


def check_shards(s):
    """A shard that is too slow to answer reads as unowned, so this asks until each has answered."""

    def read():
        shards = s.cluster.get_as_operator("/api/v1/cluster").json()["shards"]
        for shard in shards:
            assert not any(shard[name] for name in ("parked", "dead_letters", "possible_loss")), shard
            assert shard["state"] != "stopped", shard
        return all(shard["state"] == "serving" and not shard["problems"] for shard in shards)

    s.cluster.fleet.wait_for(read, "every shard to serve, with no problem")
