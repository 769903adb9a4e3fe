"""Plain HTTP, SSE and WebSocket clients, so that these tests see just what is on the wire."""

import json
import socket
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, urlsplit

import httpx
import msgspec
from websockets.sync.client import connect

from tests.support.programs import CELLQ, clean_env, free_port, spawn, wait_until

CELLS = "/api/v1/cells"


def http(url, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False, verify=False)


def path_of(cell_id):
    return f"{CELLS}/{quote(cell_id, safe='')}"


def ok(response, status=200):
    assert response.status_code == status, response.text[:500]
    return response.json() if response.content else None


def refused(response, status, code):
    """Return the error's sentence."""
    body = ok(response, status)
    assert body["code"] == code, body
    return body["error"]


def memory_session(client):
    """The header that the memory routes need."""
    return {"x-claw-session": ok(client.post("/v1/sessions", json={"agent_id": "agent"}))["token"]}


def example(shape):
    """The least JSON of a type that a handler will be given."""
    match shape:
        case msgspec.inspect.StructType():
            return {field.encode_name: example(field.type) for field in shape.fields if field.required}
        case msgspec.inspect.ListType():
            return []
        case msgspec.inspect.IntType():
            return 1
    return "success"


def attempt(client, route, cell_id="success", **options):
    """Send the route a plausible request. Returns the status, and the body or the start of a stream."""
    values = dict.fromkeys(route.params, "success") | {"id": cell_id.replace("/", "%2F")}
    path = route.path.format_map(values)
    body = json.dumps(example(msgspec.inspect.type_info(route.body.shape))) if route.body else None
    with client.stream(route.method, path, content=body, **options) as response:
        endless = response.headers.get("content-type", "").startswith("text/event-stream")
        return response.status_code, next(response.iter_text()) if endless else response.read().decode(
            errors="replace"
        )


class Cell:
    """One cell's routes."""

    def __init__(self, client, cell_id):
        self.client, self.id, self.path = client, cell_id, path_of(cell_id)

    def create(self, **fields):
        return ok(self.client.post(CELLS, json={"id": self.id, **fields}), 201)["cell"]

    def get(self, route="", **query):
        return self.client.get(self.path + route, params=query)

    def post(self, route, headers=None, **body):
        return self.client.post(self.path + route, json=body, headers=headers)

    def post_text(self, route, text, headers=None):
        return self.client.post(self.path + route, content=text, headers=headers)

    def patch(self, **body):
        return self.client.patch(self.path, json=body)

    def delete(self, route="", headers=None):
        return self.client.delete(self.path + route, headers=headers)

    def say(self, content, event_type="user_message", **fields):
        answer = self.post("/events", event_type=event_type, payload={"content": content}, **fields)
        return ok(answer, 201)["event"]

    def fill(self, count, payload=None):
        ok(self.post("/events/batch", events=[{"event_type": "note", "payload": payload}] * count), 201)

    def contents(self):
        return [message["content"] for message in ok(self.get("/messages"))["messages"]]

    def sequences(self, **query):
        return [event["sequence"] for event in ok(self.get("/events", **query))["events"]]

    @contextmanager
    def stream(self, headers=None, **query):
        with self.client.stream("GET", f"{self.path}/stream", params=query, headers=headers) as response:
            assert response.status_code == 200, response.read()
            yield EventStream(response)

    def socket(self, origin=None, **query):
        url = self.client.base_url.copy_with(scheme="ws", raw_path=f"{self.path}/ws".encode())
        headers = {name: value for name, value in self.client.headers.items() if name == "authorization"}
        address = str(url.copy_merge_params(query))
        return connect(address, origin=origin, additional_headers=headers, proxy=None, max_size=None)


class EventStream:
    def __init__(self, response):
        self.headers = response.headers
        self._lines = response.iter_lines()

    def block(self):
        """The next block's fields, with a comment under the name "". None once the stream has ended."""
        fields = {}
        for line in self._lines:
            if not line:
                return fields
            name, _, value = line.partition(": ")
            assert name not in fields, line
            fields[name] = value
        return None

    def events(self, count):
        found = []
        while len(found) < count:
            block = self.block()
            assert block is not None, f"the stream ended after {len(found)} events"
            if "data" in block:
                found.append(json.loads(block["data"]))
                assert int(block["id"].partition(":")[0]) == found[-1]["sequence"]
        return found

    def sequences(self, count):
        return [event["sequence"] for event in self.events(count)]

    def rest(self):
        return list(iter(self.block, None))


def receive(websocket):
    return json.loads(websocket.recv(30))


def raw_connection(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)


def request_head(method, path, **headers):
    lines = [
        f"{name.replace('_', '-')}: {value}" for name, value in ({"Host": "localhost"} | headers).items()
    ]
    return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode()


def memory_bytes(pid, field="VmRSS"):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def metric(client, name):
    lines = client.get("/metrics").text.splitlines()
    return next(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"{name} "))


class GatewayProcess:
    """A `cellq gateway` with settings of its own."""

    def __init__(self, redis_url, folder, **settings):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", folder / f"gateway-{port}.log"
        env = clean_env(CELLQ_REDIS_URL=redis_url, **settings)
        self.process = spawn([CELLQ, "gateway", "--host", "127.0.0.1", "--port", port], self.log, env)

    def __enter__(self):
        try:
            wait_until(self._listens, self.log.read_text)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            raw_connection(self.url).close()
        except ConnectionRefusedError:
            return False
        return True
