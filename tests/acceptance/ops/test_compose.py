"""compose.yaml, as far as it goes without a container engine.

Compose itself resolves the file. Each service's command, settings and health check then run as plain
processes, with only addresses and paths changed.
"""

import json
import re
import shutil
import subprocess
from contextlib import ExitStack

import httpx
import pytest

from tests.support.buckets import remove_seaweed_sockets
from tests.support.fleet import read_status
from tests.support.programs import ROOT, clean_env, find_program, free_port, run_cellq, spawn, wait_until

KEY = "0123456789abcdef" * 4


def resolve(folder, dotenv, **shell):
    """Resolve compose.yaml in a folder of its own, so that the developer's `.env` stays out."""
    (folder / "ops").symlink_to(ROOT / "ops")
    shutil.copy(ROOT / "compose.yaml", folder)
    if dotenv:
        (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in dotenv.items()))
    command = [find_program("docker-compose"), "config", "--format", "json"]
    return subprocess.run(command, cwd=folder, env=clean_env(**shell), capture_output=True, text=True)


def services_of(resolved):
    assert resolved.returncode == 0, resolved.stderr
    return json.loads(resolved.stdout)["services"]


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    # Keys that are there for something else must not be sent to SeaweedFS.
    theirs = {"AWS_ACCESS_KEY_ID": "theirs", "AWS_SECRET_ACCESS_KEY": "theirs", "AWS_SESSION_TOKEN": "theirs"}
    dotenv = {"CELLQ_BOOTSTRAP_KEY": KEY, "STORE_PASSWORD": "apassword", **theirs}
    return services_of(resolve(tmp_path_factory.mktemp("compose"), dotenv, **theirs))


def test_compose_will_not_start_without_a_first_key(tmp_path):
    refused = resolve(tmp_path, {})
    assert refused.returncode != 0
    assert "CELLQ_BOOTSTRAP_KEY" in refused.stderr


def test_the_first_key_may_come_from_the_shell_and_is_the_stores_password(tmp_path):
    services = services_of(resolve(tmp_path, {}, CELLQ_BOOTSTRAP_KEY=KEY))
    for name in ("worker", "jobs", "seaweedfs"):
        assert services[name]["environment"]["AWS_SECRET_ACCESS_KEY"] == KEY


def test_every_documented_setting_in_dotenv_reaches_the_services(tmp_path):
    pages = "".join((ROOT / "docs" / page).read_text() for page in ("settings.md", "bucket.md"))
    fixed = {"CELLQ_REDIS_URL", "CELLQ_METRICS_HOST", "CELLQ_METRICS_PORT"}
    dotenv = {name: name.lower() for name in re.findall(r"\b(?:CELLQ|AWS)_\w+", pages) if name not in fixed}
    dotenv["CELLQ_BUCKET_URL"] = "s3://ours/cellq?endpoint=https://127.0.0.1:1&region=eu-west-1"
    services = services_of(resolve(tmp_path, dotenv))
    withheld = {
        name: {setting for setting in dotenv if services[name]["environment"].get(setting) != dotenv[setting]}
        for name in ("worker", "jobs", "gateway")
    }
    assert withheld == {
        "worker": {"CELLQ_BOOTSTRAP_KEY"},
        "jobs": {"CELLQ_BOOTSTRAP_KEY"},
        "gateway": {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"},
    }


def test_a_bucket_of_ones_own_with_no_keys_is_left_to_the_machines_role(tmp_path):
    services = services_of(resolve(tmp_path, {"CELLQ_BOOTSTRAP_KEY": KEY, "CELLQ_BUCKET_URL": "s3://ours"}))
    assert [name for name in services["worker"]["environment"] if name.startswith("AWS_")] == []


def test_only_the_gateway_is_published_and_only_on_loopback(services):
    published = [(name, port["host_ip"]) for name in services for port in services[name].get("ports", [])]
    assert published == [("gateway", "127.0.0.1")]


def test_state_is_on_named_volumes_and_workers_share_nothing(services):
    def data_volume(name):
        return next(volume for volume in services[name]["volumes"] if volume["target"] == "/data")

    assert data_volume("redis")["source"] != data_volume("seaweedfs")["source"]
    assert "source" not in data_volume("worker")
    assert "container_name" not in services["worker"]


def test_the_image_is_built_from_files_that_exist_and_are_sent_to_the_builder():
    copies = re.findall(r"^COPY (?!--from)(.+) \S+$", (ROOT / "ops/Dockerfile").read_text(), re.MULTILINE)
    sources = {source for copy in copies for source in copy.split()}
    assert sources == set(re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert all((ROOT / source).exists() for source in sources)


class Container:
    """A service as a plain process, with a folder of its own and loopback ports."""

    def __init__(self, service, folder, shared_ports):
        folder.mkdir()
        self._folder, self._log = folder, folder.with_suffix(".log")
        self._ports = shared_ports | {"9100": free_port()}
        self._paths = {
            v["target"]: v["source"] if v["type"] == "bind" else folder for v in service["volumes"]
        }
        self.env = clean_env(**{name: self._localize(text) for name, text in service["environment"].items()})
        entrypoint = service.get("entrypoint") or (["cellq"] if "build" in service else [])
        self._command = [self._localize(word) for word in entrypoint + service["command"]]
        kind, *check = map(self._localize, service["healthcheck"]["test"])
        self._check = ["sh", "-c", *check] if kind == "CMD-SHELL" else check

    def _localize(self, text):
        text = re.sub(r"0\.0\.0\.0|\b(redis|seaweedfs)(?=:\d)", "127.0.0.1", text)
        text = re.sub(r"\b\d{4}\b", lambda port: str(self._ports.get(port[0], port[0])), text)
        targets = "|".join(map(re.escape, self._paths))
        return re.sub(targets, lambda target: str(self._paths[target[0]]), text)

    def is_healthy(self):
        return subprocess.run(self._check, env=self.env, capture_output=True, timeout=60).returncode == 0

    def __enter__(self):
        assert not self.is_healthy()
        self.process = spawn(self._command, self._log, self.env, cwd=self._folder)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def wait_healthy(self):
        wait_until(self.is_healthy, lambda: f"health:\n{self._log.read_text()[-2000:]}", pause_seconds=0.3)


def test_the_services_run_as_plain_processes_and_serve_the_first_key(services, tmp_path):
    # SeaweedFS also listens 10,000 above each of its ports.
    ports = {port: free_port(twin=10_000) for port in ("6379", "8333", "9333", "8081", "8888", "8080")}
    running = {}
    with ExitStack() as stack:
        stack.callback(remove_seaweed_sockets, ports.values())
        for name in ("redis", "seaweedfs", "worker", "worker.2", "jobs", "gateway"):
            service = services[name.partition(".")[0]]
            for needed in service.get("depends_on", {}):
                running[needed].wait_healthy()
            folder = tmp_path / name.replace(".", "-")
            running[name] = stack.enter_context(Container(service, folder, ports))
        assert services.keys() <= running.keys()
        for container in running.values():
            container.wait_healthy()

        with httpx.Client(base_url=f"http://127.0.0.1:{ports['8080']}/api/v1", timeout=30) as http:
            event = {"event_type": "user_message", "payload": {"content": "Hello"}}
            assert http.post("/cells/a/events", json=event).status_code == 401
            http.headers["Authorization"] = f"Bearer {KEY}"
            assert http.post("/cells/a/events", json=event).status_code == 201
            assert http.post("/cells/a/backup").status_code == 200
        env = running["jobs"].env
        wait_until(
            lambda: len({s.owner for s in read_status(env["CELLQ_REDIS_URL"])} - {None}) == 2, "two owners"
        )
        assert json.loads(run_cellq("verify", "--json", env=env).stdout) == {"cells": 1, "damaged": []}
