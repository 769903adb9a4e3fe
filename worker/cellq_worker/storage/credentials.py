"""How obstore and Litestream borrow the credentials that `aws.py` keeps, a few seconds at a time.

Litestream drops the session token of keys in its environment, and looks for any others anew at each
registration. So it is told that it runs in a container, whose credentials are at an address on loopback.
"""

import json
import os
import secrets
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING

from cellq_worker.storage.aws import AwsSettings

if TYPE_CHECKING:
    from obstore.store import S3Credential

LOAN = timedelta(seconds=10)
# Litestream asks again this long before the time that it is given.
_LITESTREAM_MARGIN = timedelta(minutes=5)


class ObstoreCredentials:
    refresh_threshold = timedelta(0)

    def __init__(self, settings: AwsSettings) -> None:
        self._settings = settings

    def __call__(self) -> "S3Credential":
        keys = self._settings.credentials()
        return {
            "access_key_id": keys.access_key or "",
            "secret_access_key": keys.secret_key or "",
            "token": keys.token,
            "expires_at": datetime.now(UTC) + LOAN,
        }


class _Lender(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, settings: AwsSettings) -> None:
        super().__init__(("127.0.0.1", 0), _Loan)
        self.settings = settings
        # Every program on the machine can reach the port.
        self.password = secrets.token_hex(32)

    def handle_error(self, *_: object) -> None:
        """A Litestream that was stopped in the middle of a request is no news."""


class _Loan(BaseHTTPRequestHandler):
    server: _Lender
    timeout = 10

    def do_GET(self) -> None:
        given = self.headers.get("Authorization", "").encode()
        if not secrets.compare_digest(given, self.server.password.encode()):
            self.send_error(403)
            return
        try:
            keys = self.server.settings.credentials()
        except Exception as error:
            self._answer(400, code="CredentialsError", message=str(error))
            return
        self._answer(
            200,
            AccessKeyId=keys.access_key,
            SecretAccessKey=keys.secret_key,
            Token=keys.token,
            Expiration=(datetime.now(UTC) + LOAN + _LITESTREAM_MARGIN).isoformat(),
        )

    def _answer(self, status: int, **fields: str | None) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())

    def log_message(self, format: str, *_: object) -> None:
        """Requests are not logged."""


def lend_to_litestream(settings: AwsSettings) -> dict[str, str]:
    """Serve the credentials for as long as this process lives. Returns the variables that lead only there."""
    lender = _Lender(settings)
    threading.Thread(target=lender.serve_forever, args=(None,), daemon=True).start()
    return {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"http://127.0.0.1:{lender.server_address[1]}/",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN": lender.password,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
