"""A real ONNX model in which each word has its own axis, and a loopback hub that serves such models."""

import json
import threading
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import numpy as np

WORDS = "cls", "ask", "doc", "tea", "car", "unknown"


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number // 128)


def _message(*fields):
    """Protobuf, from each field's number and value."""
    data = b""
    for number, value in fields:
        if isinstance(value, int):
            data += _varint(number * 8) + _varint(value)
        else:
            held = value.encode() if isinstance(value, str) else value
            data += _varint(number * 8 + 2) + _varint(len(held)) + held
    return data


def _port(name, kind, *dimensions):
    shape = _message(*((1, _message((1 if isinstance(size, int) else 2, size))) for size in dimensions))
    return _message((1, name), (2, _message((1, _message((1, kind), (2, shape))))))


def model_files(table=None, data_file=None, words=WORDS, pools_itself=False):
    """Its files by name. If it `pools_itself`, a text's vector is the largest of its tokens' on each axis."""
    size = len(WORDS)
    table = np.asarray(np.eye(size) if table is None else table, "<f4").tobytes()
    place = [(13, _message((1, "location"), (2, data_file))), (14, 1)] if data_file else [(9, table)]
    graph = [
        (1, _message((1, "table"), (1, "input_ids"), (2, "states"), (4, "Gather"))),
        (2, "toy"),
        (5, _message((1, size), (1, size), (2, 1), (8, "table"), *place)),
        (11, _port("input_ids", 7, "texts", "tokens")),
        (12, _port("states", 1, "texts", "tokens", size)),
    ]
    if pools_itself:
        how = (5, _message((1, "axes"), (8, 1), (20, 7))), (5, _message((1, "keepdims"), (3, 0), (20, 2)))
        graph.append((1, _message((1, "states"), (2, "sentence_embedding"), (4, "ReduceMax"), *how)))
        graph.append((12, _port("sentence_embedding", 1, "texts", size)))
    first, text = {"SpecialToken": {"id": "cls", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text],
            "pair": [first, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"cls": {"id": "cls", "ids": [0], "tokens": ["cls"]}},
        },
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(words)}, "unk_token": "unknown"},
    }
    return {
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "onnx/model.onnx": _message((1, 8), (7, _message(*graph)), (8, _message((2, 13)))),
        **({f"onnx/{data_file}": table} if data_file else {}),
    }


def declaring(pooling=None, modules=None, **about):
    files = {
        "1_Pooling/config.json": pooling,
        "modules.json": modules and [{"type": f"sentence_transformers.models.{kind}"} for kind in modules],
        "config_sentence_transformers.json": about,
    }
    return {name: json.dumps(value).encode() for name, value in files.items() if value}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, urlsplit(self.path).path.split("/")
        hub.requests.append(self.path)
        revision, name = (parts[-1], None) if parts[1] == "api" else (parts[4], "/".join(parts[5:]))
        commit = hub.main if revision == "main" else revision
        files = hub.commits.get(commit, {})
        listing = {"id": "toy/model", "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        data = files.get(name, b"") if name else json.dumps(listing).encode()
        self.send_response(200 if files and data else 404)
        headers = {"x-repo-commit": commit, "etag": sha1(data).hexdigest(), "content-length": len(data)}
        for header in (headers | ({} if data else {"x-error-code": "EntryNotFound"})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    """Every repository has the same commits."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.main, self.commits, self.requests = "", {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def push(self, files, commit=None):
        self.main = commit or sha1(repr(files).encode()).hexdigest()
        self.commits[self.main] = files
        return self.main

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
