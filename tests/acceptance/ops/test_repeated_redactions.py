"""A redaction that is asked again, after its id has gone to another cell, is recorded for the first."""

from unittest.mock import AsyncMock, patch

from cellq import Client, ops
from tests.acceptance.ops.test_erased_since import BLANK, said
from tests.acceptance.ops.test_snapshots import snapshot
from tests.support.stack import Stack


def test_a_restore_redacts_the_cell_that_it_applied_to_and_no_later_one(tmp_path):
    with Stack(tmp_path / "data", CELLQ_SHARDS="1") as stack, Client(stack.redis_url) as client:
        repeats = {
            "cleared": lambda cell: cell.redact([1], idempotency_key="k"),
            "committed": lambda cell: cell.commit([ops.redact([1])], idempotency_key="k"),
            "cut short": lambda cell: cell.redact([1], idempotency_key="k"),
        }
        cells = cleared, committed, cut_short = [client.cell(cell_id) for cell_id in repeats]
        for cell in cells:
            cell.append("note", "a secret")
        first = snapshot(stack, "create", tmp_path / "place")["time"]

        for cell in cleared, committed:
            repeats[cell.id](cell)
        with patch("cellq_core.api.redaction.record_redaction", AsyncMock()):
            repeats[cut_short.id](cut_short)
        cleared.clear()
        committed.delete(now=True)
        cut_short.delete()
        for cell in cells:
            cell.append("note", "wanted")
        second = snapshot(stack, "create", tmp_path / "place")["time"]
        for cell in cells:
            repeats[cell.id](cell)

        for taken, payload in (first, BLANK), (second, "wanted"):
            for cell_id in repeats:
                copy = f"{cell_id} at {taken}"
                snapshot(stack, "restore", tmp_path / "place", "--at", taken, "--cell", cell_id, "--id", copy)
                assert (cell_id, said(client, copy)) == (cell_id, [payload])
