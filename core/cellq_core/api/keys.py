"""API keys, which the bucket holds as hashes, and what a cell token may be limited to."""

import secrets
from hashlib import sha256
from typing import Literal

from msgspec import Struct

from cellq_core import limits
from cellq_core.api.base import Role
from cellq_core.errors import InvalidRequest
from cellq_core.identity import DEFAULT_WORKSPACE, check_label, check_text, check_workspace
from cellq_core.positions import now_ms, rfc3339

BOOTSTRAP_LABEL = "bootstrap"
TokenScope = Literal["events", "streams", "all"]
# A token holds its event types, and has to fit in a URL.
_TOKEN_EVENT_TYPES = 64


class ApiKey(Struct, frozen=True):
    id: str
    digest: str
    workspace: str
    role: Role
    label: str
    created_at: str

    @property
    def is_bootstrap(self) -> bool:
        """Whether it came from `CELLQ_BOOTSTRAP_KEY`."""
        return (self.workspace, self.role, self.label) == (DEFAULT_WORKSPACE, "operator", BOOTSTRAP_LABEL)


def new_secret() -> str:
    return f"cq_{secrets.token_urlsafe(32)}"


def digest_secret(secret: str) -> str:
    return sha256(secret.encode(errors="surrogatepass")).hexdigest()


def describe_key(secret: str, workspace: str, role: Role, label: str = "") -> ApiKey:
    digest = digest_secret(secret)
    label = check_text("label", label, 256)
    return ApiKey(digest[:16], digest, check_workspace(workspace), role, label, rfc3339(now_ms()))


def check_token_types(event_types: list[str] | None) -> None:
    if event_types is None:
        return
    if not 1 <= len(event_types) <= _TOKEN_EVENT_TYPES:
        raise InvalidRequest(f"Give 1 to {_TOKEN_EVENT_TYPES} event_types, or leave them out to show all.")
    for event_type in event_types:
        check_label("event_type", event_type, 4 * limits.EVENT_TYPE_CHARACTERS)
