"""S3 and the services that give out credentials, on loopback, for what SeaweedFS cannot be made to do.

It checks which credentials a request names, but not its signature.
"""

import json
import os
import re
import ssl
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

KEYS = {"AWS_ACCESS_KEY_ID": "a-key", "AWS_SECRET_ACCESS_KEY": "a-secret"}
_TIME = "2026-01-01T00:00:00.000Z"


def use_only(monkeypatch, **variables):
    """Give this process these AWS settings, and no files but those that they name."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    nowhere = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"), os.devnull)
    for name, value in (nowhere | {"AWS_EC2_METADATA_DISABLED": "true"} | variables).items():
        monkeypatch.setenv(name, str(value))


def _xml(name, *children, **fields):
    inside = "".join(f"<{field}>{escape(str(value))}</{field}>" for field, value in fields.items())
    return f"<{name}>{inside}{''.join(children)}</{name}>"


class AwsMock(ThreadingHTTPServer):
    """Holds the bucket `cellq`. `meddle(request)` sees each request first, and is true if it has answered."""

    request_queue_size = 128

    def __init__(self, certificate=None, key=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        self.objects, self.requests, self.connections = {}, [], set()
        # The session token of each access key that is valid.
        self.valid = {KEYS["AWS_ACCESS_KEY_ID"]: None}
        self.issued, self.life_seconds = 0, 3600
        self.region = "us-east-1"
        self.meddle = lambda request: False
        self.closing = threading.Event()
        self._serials, self.writing = count(1), threading.Lock()
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate, key)
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed and time out on purpose."""

    @property
    def bucket_url(self):
        return f"s3://cellq/root?endpoint={self.url}&region=us-east-1"

    @property
    def settings(self):
        return {"CELLQ_BUCKET_URL": self.bucket_url, **KEYS}

    def issue(self):
        self.issued = serial = next(self._serials)
        self.valid[f"key-{serial}"] = f"token-{serial}"
        expiry = datetime.now(UTC) + timedelta(seconds=self.life_seconds)
        return {
            "AccessKeyId": f"key-{serial}",
            "SecretAccessKey": "a-secret",
            "SessionToken": f"token-{serial}",
            "Expiration": expiry.isoformat(),
        }


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Set by `meddle`: the pause after each 64 KiB of an upload, and after each tenth of an answer.
    pause_seconds = 0

    def log_message(self, *_):
        pass

    def handle(self):
        self.server.connections.add(self)
        with suppress(OSError):
            super().handle()
        self.server.connections.discard(self)

    def answer(self, status, body=b"", **headers):
        body = body.encode() if isinstance(body, str) else body
        self.send_response(status)
        usual = {"Content-Length": len(body), "ETag": '"1"', "Last-Modified": self.date_time_string()}
        for name, value in (usual | headers).items():
            self.send_header(name, value)
        self.end_headers()
        step = len(body) // 10 + 1 if self.pause_seconds else len(body) + 1
        for at in range(0, 0 if self.command == "HEAD" else len(body), step):
            self.wfile.write(body[at : at + step])
            self.server.closing.wait(self.pause_seconds)
        return True

    def refuse(self, status, code, **fields):
        return self.answer(status, _xml("Error", Code=code, Message=code, **fields))

    def body(self):
        if self._body is None:
            size, self._body = int(self.headers.get("Content-Length", 0)), bytearray()
            while len(self._body) < size:
                if not (piece := self.rfile.read(min(2**16, size - len(self._body)))):
                    raise ConnectionError
                self._body += piece
                time.sleep(self.pause_seconds)
        return self._body

    def _serve(self):
        url, self._body, self.pause_seconds = urlsplit(self.path), None, 0
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.bucket, _, self.key = unquote(url.path)[1:].partition("/")
        self.by_litestream = "litestream" in self.headers.get("User-Agent", "")
        self.server.requests.append((self.command, self.key))
        if not self.server.meddle(self):
            self.body()
            if self.bucket in ("", "container", "federation"):
                self._give_credentials()
            elif self._is_allowed():
                self._serve_bucket()
        self.body()

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _give_credentials(self):
        keys = self.server.issue()
        if self.bucket == "container":
            self.answer(200, json.dumps(keys | {"Token": keys["SessionToken"]}))
        elif self.bucket == "federation":
            role = {name[0].lower() + name[1:]: value for name, value in keys.items()}
            role["expiration"] = int(datetime.fromisoformat(keys["Expiration"]).timestamp() * 1000)
            self.answer(200, json.dumps({"roleCredentials": role}))
        else:
            action = dict(parse_qsl(self.body().decode()))["Action"]
            self.answer(200, _xml(f"{action}Response", _xml(f"{action}Result", _xml("Credentials", **keys))))

    def _is_allowed(self):
        scope = re.search(r"Credential=([^/]+)/\d+/([^/]+)/", self.headers.get("Authorization", ""))
        if not scope or self.server.valid.get(scope[1], "none") != self.headers.get("X-Amz-Security-Token"):
            return not self.refuse(403, "InvalidAccessKeyId")
        if scope[2] != self.server.region:
            return not self.refuse(400, "AuthorizationHeaderMalformed", Region=self.server.region)
        return self.bucket == "cellq" or not self.refuse(404, "NoSuchBucket")

    def _serve_bucket(self):
        objects = self.server.objects
        if "uploads" in self.query:
            self.answer(200, _xml("ListMultipartUploadsResult", IsTruncated="false"))
        elif "delete" in self.query:
            keys = [unescape(key) for key in re.findall("<Key>(.*?)</Key>", self.body().decode())]
            for key in keys:
                objects.pop(key, None)
            self.answer(200, _xml("DeleteResult", *(_xml("Deleted", Key=key) for key in keys)))
        elif not self.key:
            self._list()
        elif self.command == "PUT":
            with self.server.writing:
                if not (taken := "If-None-Match" in self.headers and self.key in objects):
                    objects[self.key] = bytes(self.body())
            self.refuse(412, "PreconditionFailed") if taken else self.answer(200)
        elif (data := objects.get(self.key)) is not None:
            self.answer(200, data)
        else:
            self.refuse(404, "NoSuchKey")

    def _list(self):
        prefix, entries = self.query.get("prefix", ""), {}
        for key, data in sorted(self.server.objects.copy().items()):
            if key.startswith(prefix) and key > self.query.get("start-after", ""):
                folder, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in self.query:
                    entries[folder] = _xml("CommonPrefixes", Prefix=f"{prefix}{folder}/")
                else:
                    entries[key] = _xml("Contents", Key=key, Size=len(data), LastModified=_TIME)
        self.answer(200, _xml("ListBucketResult", *entries.values(), IsTruncated="false"))
