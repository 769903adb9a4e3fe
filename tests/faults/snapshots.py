"""Snapshots that are taken while a load runs and faults strike."""

import json
import time

from tests.faults.load import read_cells
from tests.support.programs import CELLQ, run_cellq, spawn
from tests.support.stack import Stack


class Snapshot:
    """It begins at once. `check` needs the load to have ended."""

    def __init__(self, fleet, load, url, name):
        self._fleet, self._load, self._url, self._folder = fleet, load, url, fleet.folder / name
        self._log, self._began = fleet.folder / f"{name}.log", time.monotonic()
        self._process = spawn([CELLQ, "snapshot", "create", url, "--json"], self._log, fleet.env)

    def close(self):
        self._process.kill()
        self._process.wait()

    def check(self, bucket_url=None):
        """A restored cluster has the start of each cell's history, with all that had been acknowledged."""
        assert self._process.wait(180) == 0, self._log.read_text()
        taken = json.loads(self._log.read_text().splitlines()[-1])
        bucket_url = bucket_url or (self._folder / "bucket").as_uri()
        restore = "snapshot", "restore", self._url, "--at", taken["time"], "--to", bucket_url
        done = run_cellq(*restore, env=self._fleet.env, timeout=120 + taken["cells"] / 10)
        assert done.returncode == 0, done.stderr
        with Stack(self._folder, **self._fleet.bucket.settings | {"CELLQ_BUCKET_URL": bucket_url}) as stack:
            restored = read_cells([stack.port], self._load.cells)
        assert restored == {cell: events[: len(restored[cell])] for cell, events in self._load.final.items()}
        owed = [w for w in self._load.history.writes if w.outcome == "acknowledged" and w.ended < self._began]
        assert owed
        assert [w for w in owed if w.events[-1].sequence > len(restored[w.cell])] == []
