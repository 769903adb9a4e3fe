"""Requests generated from the OpenAPI document, valid and not, never make the gateway fail."""

import subprocess

from tests.integration.gateway.helpers import http, memory_session, ok
from tests.support.programs import clean_env, find_program


def test_the_document_describes_the_routes(client):
    document = ok(client.get("/openapi.json"))
    append = document["paths"]["/api/v1/cells/{id}/events"]["post"]
    assert append["responses"].keys() == {"201", "202", "default"}
    body = append["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    assert {"/v1/branches/by-name/{branch}", "/v1/tx/{tx_id}/memories/typed"} < document["paths"].keys()
    assert document["components"]["schemas"][body]["required"] == ["event_type", "payload"]


def test_generated_requests_get_no_5xx_and_answers_that_fit_the_document(new_stack, tmp_path):
    stack = new_stack(CELLQ_SHARDS="2", CELLQ_EMBEDDING_MODEL=tmp_path)
    with http(stack.url) as client:
        session = memory_session(client)["x-claw-session"]
    # Most requests go to one cell, which they create, close and delete, so that they get past a 404.
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.id" = "fuzzed"\n"query.semantic" = "false"\n"query.wait_seconds" = "0"\n'
    )
    options = {
        "--checks": "not_a_server_error,response_schema_conformance,content_type_conformance",
        "--phases": "fuzzing",
        "--max-examples": "8",
        "--header": f"x-claw-session:{session}",
        "--seed": "1",
        "--generation-database": "none",
        "--suppress-health-check": "all",
        # A stream never ends, and this stack has no model to embed with.
        "--exclude-path-regex": "/(stream|embeddings)$",
    }
    command = [find_program("schemathesis"), "run", f"{stack.url}/openapi.json"]
    command += [f"{name}={value}" for name, value in options.items()]
    env = clean_env(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    run = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0, run.stdout[-6000:] + run.stderr[-2000:]
    assert "Traceback" not in stack.output()
