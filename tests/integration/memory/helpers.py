"""A plain HTTP client with a memory session, so that these tests see just what is on the wire."""

from tests.integration.gateway.helpers import http, ok


class Agent:
    def __init__(self, url, key=None, name="tester", branch=None, **session):
        self.http = http(url, key)
        self.session = ok(self.http.post("/v1/sessions", json={"agent_id": name, **session}))
        self.http.headers.update(
            {"x-agent-id": self.session["agent_id"], "x-claw-session": self.session["token"]}
        )
        self.branch = branch

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()

    def call(self, method, path, body=None, headers=None, **query):
        if self.branch and path.startswith(("/memories", "/tx")):
            query = {"branch": self.branch, **query}
        return self.http.request(method, f"/v1{path}", json=body, params=query, headers=headers)

    def get(self, path, **query):
        return self.call("GET", path, **query)

    def post(self, path, **body):
        return self.call("POST", path, body or None)

    def remember(self, content, **about):
        return ok(self.post("/memories", content=content, **about))["memory_id"]

    def contents(self, **query):
        return [memory["content"] for memory in ok(self.get("/memories", **query))]

    def search(self, q, semantic=True, **query):
        return [hit["content"] for hit in ok(self.get("/memories/search", q=q, semantic=semantic, **query))]


def failed(response, status, error):
    """Return the error's sentence."""
    body = ok(response, status)
    assert body["error"] == error, body
    return body["detail"]
