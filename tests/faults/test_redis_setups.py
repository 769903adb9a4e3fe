"""The Redis servers that cellq runs on, and those that it refuses."""

import subprocess
from contextlib import closing

import pytest

from tests.faults.load import Caller
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.programs import clean_env, find_program, free_port, run_cellq
from tests.support.redis_servers import RedisServer


def write_and_back_up(fleet):
    with closing(Caller(fleet.ports, 0)) as caller:
        assert caller.insist("POST", "/a/events", {"event_type": "t", "payload": 1})["event"]["sequence"] == 1
        assert caller.insist("POST", "/a/backup") == {"status": "backed_up"}


def test_a_fleet_runs_on_tls_with_a_password_and_never_logs_it(tmp_path):
    certificate, key, port = tmp_path / "redis.crt", tmp_path / "redis.key", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = {
        "requirepass": "p@ss/hush",
        "tls-port": str(port),
        "tls-cert-file": certificate,
        "tls-key-file": key,
        "tls-auth-clients": "no",
    }
    with RedisServer(tmp_path / "redis", options) as redis:
        redis.url = f"rediss://:p%40ss%2Fhush@127.0.0.1:{port}?ssl_ca_certs={certificate}"
        with Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket")) as fleet:
            write_and_back_up(fleet)
            fleet.wait_for(lambda: redis.call("SCARD", "rq:workers"), "the jobs to connect")
            untrusted = run_cellq("status", env=clean_env(CELLQ_REDIS_URL=redis.url.partition("?")[0]))
            fleet.stop()
    assert untrusted.returncode == 1
    assert "certificate" in untrusted.stderr
    assert "hush" not in untrusted.stderr + "".join(role.log.read_text() for role in fleet.roles)


@pytest.mark.parametrize(
    ("option", "value", "advice"),
    [
        ("appendonly", "no", "appendonly yes"),
        ("appendfsync", "everysec", "appendfsync always"),
        ("maxmemory-policy", "allkeys-lru", "maxmemory-policy noeviction"),
    ],
)
def test_a_worker_refuses_a_redis_that_could_lose_writes(tmp_path, option, value, advice):
    with RedisServer(tmp_path / "redis", {option: value}) as redis:
        env = clean_env(CELLQ_REDIS_URL=redis.url, **FileBucket(tmp_path / "bucket").settings)
        refused = run_cellq("worker", "--data", tmp_path / "worker", env=env, timeout=60)
    assert refused.returncode == 1
    (sentence,) = refused.stderr.splitlines()
    assert advice in sentence


def test_an_operator_may_say_that_durability_is_handled_elsewhere(tmp_path):
    with (
        RedisServer(tmp_path / "redis", {"appendonly": "no"}) as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "b"), CELLQ_REDIS_DURABILITY_EXTERNAL="true") as fleet,
    ):
        write_and_back_up(fleet)
