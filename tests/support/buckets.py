"""Buckets for tests: a directory, or a real SeaweedFS behind a relay that a test can take away."""

import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.programs import clean_env, find_program, free_port, spawn, wait_until

_KEYS = {"AWS_ACCESS_KEY_ID": "a-test-key", "AWS_SECRET_ACCESS_KEY": "a-test-secret"}


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=5):
        return True
    return False


def remove_seaweed_sockets(ports):
    """SeaweedFS leaves a Unix socket behind for each port that it listened on."""
    for port in ports:
        for number in (port, port + 10_000):
            for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock"):
                path.unlink(missing_ok=True)


class FileBucket:
    def __init__(self, folder):
        folder.mkdir(parents=True)
        self.settings = {"CELLQ_BUCKET_URL": folder.as_uri()}


class SeaweedFS:
    def __init__(self, folder):
        self._folder = folder
        # SeaweedFS also listens 10,000 above each of its ports.
        self._ports = {f"{name}.port": free_port(twin=10_000) for name in ("master", "volume", "filer", "s3")}
        self._relay_port = free_port()
        self.process = self._relay = None

    def __enter__(self):
        self._folder.mkdir(parents=True, exist_ok=True)
        weed = find_program("weed")
        command = [
            *(weed, "server", f"-dir={self._folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"),
            *("-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256"),
            *("-volume.max=30", "-volume.preStopSeconds=0", "-volume.minFreeSpace=100MiB"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        self.process = spawn(command, self._folder / "weed.log", clean_env(**_KEYS), cwd=self._folder)
        self._start_relay()
        wait_until(lambda: is_listening(self._ports["s3.port"]), "SeaweedFS to start")
        master = f"-master=127.0.0.1:{self._ports['master.port']}"
        create = b"s3.bucket.create -name cellq\n"
        subprocess.run([weed, "shell", master], input=create, check=True, capture_output=True, timeout=60)
        wait_until(self._takes_writes, "SeaweedFS to take a write")
        return self

    def __exit__(self, *_):
        for process in filter(None, (self._relay, self.process)):
            process.kill()
            process.wait()
        remove_seaweed_sockets(self._ports.values())

    def bucket(self, prefix, relayed=False):
        """Only a `relayed` bucket can be taken away."""
        port = self._relay_port if relayed else self._ports["s3.port"]
        return S3Bucket(self, prefix, f"http://127.0.0.1:{port}")

    @contextmanager
    def away(self, hanging):
        """Refuse connections, or with `hanging` hold every request and deliver it late."""
        self._relay.send_signal(signal.SIGSTOP if hanging else signal.SIGKILL)
        try:
            yield
        finally:
            if hanging:
                self._relay.send_signal(signal.SIGCONT)
            else:
                self._relay.wait()
                self._start_relay()

    def _start_relay(self):
        script = Path(__file__).with_name("relay.py")
        command = [sys.executable, "-P", script, self._relay_port, self._ports["s3.port"]]
        self._relay = spawn(command, self._folder / "relay.log")
        wait_until(lambda: is_listening(self._relay_port), "the relay to start")

    def _takes_writes(self):
        with suppress(BaseError):
            return self.bucket("probe").store.put("probe", b"x" * 4096)


class S3Bucket:
    def __init__(self, server, prefix, endpoint):
        self.away = server.away
        self.settings = {
            "CELLQ_BUCKET_URL": f"s3://cellq/{prefix}?endpoint={endpoint}&region=us-east-1",
            **_KEYS,
        }
        self.store = S3Store(
            "cellq",
            prefix=prefix,
            endpoint=endpoint,
            region="us-east-1",
            access_key_id=_KEYS["AWS_ACCESS_KEY_ID"],
            secret_access_key=_KEYS["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
        )
