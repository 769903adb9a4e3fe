"""API keys. The bucket holds them, as hashes; Redis holds a copy that counts for one run only."""

import secrets
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Literal

import msgspec
from msgspec import Struct

from cellq_core import names
from cellq_core.errors import Unavailable
from cellq_core.identity import check_text, check_workspace
from cellq_core.link import Link, LinkError, Script
from cellq_core.positions import now_ms, rfc3339

# An operator's key writes like any other, and also sees the cluster's status.
Role = Literal["read", "write", "operator"]

_READ_ACCESS = Script("cellq_core", "read_access")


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


@dataclass(frozen=True)
class Access:
    """Who may do what, as of one moment. Revoked keys stay in `keys`, so access never opens again."""

    cluster_id: str
    # Signs tokens. It is the same on every gateway, and outlives Redis.
    signing_secret: bytes = field(repr=False)
    keys: dict[str, ApiKey]
    revoked: frozenset[str]


async def read_access(link: Link) -> Access:
    """Raises `Unavailable` unless a worker has loaded the keys in this run of Redis."""
    try:
        found = await link.script(_READ_ACCESS, [names.CLUSTER, names.KEYS, names.REVOKED], link.run)
        if not found:
            # The keys may be current, and this link's idea of the run out of date.
            await link.verify()
    except LinkError as error:
        raise Unavailable(f"The API keys cannot be read: {error}.") from None
    if not found:
        raise Unavailable("No worker has loaded the API keys from the bucket yet.")
    cluster_id, signing_secret, stored, revoked = found
    keys = [msgspec.msgpack.decode(key, type=ApiKey) for key in stored]
    return Access(
        cluster_id.decode(),
        signing_secret,
        {key.id: key for key in keys},
        frozenset(map(bytes.decode, revoked)),
    )
