"""An operator's mistakes, as faults that strike a fleet under load. Each is refused, and costs nothing."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

from cellq_worker.storage import layout
from tests.support.buckets import FileBucket
from tests.support.programs import paths_in, run_cellq
from tests.support.redis_servers import RedisServer


def refusal_of(result):
    """The sentence with which a server ended. Lines of its log may come before it."""
    assert result.returncode == 1, result.stderr
    (sentence,) = (line for line in result.stderr.splitlines() if not line.startswith("{"))
    return sentence


def contents(folder):
    return {path: path.read_bytes() for path in paths_in(folder) if path.is_file()}


@contextmanager
def _scratch(trial):
    with tempfile.TemporaryDirectory(dir=trial.fleet.folder) as folder:
        yield Path(folder)


def second_cluster_started(trial):
    with _scratch(trial) as folder, RedisServer(folder / "redis") as redis:
        env = trial.fleet.env | {"CELLQ_REDIS_URL": redis.url}
        assert "A running cluster" in refusal_of(run_cellq("worker", "--data", folder / "worker", env=env))


def worker_and_jobs_started_on_a_copy(trial):
    """The copy has the cluster's id, its claims and its latest pulses, which is all that is read of it."""
    store = trial.fleet.bucket.store
    with _scratch(trial) as folder:
        env = trial.fleet.env | FileBucket(copy := folder / "copy").settings
        prefixes = [*map(layout.claims, range(len(trial.fleet.status()))), layout.PULSES]
        latest = [item["path"] for prefix in prefixes for item in store.list(prefix).collect()[-8:]]
        for path in (layout.CLUSTER, *latest):
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(store.get(path).bytes())
        before = contents(copy)
        for command in (["worker", "--data", folder / "worker"], ["jobs"]):
            assert "a copy" in refusal_of(run_cellq(*command, env=env))
        assert contents(copy) == before


def redis_stops_fsyncing(trial):
    fleet, failed_before = trial.fleet, len(trial.load.failed_requests)

    def refused():
        return any(
            "appendfsync always" in str(answer) for answer in trial.load.failed_requests[failed_before:]
        )

    fleet.redis.call("CONFIG", "SET", "appendfsync", "everysec")
    try:
        fleet.wait_for(refused, "writes to be refused")
    finally:
        fleet.redis.call("CONFIG", "SET", "appendfsync", "always")


MISTAKES = [second_cluster_started, worker_and_jobs_started_on_a_copy, redis_stops_fsyncing]
