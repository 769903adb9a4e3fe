"""Which web pages may call the gateway.

A gateway without keys trusts whoever reaches it, and any page that the user visits can make the browser
reach loopback. So it refuses a foreign `Origin`, and also a foreign `Host`, which is how a page arrives
whose name was pointed at 127.0.0.1. With keys, a page has no authority but the key or token that it sends.
"""

import re
from functools import lru_cache
from ipaddress import ip_address

from cellq_core.errors import Forbidden, SetupError

Headers = list[tuple[bytes, bytes]]

_AUTHORITY = re.compile(rb"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::([0-9]{1,5}))?", re.IGNORECASE)
_ORIGIN = re.compile(rb"\*|[a-z][a-z0-9+.-]*://" + _AUTHORITY.pattern)
_EXPOSED = b"retry-after, preference-applied, x-cellq-incarnation, x-request-id"


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@lru_cache(maxsize=64)
def _loopback_port(authority: bytes) -> bytes | None:
    """The port of a loopback `host:port`, which may be empty, and None for any other host."""
    match = _AUTHORITY.fullmatch(authority)
    return (match[3] or b"") if match and is_loopback((match[1] or match[2]).decode()) else None


class Origins:
    def __init__(self, listed: str) -> None:
        self._listed = {origin.rstrip("/").lower().encode() for origin in listed.replace(",", " ").split()}
        for origin in self._listed:
            if not _ORIGIN.fullmatch(origin):
                raise SetupError(
                    f"CELLQ_CORS_ORIGINS holds {origin.decode()!r}; list origins such as "
                    "https://app.example.com, separated by commas."
                )

    def check_local(self, headers: dict[bytes, bytes]) -> None:
        """The check of a gateway without keys. A `*` in the list opens nothing here."""
        port = _loopback_port(headers.get(b"host", b"localhost"))
        if port is None:
            raise Forbidden("Until an API key exists, the Host header must name this machine's loopback.")
        origin = headers.get(b"origin")
        if origin is None or origin in self._listed:
            return
        page_port = _loopback_port(origin.removeprefix(b"http://")) if origin.startswith(b"http://") else None
        # A proxy on this machine changes the port, but the browser, which no page can overrule, knows better.
        proxied = page_port is not None and headers.get(b"sec-fetch-site") == b"same-origin"
        if page_port != port and not proxied:
            raise Forbidden("Until an API key exists, a page's Origin must be named in CELLQ_CORS_ORIGINS.")

    def allow(self, origin: bytes) -> Headers:
        """The headers that let a page of this origin read a response; none if it may not."""
        if origin not in self._listed and not (b"*" in self._listed and _ORIGIN.fullmatch(origin)):
            return []
        return [
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", _EXPOSED),
            (b"vary", b"origin"),
        ]

    def preflight(self, headers: dict[bytes, bytes]) -> Headers:
        if not self.allow(headers[b"origin"]):
            raise Forbidden("This Origin is not named in CELLQ_CORS_ORIGINS.")
        return [
            (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
            (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"")),
            (b"access-control-max-age", b"600"),
        ]
