"""What an operator can see of single requests: their ids, the audit, and traces."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from cellq import CellNotFound, Client, ops
from tests.integration.gateway.helpers import Cell, http, ok, raw_connection
from tests.support.programs import clean_env, free_port, run_cellq, wait_until

SECRET = "a-secret-payload"


def lines(stack, logger):
    found = [json.loads(line) for line in stack.output().splitlines() if line.startswith("{")]
    return [line for line in found if line["logger"].startswith(logger)]


def test_every_answer_has_an_id_of_its_own_or_the_callers(stack, cell):
    answers = [
        cell.post("/events", event_type="note", payload=1),
        cell.get(),
        cell.get("/export"),
        cell.get("/no"),
    ]
    answers += [cell.client.get("/"), cell.client.head("/health"), cell.post("/close")]
    with cell.stream() as stream, cell.socket() as socket:
        ids = [each.headers["x-request-id"] for each in (*answers, stream, socket.response, cell.delete())]
    assert len(set(ids)) == len(ids)
    for given, is_kept in (("Root=1-67891233-abcdef", True), ('a" "b', False), ("x" * 129, False)):
        answered = cell.client.get("/health", headers={"X-Request-Id": given}).headers["x-request-id"]
        assert (answered == given) == is_kept
    with raw_connection(stack.url) as connection:
        connection.sendall(b"not HTTP\r\n\r\n")
        assert b"\r\nx-request-id: " in connection.recv(4096)


def test_the_log_and_the_python_error_name_the_request(new_stack):
    stack = new_stack(CELLQ_LOG_LEVEL="debug")
    with Client(stack.url) as client, pytest.raises(CellNotFound) as missing:
        client.cell("missing").info()
    (line,) = [line for line in lines(stack, "cellq_gateway") if line.get("status") == 404]
    assert line["route"] == "GET /api/v1/cells/{id}"
    assert line["request_id"] in missing.value.__notes__[0]


def test_the_audit_names_key_and_cell_at_any_log_level_and_never_a_payload(new_stack):
    stack = new_stack(CELLQ_LOG_LEVEL="error")
    key = json.loads(stack.cli("keys", "create", "--workspace", "red", "--json").stdout)
    with http(stack.url, key["key"]) as web, Client(stack.redis_url, workspace="red") as direct:
        cell, copy = Cell(web, 'a "b" é'), Cell(web, "copy")
        cell.say(SECRET)
        ok(cell.post("/kv", key=SECRET, value=SECRET))
        answers = [
            copy.post_text("/import", cell.get("/export").content),
            cell.delete(f"/kv/{SECRET}"),
            cell.post("/restore", sequence=1),
            cell.post("/redact", sequences=[1]),
            cell.post("/redact", sequences=[99]),
            cell.delete(headers={"Idempotency-Key": "once"}),
        ]
        ok(cell.delete(headers={"Idempotency-Key": "once"}), 204)
        direct.cell("copy").commit(
            [ops.append("note", SECRET), ops.redact([1]), ops.delete_records(prefix=b"")]
        )
    stack.cli("keys", "revoke", key["id"])

    added, *changes, committed, revoked = lines(stack, "cellq.audit")
    assert [(line["message"], line["cell_id"], line["outcome"]) for line in changes] == [
        ("import", "copy", "applied"),
        *((action, cell.id, "applied") for action in ("delete_kv", "restore", "redact")),
        ("redact", cell.id, "entry_not_found"),
        ("delete", cell.id, "applied"),
    ]
    assert [line["request_id"] for line in changes] == [answer.headers["x-request-id"] for answer in answers]
    assert {(line["key_id"], line["workspace"]) for line in changes} == {(key["id"], "red")}
    assert (committed["message"], committed["key_id"]) == ("delete_records redact", None)
    assert (added["message"], added["subject_key_id"], added["role"]) == ("add_key", key["id"], "write")
    assert (revoked["message"], revoked["subject_key_id"]) == ("revoke_key", key["id"])
    assert SECRET not in stack.output()
    assert key["key"] not in stack.output()


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append(body)
        for sent in ExportTraceServiceRequest.FromString(body).resource_spans:
            (service,) = [
                each.value.string_value for each in sent.resource.attributes if each.key == "service.name"
            ]
            self.server.spans += [(service, span) for scope in sent.scope_spans for span in scope.spans]
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


AGENT = f"""
import os
from opentelemetry import trace
from cellq import Client
from cellq_core.tracing import configure_tracing

configure_tracing("agent")
with Client() as web, Client(os.environ["CELLQ_REDIS_URL"]) as direct:
    with trace.get_tracer("test").start_as_current_span("turn"):
        web.cell("traced").append("note", {SECRET!r})
        direct.cell("traced").events()
        web.cell("missing").exists()
"""


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.spans, server.bodies = [], []
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.shutdown()


def test_a_trace_runs_from_the_client_to_the_worker(collector, new_stack):
    tracing = {
        "OTEL_TRACES_EXPORTER": "otlp_proto_http",
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "NO_PROXY": "127.0.0.1",
    }
    stack = new_stack(**tracing)
    subprocess.run([sys.executable, "-c", AGENT], env=stack.env, check=True, timeout=60)

    def chains():
        by_id = {span.span_id: (service, span) for service, span in collector.spans}

        def chain(span_id):
            service, span = by_id.get(span_id, (None, None))
            return [*chain(span.parent_span_id), f"{service}: {span.name}"] if span else []

        found = [chain(span.span_id) for service, span in collector.spans if service == "cellq-worker"]
        return [each[1:] for each in found if each[0] == "agent: turn"]

    wait_until(lambda: len(chains()) == 3, lambda: collector.spans, 30)
    assert sorted(chains()) == [
        [
            "agent: cellq append_event",
            "cellq-gateway: POST /api/v1/cells/{id}/events",
            "cellq-worker: append",
        ],
        ["agent: cellq get_cell", "cellq-gateway: GET /api/v1/cells/{id}", "cellq-worker: get_cell"],
        ["agent: cellq get_events", "cellq-worker: read_events"],
    ]
    failures = [
        a.value.string_value for _, s in collector.spans for a in s.attributes if a.key == "error.type"
    ]
    assert failures == ["cell_not_found"] * 3
    assert all(0 < span.end_time_unix_nano - span.start_time_unix_nano < 60e9 for _, span in collector.spans)
    assert SECRET.encode() not in b"".join(collector.bodies)
    stack.stop()


def test_an_exporter_that_is_not_installed_is_named_at_the_start():
    env = clean_env(OTEL_TRACES_EXPORTER="nonesuch", CELLQ_REDIS_URL=f"redis://127.0.0.1:{free_port()}")
    run = run_cellq("gateway", "--port", free_port(), env=env)
    assert (run.returncode, "nonesuch" in run.stderr, "Traceback" in run.stderr) == (1, True, False)
