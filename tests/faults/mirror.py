"""A reader of the change feed, beside a writer that changes each of its cells only once or twice.

A cell that is written all the time would hide a change that the feed had passed, since its next one comes.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.faults.load import Caller, each_cell
from tests.support.programs import wait_until

_MOST_STEPS = 5000


class Mirror:
    """Runs inside a `with` block. Leaving it checks the reader, and a search, against every cell."""

    def __init__(self, ports, prefix):
        self.ports, self.prefix = ports, prefix
        self.cells, self.known, self.deletions = [], {}, 0
        self._stopping, self._pool = threading.Event(), ThreadPoolExecutor(2)
        self._reader, self._cursor = Caller(ports, prefix, "/api/v1/changes"), ""

    def __enter__(self):
        self._read()
        self._threads = [self._pool.submit(self._write), self._pool.submit(self._follow)]
        return self

    def __exit__(self, failure, *_):
        self._stopping.set()
        self._pool.shutdown()
        with closing(self._reader):
            if not failure:
                for thread in self._threads:
                    thread.result()
                wait_until(lambda: not self._read(), "the feed to be caught up")
                found = each_cell(self.ports, self.cells, self._look_up)
                assert self.known == {cell: info for cell, info in found.items() if info}
                assert self._search() == self.known.keys()

    def _search(self):
        cells, cursor = set(), ""
        with closing(Caller(self.ports, self.prefix, "/api/v1/search")) as caller:
            while cursor is not None:
                page = caller.insist("GET", f"?q=mirrored&id_prefix={self.prefix}&limit=500&cursor={cursor}")
                cells, cursor = cells | {hit["cell_id"] for hit in page["hits"]}, page["next_cursor"]
        return cells

    def _look_up(self, caller, cell):
        return caller.insist("GET", f"/{cell}", allowed=[404]).get("cell")

    def _write(self):
        with closing(Caller(self.ports, self.prefix)) as caller:
            for step in range(_MOST_STEPS):
                if step > 3 and self._stopping.wait(0.15):
                    return
                key = {"Idempotency-Key": str(step)}
                if step % 4 == 3:
                    caller.insist("DELETE", f"/{self.cells[-3]}", headers=key)
                else:
                    self.cells.append(f"{self.prefix}{step}")
                    caller.insist(
                        "POST", f"/{self.cells[-1]}/events", {"event_type": "t", "payload": "mirrored"}, key
                    )

    def _follow(self):
        while not self._stopping.wait(0.05):
            self._read(wait_seconds=0.5)

    def _read(self, wait_seconds=0):
        query = f"?id_prefix={self.prefix}&limit=2&wait_seconds={wait_seconds}&cursor={self._cursor}"
        page = self._reader.insist("GET", query)
        for change in page["changes"]:
            self.known[change["cell_id"]] = change["cell"]
            if change["deleted"]:
                del self.known[change["cell_id"]]
                self.deletions += 1
        self._cursor = page["cursor"]
        return page["changes"]
