"""What strikes between two steps of a long run. Each stays within the promise, so the model loses nothing."""

from tests.model.run import Kept
from tests.model.steps.streams import append_and_hear


def _ride_out(s, fault):
    """A stream that was open goes on, with no hole."""
    cell = s.space.create("followed")
    with s.client.create(cell.id).stream(0) as stream:
        append_and_hear(s, cell, stream)
        fault(s.cluster.fleet)
        s.cluster.fleet.wait_balanced()
        s.cluster.fleet.wait_ready()
        append_and_hear(s, cell, stream)
    s.client.cell(s.space.cells.pop(cell.id).id).delete(now=True)


def kill_a_worker(s):
    def kill(fleet):
        worker = s.pick(fleet.workers)
        worker.kill_with_disk()
        worker.start()

    _ride_out(s, kill)


def wipe_redis(s):
    def wipe(fleet):
        fleet.redis.wipe()
        fleet.redis.start()

    _ride_out(s, wipe)


def stop_redis_under_a_browser(s):
    """An `EventSource` that gets an error's status never comes back."""

    def stop(fleet):
        fleet.redis.kill()
        headers = {"accept": "text/event-stream", "last-event-id": "1"}
        assert s.access.http.get("/api/v1/cells/followed/stream", headers=headers).status_code == 200
        fleet.redis.start()

    _ride_out(s, stop)


def restore_a_snapshot(s):
    """The run goes on in a new cluster, which has no locks and no trash."""
    cluster, bucket = s.cluster, s.cluster.new_bucket()
    url = bucket.settings["CELLQ_BUCKET_URL"]
    place = f"{url}-snapshot"
    for command in (["create", place], ["verify", place], ["restore", place, "--to", url]):
        done = cluster.fleet.cli("snapshot", *command)
        assert done.returncode == 0, done.stdout + done.stderr
    s.run.traffic.count_served(cluster)
    cluster.stop()
    cluster.start(bucket)
    cluster.fleet.wait_balanced()
    for name, space in s.run.spaces.items():
        s.run.kept[name], space.trash = Kept(words=s.run.kept[name].words), []
        for cell in space.cells.values():
            cell.lock = None


FAULTS = kill_a_worker, wipe_redis, restore_a_snapshot
