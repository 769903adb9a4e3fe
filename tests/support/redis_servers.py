"""Real Redis servers on loopback: one alone, or a master and its replica under three Sentinels."""

import shutil
from contextlib import suppress

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cellq_ops.redis_server import redis_command
from tests.support.programs import find_program, free_port, spawn, wait_until

PASSWORD = "a-test-password"


def call(port, *command, password=None, **options):
    """Run one command. None means that the server did not answer it."""
    settings = {"retry": Retry(NoBackoff(), 0), "socket_timeout": 10, "protocol": 2, "decode_responses": True}
    with (
        suppress(redis.ConnectionError, redis.TimeoutError),
        redis.Redis("127.0.0.1", port, password=password, **settings, **options) as client,
    ):
        return client.execute_command(*command)
    return None


class RedisServer:
    """Durable unless `options`, which are named as in redis.conf, say otherwise."""

    def __init__(self, folder, options=None, env=None):
        self.folder, self._env = folder, env
        self.port = free_port()
        self.options = {"bind": "127.0.0.1", "port": str(self.port), "dir": str(folder), **(options or {})}
        self.url = f"redis://127.0.0.1:{self.port}"
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self, master=None):
        self.folder.mkdir(parents=True, exist_ok=True)
        command = redis_command(find_program("redis-server", "valkey-server"), self.options)
        if master:
            command += ["--replicaof", "127.0.0.1", master.port]
        log = self.folder.with_suffix(".log")
        self.process = spawn(command, log, self._env)
        wait_until(lambda: self.call("PING"), lambda: f"Redis to start:\n{log.read_text()[-2000:]}")
        return self

    def call(self, *command):
        return call(self.port, *command, password=self.options.get("requirepass"))

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.folder)


class SentinelSet:
    """Stands in for a `RedisServer`, whose methods act on the master.

    The Sentinels are patient except during `fail_over`, so that a test says when Redis's data is at risk.
    """

    _SERVICE = "cellq"
    _PATIENT_MS = 600_000

    def __init__(self, folder):
        self.folder = folder
        options = {"requirepass": PASSWORD, "masterauth": PASSWORD, "repl-diskless-sync-delay": "0"}
        self.master, self.replica = RedisServer(folder / "a", options), RedisServer(folder / "b", options)
        self._ports = [free_port() for _ in range(3)]
        self._sentinels = []
        hosts = ",".join(f"127.0.0.1:{port}" for port in self._ports)
        self.url = f"redis+sentinel://:{PASSWORD}@{hosts}/{self._SERVICE}"

    def __enter__(self):
        self.master.start()
        self.replica.start(self.master)
        self._wait_for_replica()
        for port in self._ports:
            config = self.folder / f"sentinel-{port}.conf"
            config.write_text(
                f'bind 127.0.0.1\nport {port}\ndir "{self.folder}"\n'
                f"sentinel monitor {self._SERVICE} 127.0.0.1 {self.master.port} 2\n"
                f"sentinel auth-pass {self._SERVICE} {PASSWORD}\n"
                f"sentinel down-after-milliseconds {self._SERVICE} {self._PATIENT_MS}\n"
                f"sentinel failover-timeout {self._SERVICE} 3000\n"
            )
            program = find_program("redis-server", "valkey-server")
            self._sentinels.append(spawn([program, config, "--sentinel"], config.with_suffix(".log")))
        wait_until(lambda: self._named_ports() == {self.master.port}, "the Sentinels to start")
        return self

    def __exit__(self, *_):
        for process in self._sentinels:
            process.kill()
            process.wait()
        self.master.kill()
        self.replica.kill()

    def start(self):
        self.master.start()

    def call(self, *command):
        return self.master.call(*command)

    def kill(self):
        self.master.kill()

    def wipe(self):
        self.master.wipe()

    def fail_over(self, lose_tail):
        """Kill the master once `lose_tail()` has run with the replica cut off, and let the Sentinels act."""
        self._wait_for_replica()
        # They meet through the master, so after its death it is too late for a quorum.
        wait_until(self._have_met, "the Sentinels to find each other")
        self.replica.call("CONFIG", "SET", "masterauth", "wrong")
        self.master.call("CLIENT", "KILL", "TYPE", "replica")
        lose_tail()
        self.master.kill()
        self.replica.call("CONFIG", "SET", "masterauth", PASSWORD)
        self._set_patience(1000)
        self._wait_for_promotion()
        self._set_patience(self._PATIENT_MS)
        self.replica.start(self.master)

    def switch_over(self, meanwhile):
        """Promote the replica. The old master goes on taking writes until `meanwhile()` has run."""
        self._wait_for_replica()

        def accepted():
            # A Sentinel refuses until it has heard from the replica lately.
            with suppress(redis.ResponseError):
                return call(self._ports[0], "SENTINEL", "FAILOVER", self._SERVICE)

        wait_until(accepted, "a Sentinel to start the failover", pause_seconds=0.5)
        self._wait_for_promotion()
        meanwhile()
        self.replica.call("REPLICAOF", "127.0.0.1", self.master.port)

    def _have_met(self):
        return all(len(call(port, "SENTINEL", "SENTINELS", self._SERVICE) or ()) >= 2 for port in self._ports)

    def _named_ports(self):
        answers = [call(port, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._SERVICE) for port in self._ports]
        return {answer and int(answer[1]) for answer in answers}

    def _wait_for_promotion(self):
        wait_until(lambda: self._named_ports() == {self.replica.port}, "the Sentinels to fail over", 90)
        self.master, self.replica = self.replica, self.master

    def _wait_for_replica(self):
        def in_step():
            ours, theirs = (
                server.call("INFO", "replication") or {} for server in (self.replica, self.master)
            )
            return ours.get("master_link_status") == "up" and ours["master_replid"] == theirs["master_replid"]

        wait_until(in_step, "the replica to follow the master")

    def _set_patience(self, ms):
        for port in self._ports:
            call(port, "SENTINEL", "SET", self._SERVICE, "down-after-milliseconds", ms)
