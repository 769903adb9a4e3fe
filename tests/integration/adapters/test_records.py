"""`commit` and `read` through the client, over both transports, and as plain HTTP."""

import httpx
import pytest

from cellq import CellNotFound, InvalidRequest, VersionConflict, ops
from cellq_core.api.records import RecordQuery

EVERYTHING = [RecordQuery(prefix=b"")]


def test_a_commit_is_read_back_whole(client, name):
    cell, odd = client.cell(name), {"b": "a\0\udc88", "a": 2**64}
    with pytest.raises(CellNotFound):
        cell.read(EVERYTHING)
    changes = [
        ops.append("note", odd, turn_id="t", key="k"),
        ops.set("kept", odd),
        ops.set("gone", None),
        ops.unset("gone"),
        ops.put_record(b"\0\xff", bytes(range(256))),
        ops.update(summary="done", metadata=odd),
        ops.append("note", None),
    ]
    options = {
        "expected_sequence": 0,
        "create": ops.create(kind="job", caller_id="me"),
        "idempotency_key": "a",
    }
    done = cell.commit(changes, **options)
    assert (done.results[0].event.payload, done.results[4].version, done.event_sequence) == (odd, 1, 2)
    assert cell.commit(changes, **options) == done
    info = cell.info()
    assert (info.kind, info.caller_id, info.summary, info.metadata) == ("job", "me", "done", odd)
    assert (cell.kv(), [e.payload for e in cell.events()]) == ({"kept": odd}, [odd, None])
    whole, bare = cell.read([*EVERYTHING, RecordQuery(key=b"\0\xff", values=False)]).results
    assert [r.value for r in whole.records + bare.records] == [bytes(range(256)), b""]
    with pytest.raises(VersionConflict):
        cell.commit([ops.delete_records(key=b"\0\xff", expected_version=9)])
    with pytest.raises(InvalidRequest, match="wrong type"):
        cell.commit([ops.put_record("text", b"")])


def test_a_commits_events_are_streamed_once_it_applies(client, name):
    cell = client.cell(name)
    cell.append("start", 0)
    with cell.stream(since=0) as stream:
        assert next(stream).payload == 0
        with pytest.raises(InvalidRequest, match="redact"):
            cell.commit([ops.append("secret", "x"), ops.redact([2])])
        cell.commit([ops.append("note", 1), ops.redact([1]), ops.append("note", 2)])
        assert [next(stream).payload for _ in range(2)] == [1, 2]


def test_large_records_survive_a_fork_an_export_and_an_eviction(client, name):
    cell = client.cell(name)
    cell.commit([ops.put_record(b"large", b"x" * 3_000_000), ops.put_record(b"small", b"y")])
    copies = [cell.fork(), client.import_cell(cell.export(), f"{name}-imported")]
    cell.evict()
    expected = cell.read(EVERYTHING)
    assert [len(record.value) for record in expected.results[0].records] == [3_000_000, 1]
    assert [copy.read(EVERYTHING) for copy in copies] == [expected] * 2


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("commit", '{"ops":[{"op":"create"}]}'),
        ("commit", '{"ops":[{"op":"put_record","key":"not base64","value":""}]}'),
        ("commit", '{"ops":[{"op":"delete_records","prefx":"YQ=="}]}'),
        ("commit", '{"ops":[{"op":"append","event_type":"rewound","payload":1}]}'),
        ("commit", '{"ops":[{"op":"set_kv","key":"k","value":NaN}]}'),
        ("commit", '{"ops":[],"expected_sequence":18446744073709551616}'),
        ("read", '{"queries":[{}]}'),
        ("read", '{"queries":[{"prefix":"","limit":18446744073709551616}]}'),
        ("documents", '{"put":[{"namespace":[],"key":"","value":[]}]}'),
        ("documents/read", '{"queries":[{"op":"search","filter":{"a":{"$no":1}}}]}'),
    ],
)
def test_a_bad_request_is_refused_and_stores_nothing(stack, name, route, body):
    with httpx.Client(base_url=f"{stack.url}/api/v1/cells", trust_env=False, verify=False) as http:
        response = http.post(f"/{name}/{route}", content=body)
        assert (response.status_code, response.json()["code"]) == (400, "invalid_request")
        assert http.get(f"/{name}").status_code == 404
