"""The routes that the client has no method for, and requests that it cannot make."""

from cellq.adapters.langgraph import CellqEmbeddings
from cellq.transports.call import segment
from tests.model import checks
from tests.model.cluster import MEMORY_PREFIX
from tests.model.step import HTTP, step
from tests.model.steps.memories import new_memory
from tests.model.values import SESSION_IDS


@step(1, HTTP, slow=True)
def ask_about_the_gateway(s):
    def get(path):
        return s.access.http.get(path).raise_for_status()

    assert get("/health").json()["status"] == "ok"
    assert get("/api/v1/whoami").json() == {"workspace": s.space.name, "role": "write"}
    assert "/api/v1/cells" in get("/openapi.json").json()["paths"]
    assert "main.js" in get("/").text
    assert "import" in get("/console/main.js").text
    assert "cellq_shard_serving" in s.cluster.get_as_operator("/metrics").text
    assert s.access.http.get("/metrics").status_code == 403
    assert len(CellqEmbeddings(s.client).embed_query(s.values.text(1000))) == 16


@step(1, HTTP)
def ask_for_the_status(s):
    checks.check_shards(s)


@step(1, HTTP, slow=True)
def use_a_memory_session(s):
    for prefix in ("/v1", f"{MEMORY_PREFIX}/v1"):
        _use_a_memory_session(s, prefix)


def _use_a_memory_session(s, prefix):
    headers, trunk, new = {}, s.space.branches["trunk"], new_memory(s, s.caller())

    def call(method, path, **body):
        answer = s.access.http.request(method, prefix + path, content=checks.exact(body), headers=headers)
        return answer.raise_for_status().content and answer.json()

    assert call("GET", "/health")["ok"]
    session = call("POST", "/sessions", agent_id="6f1c0a52-3b1e-4c57-9d0e-5a7b8c9d0e1f")
    headers["x-claw-session"] = session["token"]
    assert call("GET", "/sessions/me")["id"] == session["id"]
    assert call("GET", "/branches/trunk")["name"] == "trunk"
    transaction = f"/tx/{call('POST', '/tx')['tx_id']}"
    staged = call("POST", f"{transaction}/memories/typed", **vars(new))
    call("POST", f"{transaction}/commit")
    trunk.memories[staged["memory_id"]] = new
    call("DELETE", f"/sessions/{session['id']}")
    assert s.access.http.get(f"{prefix}/memories", headers=headers).status_code == 401


@step(1, HTTP)
def send_a_field_twice(s):
    body = rb'{"event_type":"a","event_type":"b","turn_id":"t\u003a1","payload":{}}'
    answer = s.access.http.post(f"/api/v1/cells/{segment(s.pick(SESSION_IDS))}/events", content=body)
    assert (answer.status_code, answer.json()["code"]) == (400, "invalid_request")
