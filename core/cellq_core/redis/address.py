"""Redis URLs: `redis://`, `rediss://`, `unix://`, and `redis+sentinel://[:password@]host:port,host:port/name`.

`rediss+sentinel://` uses TLS to both Sentinels and master. The query may hold `ssl_ca_certs`, `ssl_certfile`,
`ssl_keyfile`, `db` and `sentinel_password`.
"""

import ssl
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, unquote, urlsplit

from cellq_core.errors import SetupError

if TYPE_CHECKING:
    import redis

_SCHEMES = ("redis", "rediss", "unix", "redis+sentinel", "rediss+sentinel")
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


@dataclass(frozen=True)
class Address:
    # The server, or with `service` the Sentinels that know it. Empty for a Unix socket.
    hosts: list[tuple[str, int]]
    path: str | None
    service: str | None
    database: int
    tls: dict[str, str] | None
    username: str | None
    password: str | None = field(repr=False)
    sentinel_password: str | None = field(repr=False)

    def __str__(self) -> str:
        return self.path or ",".join(f"{host}:{port}" for host, port in self.hosts)

    def tls_context(self) -> ssl.SSLContext | None:
        if self.tls is None:
            return None
        context = ssl.create_default_context(cafile=self.tls.get("ssl_ca_certs"))
        if "ssl_certfile" in self.tls:
            context.load_cert_chain(self.tls["ssl_certfile"], self.tls.get("ssl_keyfile"))
        return context

    def blocking_client(self) -> "redis.Redis":
        """A redis-py client that never retries by itself, for RQ and other work off the command path."""
        # Importing redis-py would double the time that `import cellq` takes.
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry

        common: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 30, "protocol": 2}
        if self.tls is not None:
            common |= {"ssl": True, **self.tls}
        options = {"db": self.database, "username": self.username, "password": self.password, **common}
        if self.path:
            return redis.Redis(unix_socket_path=self.path, **options)
        if self.service is None:
            return redis.Redis(*self.hosts[0], **options)
        sentinel_options = {**common, "password": self.sentinel_password, "socket_timeout": 1}
        sentinels = redis.Sentinel(self.hosts, sentinel_kwargs=sentinel_options)
        master: redis.Redis = sentinels.master_for(self.service, **options)
        return master


def is_redis_url(url: str) -> bool:
    return url.partition("://")[0].lower() in _SCHEMES


def parse_address(url: str) -> Address:
    if not is_redis_url(url):
        raise SetupError(f"A Redis URL starts with one of {', '.join(f'{name}://' for name in _SCHEMES)}.")
    try:
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        if unknown := query.keys() - {*_TLS_OPTIONS, "db", "sentinel_password"}:
            raise SetupError(f"The Redis URL has an option that cellq does not know: {min(unknown)}.")
        unix, sentinel = parts.scheme == "unix", parts.scheme.endswith("+sentinel")
        segments = [] if unix else parts.path.split("/")[1:]
        service = unquote(segments.pop(0)) if sentinel else None
        servers = [] if unix else [urlsplit(f"//{host}") for host in parts.netloc.split("@")[-1].split(",")]
        return Address(
            hosts=[(s.hostname or "127.0.0.1", s.port or (26379 if sentinel else 6379)) for s in servers],
            path=unquote(parts.path) if unix else None,
            service=service,
            database=int(query.get("db") or "".join(segments) or 0),
            tls={k: query[k] for k in _TLS_OPTIONS if k in query} if "rediss" in parts.scheme else None,
            username=unquote(parts.username) if parts.username else None,
            password=unquote(parts.password) if parts.password else None,
            sentinel_password=query.get("sentinel_password"),
        )
    except (ValueError, IndexError):
        # The URL may hold a password, so it stays out of the message.
        raise SetupError("The Redis URL has a bad port, database number or Sentinel service name.") from None
