"""The gateway's own settings."""

from pydantic import Field

from cellq_core import limits
from cellq_core.settings import Settings


class GatewaySettings(Settings):
    # Origins whose pages may call the gateway, separated by commas.
    cors_origins: str = ""
    bootstrap_key: str | None = Field(default=None, repr=False)
    max_requests: int = Field(default=4096, ge=1)
    max_streams: int = Field(default=4096, ge=1)
    max_body_bytes_in_flight: int = Field(default=128 * 2**20, ge=limits.REQUEST_BYTES)
    # How long a client may keep the gateway waiting, for its request or for room to write the response.
    stall_seconds: float = Field(default=60, gt=0)
