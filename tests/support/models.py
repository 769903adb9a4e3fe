"""A loopback server that speaks OpenAI's embeddings and chat routes, and keeps what it was asked."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

# Its idea of meaning: words in one group mean the same, and all other words mean next to nothing.
SYNONYMS = "tea brew", "car automobile", "dog hound"


class Asked(NamedTuple):
    path: str
    key: str | None
    body: dict


def toy_vector(text):
    words = re.findall(r"\w+", text.lower())
    counts = [sum(word in group.split() for word in words) for group in SYNONYMS]
    return counts + [0.01] * (16 - len(counts))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        server.requests.append(Asked(self.path, self.headers["authorization"], body))
        if server.status != 200:
            answer = {"error": f"Incorrect key: {self.headers['authorization']}"}
        elif self.path == "/v1/embeddings":
            items = [{"index": n, "embedding": toy_vector(text)} for n, text in enumerate(body["input"])]
            answer = {"data": items[::-1]}
        else:
            answer = {"choices": [{"message": {"role": "assistant", "content": server.summary}}]}
        self.send_response(server.status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class ModelServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.status, self.summary, self.requests = 200, "", []
        self.ended = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()
