"""More cells than a process may have files open."""

import resource
import shlex
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.gateway.helpers import CELLS, Cell, http, ok
from tests.support.programs import CELLQ, paths_in, wait_until


@pytest.mark.parametrize(
    "count", [2000, pytest.param(10_000, marks=[pytest.mark.soak, pytest.mark.timeout(900)])]
)
def test_cells_work_with_1024_descriptors_and_a_listing_opens_none(count, new_stack, tmp_path, monkeypatch):
    limited = tmp_path / "cellq"
    limited.write_text(f'#!/bin/sh\nulimit -n 1024\nexec {shlex.quote(CELLQ)} "$@"\n')
    limited.chmod(0o700)
    monkeypatch.setattr("tests.support.stack.CELLQ", limited)
    stack = new_stack(CELLQ_CONFIRM_SECONDS="2")
    assert resource.prlimit(stack.pids()["worker-0"], resource.RLIMIT_NOFILE) == (1024, 1024)

    def cell_files():
        return paths_in(stack.data / "workers", f"**/{'[0-9a-f]' * 32}.*/db")

    def write_and_read(names):
        # In a pool that threads share, httpx may close a connection that another has just begun to use.
        with http(stack.url) as own:
            for name in names:
                Cell(own, name).say(name)
            assert [Cell(own, name).contents() for name in names] == [[name] for name in names]

    with http(stack.url) as client, ThreadPoolExecutor(8) as pool:
        cells = [Cell(client, f"cell-{n}") for n in range(count)]
        list(pool.map(write_and_read, ([cell.id for cell in cells[first::8]] for first in range(8))))

        def is_confirmed():
            shards = ok(client.get("/api/v1/cluster"))["shards"]
            return not any(shard["backlog_bytes"] for shard in shards)

        wait_until(is_confirmed, "the bucket to hold every cell", count / 10, 0.5)

        # A new worker has no cell on its disk until it needs one.
        stack.stop()
        shutil.rmtree(stack.data / "workers")
        stack.start()
        first = ok(client.get(CELLS, params={"limit": 50}))
        rest = ok(client.get(CELLS, params={"cursor": first["next_cursor"]}))
        listed = first["cells"] + rest["cells"]
        assert (len(first["cells"]), cell_files()) == (50, [])
        assert sorted(each["id"] for each in listed) == sorted(cell.id for cell in cells)
        assert [each["created_at"] for each in listed] == sorted(
            (e["created_at"] for e in listed), reverse=True
        )
        assert (cells[0].contents(), len(cell_files())) == (["cell-0"], 1)
