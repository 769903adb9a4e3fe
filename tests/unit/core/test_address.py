import pytest

from cellq_core.errors import SetupError
from cellq_core.redis.address import is_redis_url, parse_address


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://", {"hosts": [("127.0.0.1", 6379)], "database": 0, "tls": None, "password": None}),
        ("redis://db.example:7000/3", {"hosts": [("db.example", 7000)], "database": 3}),
        ("redis://[::1]:7000?db=2", {"hosts": [("::1", 7000)], "database": 2}),
        ("redis://me:p%40ss@db.example", {"username": "me", "password": "p@ss"}),
        ("rediss://db.example?ssl_ca_certs=ca.pem", {"tls": {"ssl_ca_certs": "ca.pem"}}),
        ("unix:///run/my%20redis.sock?db=1", {"path": "/run/my redis.sock", "hosts": [], "database": 1}),
        (
            "redis+sentinel://:pw@a.example,b.example:26000/main/4?sentinel_password=s",
            {
                "hosts": [("a.example", 26379), ("b.example", 26000)],
                "service": "main",
                "database": 4,
                "password": "pw",
                "sentinel_password": "s",
            },
        ),
    ],
)
def test_each_form_of_url_is_understood(url, expected):
    address = parse_address(url)
    assert {name: getattr(address, name) for name in expected} == expected


@pytest.mark.parametrize(
    "url",
    [
        "http://:hunter2@db.example",
        "redis://:hunter2@db.example:port",
        "redis://:hunter2@db.example/first",
        "redis://:hunter2@db.example?colour=red",
        "redis+sentinel://:hunter2@db.example",
    ],
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(SetupError) as refusal:
        parse_address(url)
    assert "hunter2" not in str(refusal.value)


def test_an_address_never_prints_its_passwords():
    address = parse_address("redis+sentinel://:hunter2@db.example/main?sentinel_password=hunter3")
    assert "hunter" not in f"{address} {address!r}"


def test_redis_urls_are_told_from_http_ones():
    assert is_redis_url("REDIS://db.example")
    assert not is_redis_url("http://db.example")
