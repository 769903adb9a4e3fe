"""A loopback server that speaks OpenAI's embeddings and chat routes, and keeps what it was asked."""

import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# Its idea of meaning: words in one group mean the same, and all other words mean next to nothing.
SYNONYMS = "tea brew", "car automobile", "dog hound"


class Asked(NamedTuple):
    path: str
    key: str | None
    body: dict
    azure_key: str | None
    at: float

    @property
    def texts(self):
        return self.body.get("input") or [self.body["messages"][-1]["content"]]


class Reply(NamedTuple):
    status: int
    body: object = {"error": "no"}
    headers: dict = {}


def completion(content, finish_reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return Reply(200, {"choices": [{"message": message, "finish_reason": finish_reason}]})


def on_word(word, reply):
    """A `rule` that gives this reply to any request that has the word in one of its texts."""
    return lambda asked: reply if any(word in text for text in asked.texts) else None


def in_turn(*replies):
    """A `rule` that gives these replies to the first requests."""
    left = iter(replies)
    return lambda asked: next(left, None)


def toy_vector(text):
    words = re.findall(r"\w+", text.lower())
    counts = [sum(word in group.split() for word in words) for group in SYNONYMS]
    return counts + [0.01] * (16 - len(counts))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        asked = Asked(
            self.path, self.headers["authorization"], body, self.headers["api-key"], time.monotonic()
        )
        server.requests.append(asked)
        if server.status != 200:
            reply = Reply(server.status, {"error": f"Incorrect key: {asked.key}"})
        elif ruled := server.rule(asked):
            reply = ruled
        elif "input" in body:
            items = [{"index": n, "embedding": toy_vector(text)} for n, text in enumerate(body["input"])]
            reply = Reply(200, {"data": items[::-1]})
        else:
            reply = completion(server.summary)
        self.send_response_only(reply.status)
        for header in reply.headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(json.dumps(reply.body).encode())

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    """`rule` sees each request, and may give a `Reply` in place of the usual one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.status, self.summary, self.requests = 200, "", []
        self.rule = in_turn()
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()
