"""`repair --accept-loss` takes a cell back under the same owner and the same connections."""

from cellq_core.identity import DEFAULT_WORKSPACE, cell_name
from tests.integration.gateway.helpers import Cell, http, ok
from tests.support.programs import paths_in


def test_a_stream_does_not_run_on_over_the_events_that_a_repair_gave_up(new_stack):
    stack = new_stack(CELLQ_SHARDS="1", CELLQ_CONFIRM_SECONDS="600")
    with http(stack.url) as client:
        cell = Cell(client, "cell")
        # A cell that grows fast keeps its prefix, and so has earlier states in it.
        cell.say("x" * 200_000)
        for _ in range(4):
            cell.say("old")
            ok(cell.post("/backup"))
        with cell.stream() as stream:
            stream.block()
            ok(cell.post("/evict"))
            files = paths_in(stack.data, f"bucket/cells/0/{cell_name(DEFAULT_WORKSPACE, cell.id)}*/**/*.ltx")
            newest = max(files, key=lambda path: path.stat().st_mtime_ns)
            newest.write_bytes(bytes(newest.stat().st_size))
            repaired = stack.cli("repair", cell.id, "--accept-loss")
            assert "writes from" in repaired.stdout, repaired
            assert cell.say("new")["sequence"] <= 5
            cell.fill(5)
            assert next(b for b in iter(stream.block, None) if b != {"": "keep-alive"}).get("") == "lost"
