"""The Redis servers that cellq runs on, and those that it refuses."""

import socketserver
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from cellq_core.redis.connection import ACL_RULES
from tests.faults.load import Caller
from tests.faults.mistakes import refusal_of
from tests.support.buckets import FileBucket
from tests.support.fleet import Fleet
from tests.support.programs import ROOT, clean_env, find_program, free_port, run_cellq
from tests.support.redis_servers import RedisServer

EVENT = {"event_type": "t", "payload": 1}


def refusal_of_a_worker(folder, redis_url, **settings):
    env = clean_env(CELLQ_REDIS_URL=redis_url, **FileBucket(folder / "bucket").settings, **settings)
    return refusal_of(run_cellq("worker", "--data", folder / "worker", env=env, timeout=60))


def write_and_back_up(fleet):
    with closing(Caller(fleet.ports, 0)) as caller:
        assert caller.insist("POST", "/a/events", EVENT)["event"]["sequence"] == 1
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
        ("io-threads", "4", "io-threads 1"),
    ],
)
def test_a_worker_refuses_a_redis_that_could_lose_writes(tmp_path, option, value, advice):
    with RedisServer(tmp_path / "redis", {option: value}) as redis:
        env = clean_env(CELLQ_REDIS_URL=redis.url, **FileBucket(tmp_path / "bucket").settings)
        refused = run_cellq("worker", "--data", tmp_path / "worker", env=env, timeout=60)
    assert refused.returncode == 1
    (sentence,) = refused.stderr.splitlines()
    assert advice in sentence


@pytest.mark.parametrize("external", ["true", "false"])
def test_a_managed_redis_that_evicts_is_refused_and_no_setting_is_advised(tmp_path, external):
    with RedisServer(tmp_path / "redis", {"maxmemory-policy": "allkeys-lru"}) as redis:
        as_user(redis, f"{ACL_RULES} -config")
        sentence = refusal_of_a_worker(tmp_path, redis.url, CELLQ_REDIS_DURABILITY_EXTERNAL=external)
    assert "`maxmemory-policy noeviction`" in sentence
    assert "EXTERNAL" not in sentence


def test_an_operator_may_say_that_durability_is_handled_elsewhere(tmp_path):
    with (
        RedisServer(tmp_path / "redis", {"appendonly": "no"}) as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "b"), CELLQ_REDIS_DURABILITY_EXTERNAL="true") as fleet,
    ):
        write_and_back_up(fleet)


def test_writes_are_refused_once_redis_has_been_restarted_with_io_threads(tmp_path):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), CELLQ_SHARDS="1") as fleet,
        closing(Caller(fleet.ports, 0)) as caller,
    ):
        redis.kill()
        redis.options["io-threads"] = "4"
        redis.start()
        status, answer = caller.request("POST", "/a/events", EVENT)
        assert (status, "`io-threads 1`" in answer.get("error", "")) == (503, True)


@pytest.mark.parametrize("how", ["restarted", "reconfigured"])
def test_writes_are_refused_with_the_cause_while_redis_does_not_fsync(tmp_path, how):
    with (
        RedisServer(tmp_path / "redis") as redis,
        Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), CELLQ_LEASE_SECONDS="1") as fleet,
        closing(Caller(fleet.ports, 0)) as caller,
    ):
        caller.insist("POST", "/a/events", EVENT)
        if how == "restarted":
            redis.kill()
            redis.options["appendonly"] = "no"
            redis.start()
        else:
            redis.call("CONFIG", "SET", "appendonly", "no")
            fleet.wait_for_status(lambda shard: shard.problems, "the workers to notice")
        status, answer = caller.request("POST", "/a/events", EVENT)
        assert (status, answer["code"]) == (503, "unavailable")
        assert "`appendonly yes`" in answer["error"]
        fleet.wait_for_status(lambda shard: "`appendonly yes`" in str(shard.problems), "the cause")
        assert len(caller.insist("GET", "/a/events")["events"]) == 1
        caller.insist("POST", "/a/backup")

        redis.call("CONFIG", "SET", "appendonly", "yes")
        assert caller.insist("POST", "/a/events", EVENT)["event"]["sequence"] == 2


def as_user(redis, rules):
    redis.call("ACL", "SETUSER", "cellq", "on", ">hush", *rules.split())
    redis.url = f"redis://cellq:hush@127.0.0.1:{redis.port}"


def test_the_documented_acl_is_enough_for_writes_keys_and_erasure(tmp_path):
    assert ACL_RULES in (ROOT / "docs/operations.md").read_text()
    with RedisServer(tmp_path / "redis") as redis:
        as_user(redis, ACL_RULES)
        settings = {"CELLQ_SHARDS": "1", "CELLQ_ERASE_SECONDS": "10", "CELLQ_LEASE_SECONDS": "1"}
        with Fleet(tmp_path, redis, FileBucket(tmp_path / "bucket"), **settings) as fleet:
            write_and_back_up(fleet)
            with closing(Caller(fleet.ports, 0)) as caller:
                caller.insist("DELETE", "/a")
            fleet.wait_for_status(lambda shard: not shard.pending_erasures, "the erasure")
            assert fleet.cli("keys", "create").returncode == 0
            fleet.stop()
        assert redis.call("ACL", "LOG") == []


@pytest.mark.parametrize("rule", ["-info", "-eval", "-xrange", "resetchannels", "resetkeys"])
def test_a_worker_names_the_acl_that_it_needs(tmp_path, rule):
    with RedisServer(tmp_path / "redis") as redis:
        as_user(redis, f"{ACL_RULES} {rule}")
        assert ACL_RULES in refusal_of_a_worker(tmp_path, redis.url)


def test_a_worker_says_that_it_needs_info(tmp_path):
    (config := tmp_path / "redis.conf").write_text('rename-command INFO ""')
    with RedisServer(tmp_path / "redis", {"include": config}) as redis:
        assert "no INFO command" in refusal_of_a_worker(tmp_path, redis.url)


@pytest.mark.parametrize("field", ["run_id", "master_replid"])
def test_a_worker_names_what_the_servers_info_lacks(tmp_path, field):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            fields = {"redis_version": "7.2.0", "role": "master", "run_id": "1", "master_replid": "2"}
            text = "".join(f"{name}:{value}\r\n" for name, value in fields.items() if name != field)
            while self.request.recv(4096):
                self.request.sendall(f"${len(text)}\r\n{text}\r\n".encode())

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server, ThreadPoolExecutor(1) as thread:
        thread.submit(server.serve_forever, 0.05)
        try:
            sentence = refusal_of_a_worker(tmp_path, f"redis://127.0.0.1:{server.server_address[1]}")
        finally:
            server.shutdown()
    assert f"its INFO has no {field}" in sentence
