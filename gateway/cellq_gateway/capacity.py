"""What one gateway takes on at a time. Past a limit it refuses at once, so that memory stays bounded."""

from collections.abc import Iterator
from contextlib import contextmanager

from cellq_core.errors import Unavailable
from cellq_gateway.settings import GatewaySettings


class Capacity:
    def __init__(self, settings: GatewaySettings) -> None:
        self._settings = settings
        self.requests = 0
        self.streams = 0
        self.body_bytes = 0

    def take_request(self) -> None:
        if self.requests >= self._settings.max_requests:
            raise _busy(f"{self.requests} requests in flight", "CELLQ_MAX_REQUESTS")
        self.requests += 1

    def take_bytes(self, size_bytes: int) -> None:
        if self.body_bytes + size_bytes > self._settings.max_body_bytes_in_flight:
            raise _busy(f"{self.body_bytes} bytes of requests in flight", "CELLQ_MAX_BODY_BYTES_IN_FLIGHT")
        self.body_bytes += size_bytes

    @contextmanager
    def stream(self) -> Iterator[None]:
        if self.streams >= self._settings.max_streams:
            raise _busy(f"{self.streams} open streams", "CELLQ_MAX_STREAMS")
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1


def _busy(load: str, setting: str) -> Unavailable:
    return Unavailable(f"This gateway has {load}, and {setting} allows no more; try again shortly.")
