"""Export loses nothing, and import takes what users really have and refuses the rest by name."""

import io
import json
import random
from codecs import BOM_UTF8
from copy import deepcopy

import pytest

from cellq_core import limits
from cellq_core.api.branches import MakeCheckpoint, Point, Restore
from cellq_core.api.cells import Close, Create, Delete
from cellq_core.api.events import ReadEvents, ReadMessages
from cellq_core.api.kv import DeleteKv
from cellq_core.api.transfer import Export, Import
from cellq_core.errors import CellExists, CellNotFound, InvalidRequest, TooLarge
from cellq_core.exports import exported_id
from cellq_core.json import jsonstream
from tests.unit.cell.harness import FOREVER, anonymous

TIME = "2026-03-01T10:00:00.123456789Z"


@pytest.fixture
def rich(world):
    cell = world.cell("rich")
    cell.write(Create("A name", b'{"a":[1,"]"]}', "job", "ann", ttl_seconds=1000))
    cell.append("system_message", {"content": 'a "quoted" } \\'}, key="first", turn_id="t")
    cell.set("k", {"v": 1})
    cell.write(MakeCheckpoint("early"))
    world.wait(1)
    cell.say("b", "会话")
    cell.set("gone", None)
    cell.write(DeleteKv("gone"))
    cell.write(MakeCheckpoint("late"))
    cell.write(Restore(Point(2)))
    cell.append("compaction", {"summary": "s"})
    cell.set("j", 2)
    cell.file._db.execute("INSERT INTO records VALUES (x'00ff', 3, x'fffe')")
    cell.file._cell.header.record_version = 4
    cell.file._cell.measure()
    cell.write(Close("success", "done"))
    return cell


def cellz_export():
    """As cellz 0.2 writes it after a restore, which leaves a checkpoint of events that it has deleted."""
    entry = {"cell_id": "old", "created_at": TIME}
    kinds = ["user_message", "agent_message", "rewound"]
    return {
        "meta": {"id": "old", "name": "Old", "status": "idle", "event_sequence": 3}
        | {"created_at": TIME, "updated_at": "2026-03-01T12:00:00+02:00", "metadata": {}},
        "events": [
            entry
            | {"sequence": n, "id": f"e{n}", "turn_id": None, "event_type": kind, "payload": {"content": "x"}}
            for n, kind in enumerate(kinds, 1)
        ],
        "messages": [{"id": "e1", "role": "user", "content": "x", "created_at": TIME}],
        "kv": {"plan": [1, 2]},
        "checkpoints": [entry | {"id": f"c{n}", "sequence": n, "label": "manual"} for n in (2, 7)],
    }


def test_an_export_shows_the_active_branch_with_meta_first(rich):
    export = rich.export()
    assert rich.raw(Export()).startswith(b'{"export":{"meta":')
    assert (export["meta"], export["kv"]) == (rich.meta(), rich.kv())
    assert export["messages"] == rich.read(ReadMessages())["messages"]
    assert [found["sequence"] for found in export["events"]] == [1, 2, 4, 5]
    assert [found["label"] for found in export["checkpoints"]] == ["early"]
    assert (
        export["records"]
        == rich.fork().export()["records"]
        == [{"key": "AP8=", "version": 3, "value": "//4="}]
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text,
        lambda text: BOM_UTF8 + text + b"\r\n",
        lambda text: (
            json.dumps(json.loads(text), indent=2, ensure_ascii=False).replace("\n", "\r\n").encode()
        ),
        lambda text: json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False).encode(),
        lambda text: json.dumps(json.loads(text)["export"] | {"note": [1]}, ensure_ascii=False).encode(),
    ],
    ids=["as sent", "BOM", "indented", "sorted", "unwrapped"],
)
@pytest.mark.parametrize("read_bytes", [3, 2**18])
def test_an_import_loses_nothing_however_the_file_was_saved(world, cell, rich, save, read_bytes, monkeypatch):
    monkeypatch.setattr(jsonstream, "_READ_BYTES", read_bytes)
    world.wait(5)
    saved = save(rich.raw(Export()))
    assert exported_id(io.BytesIO(saved)) == "rich"
    assert anonymous(cell.load(saved).export()) == anonymous(rich.export())
    assert cell.raw(ReadEvents()) == rich.raw(ReadEvents()).replace(b'"rich"', b'"agent"')


def test_a_cellz_export_is_imported_with_its_ids_times_and_kv(cell):
    source = cellz_export()
    cell.load(source)
    assert cell.events() == [
        found | {"cell_id": "agent", "parent_sequence": found["sequence"] - 1 or None}
        for found in source["events"]
    ]
    meta = cell.meta()
    assert (meta["status"], meta["created_at"], meta["updated_at"]) == (
        "active",
        TIME,
        "2026-03-01T10:00:00Z",
    )
    assert [found["id"] for found in cell.export()["checkpoints"]] == ["c2"]
    cell.write(Restore(Point(checkpoint_id="c2")))
    assert (cell.sequences(), cell.kv()) == ([1, 2, 4], {"plan": [1, 2]})


def test_kv_can_be_edited_once_its_history_is_removed(cell, rich):
    cell.load(changed(rich.export(), ["kv_history"], ...) | {"kv": {"k": "edited"}})
    assert (cell.kv(), cell.sequences()) == ({"k": "edited"}, rich.sequences())


def test_an_import_never_replaces_a_cell(cell, rich):
    cell.say("mine")
    with pytest.raises(CellExists):
        cell.load(rich.export())
    assert cell.sequences() == [1]


def changed(document, path, value):
    document = target = deepcopy(document)
    for step in path[:-1]:
        target = target[step]
    if value is ...:
        del target[path[-1]]
    else:
        target[path[-1]] = value
    return document


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (("events", 1), ..., "event 3 has the parent 2, which is missing"),
        (("events", 0, "parent_sequence"), 5, "event 1 has the parent 5.*cycle"),
        (("events", 1, "parent_sequence"), 2, "event 2 has the parent 2.*cycle"),
        (("events", 3), ..., "follows event 5, which is missing"),
        (("events", 1, "sequence"), 1, r"events\[1\].*earlier entry"),
        (("events", 1, "key"), "first", r"events\[1\].*earlier entry"),
        (("events", 1, "sequence"), "2", r"events\[1\].*Expected `int`"),
        (("events", 1, "sequence"), 2**63, r"events\[1\].*between"),
        (("events", 1, "event_type"), "a\nb", r"events\[1\] \(sequence 2\).*control character"),
        (("events", 1, "created_at"), "yesterday", r"events\[1\].*RFC 3339"),
        (("events", 1, "payload"), ..., r"events\[1\].*payload"),
        (("events", 2, "kv_version"), 2, "event 4 has the kv_version 2"),
        (("checkpoints", 0, "sequence"), 9, "checkpoint number 1 is at event 9"),
        (("kv_history", 0, "sequence"), 5, "KV version 2 follows an earlier event"),
        (("kv", "k"), "edited", "kv does not agree"),
        (("kv", "added"), 1, "kv has a key"),
        (("records", 0, "key"), "!", r"records\[0\]"),
        (("meta", "event_sequence"), 6, "counts 6 events, but the last is 5"),
        (("meta", "expires_at"), TIME, "has expired"),
        (("meta",), ..., "no 'meta'"),
        (("format_version",), 3, "reads up to 2"),
    ],
)
def test_a_broken_export_is_refused_by_name_and_leaves_nothing(cell, rich, path, value, message):
    with pytest.raises(InvalidRequest, match=message):
        cell.load(changed(rich.export(), path, value))
    with pytest.raises(CellNotFound):
        cell.meta()
    assert anonymous(cell.load(rich.export()).export()) == anonymous(rich.export())


@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (lambda text: text[:-40], InvalidRequest, "cut short"),
        (lambda text: text + text, InvalidRequest, "end of the document"),
        (lambda text: b"", InvalidRequest, "cut short"),
        (lambda text: text.decode().encode("utf-16"), InvalidRequest, "byte 0"),
        (lambda text: text.replace(b'"b"', b"NaN"), InvalidRequest, r"events\[1\].*NaN"),
        (lambda text: text.replace(b'"b"', b'"\xff"'), InvalidRequest, r"events\[1\]"),
        (lambda text: text.replace(b'"other_events"', b'"events"'), InvalidRequest, "twice"),
        (lambda text: text.replace(b'"b"', b"[" * 200 + b"]" * 200), TooLarge, r"events\[1\].*nested"),
        (lambda text: text.replace(b'"b"', b"[" * 100_000), TooLarge, r"events\[1\].*nested"),
    ],
)
def test_text_that_is_not_one_json_document_is_refused(cell, rich, edit, error, message):
    with pytest.raises(error, match=message):
        cell.load(edit(rich.raw(Export())))


@pytest.mark.parametrize(
    ("module", "limit"), [(limits, "CELL_BYTES"), (limits, "REQUEST_BYTES"), (jsonstream, "VALUE_BYTES")]
)
def test_an_import_is_held_to_the_limits(world, cell, module, limit, monkeypatch):
    source = world.cell()
    source.say("a", "x" * 900_000)
    monkeypatch.setattr(module, limit, 300_000)
    with pytest.raises(TooLarge, match=r"events\[1\]"):
        cell.load(source.raw(Export()))


def paths(value, path=()):
    members = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for step, member in members:
        yield (*path, step)
        yield from paths(member, (*path, step))


def test_any_damage_ends_in_a_refusal_or_in_a_cell_that_works(world, cell, rich):
    rng, export, text = random.Random(1), rich.export(), rich.raw(Export())
    times = ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59.9999999Z", "2027-01-15T08:00:00"]
    values = [
        ...,
        None,
        True,
        -1,
        0,
        1,
        2,
        3,
        4,
        5,
        2**53,
        2**64,
        1.5,
        "",
        "\0",
        "\udc88",
        [],
        {},
        [{}],
        *times,
    ]
    documents = [
        json.dumps(changed(source, path, value)).encode()
        for source in (export, cellz_export())
        for path in paths(source)
        for value in rng.sample(values, 4)
    ]
    for at in rng.sample(range(len(text)), 400):
        documents.append(
            text[:at] + rng.choice([b"", *(bytes([byte]) for byte in b'"\\{]:,0\xff')]) + text[at + 1 :]
        )
    codes, copy = set(), world.cell()
    for document in documents:
        code = cell.apply(Import(b"", seed=FOREVER), seed=document).code
        codes.add(code)
        if not code:
            cell.context()
            assert anonymous(copy.load(cell.raw(Export())).export()) == anonymous(cell.export())
            cell.write(Delete())
            copy.write(Delete())
    assert codes == {"", "invalid_request"}


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"not JSON",
        b'[{"role":"user","content":"hi"}]',
        b'{"id":"a","meta":{"id":"b"},"messages":[]}\n{"id":"c","messages":[]}\n',
        b'{"id":"a","export":true,"messages":[]}',
        b'{"id":"a","messages":[{"role":',
    ],
)
def test_other_json_is_not_taken_for_an_export(text):
    assert exported_id(io.BytesIO(text)) is None


@pytest.mark.parametrize(
    "text", [b'{"export":{"events":[', b'{"export":{"meta":{}}}', b'{"export":{"events":[]}}']
)
def test_an_export_without_an_id_is_an_error(text):
    with pytest.raises(InvalidRequest):
        exported_id(io.BytesIO(text))
