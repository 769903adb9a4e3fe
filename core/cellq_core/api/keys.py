"""API keys. The bucket holds them, as hashes."""

import secrets
from hashlib import sha256

from msgspec import Struct

from cellq_core.api.base import Role
from cellq_core.identity import check_text, check_workspace
from cellq_core.positions import now_ms, rfc3339


class ApiKey(Struct, frozen=True):
    id: str
    digest: str
    workspace: str
    role: Role
    label: str
    created_at: str


def new_secret() -> str:
    return f"cq_{secrets.token_urlsafe(32)}"


def digest_secret(secret: str) -> str:
    return sha256(secret.encode(errors="surrogatepass")).hexdigest()


def describe_key(secret: str, workspace: str, role: Role, label: str = "") -> ApiKey:
    digest = digest_secret(secret)
    label = check_text("label", label, 256)
    return ApiKey(digest[:16], digest, check_workspace(workspace), role, label, rfc3339(now_ms()))
