"""Taking history back from under a lock's holder, through the client and the command line."""

import pytest

from cellq import CellLocked, Client, LockLost, ops

REWINDS = {
    "restore": lambda cell, **options: cell.restore(sequence=1, **options),
    "clear": lambda cell, **options: cell.clear(**options),
    "append": lambda cell, **options: cell.append("note", "edited", parent_sequence=1, **options),
    "batch": lambda cell, **options: cell.append_batch(
        [{"event_type": "note", "payload": "edited"}], parent_sequence=1, **options
    ),
    "commit": lambda cell, **options: cell.commit(
        [ops.append("note", "edited", parent_sequence=1)], **options
    ),
}


def notes(cell):
    return [event.payload for event in cell.events(event_type="note")]


@pytest.mark.parametrize("rewind", REWINDS.values(), ids=REWINDS)
def test_a_rewind_of_a_locked_cell_is_refused_or_fences_the_holder_off(url, name, rewind):
    with Client(url) as client:
        cell = client.cell(name)
        cell.append("note", "kept")
        cell.append("note", "retracted")
        with pytest.raises(LockLost), cell.lock() as locked:  # noqa: PT012
            with pytest.raises(CellLocked, match="preempt"):
                rewind(cell)
            assert notes(cell) == ["kept", "retracted"]
            rewind(cell, preempt=True)
            assert cell.holder() is None
            locked.append("note", "retracted")
        assert "retracted" not in notes(cell)

        cell.append("note", "more")
        with cell.lock() as locked:
            rewind(locked)
            assert cell.holder() is not None


def test_the_command_restores_a_locked_cell_with_its_token_or_with_preempt(stack, name):
    with Client(stack.url) as client:
        cell = client.cell(name)
        cell.append("note", "kept")
        with pytest.raises(LockLost), cell.lock() as locked:  # noqa: PT012
            refused = stack.cli("restore", name, "--sequence", "0")
            assert (refused.returncode, "preempt" in refused.stderr) == (1, True)
            inside = {"CELL_ID": name, "CELL_LOCK": locked.lock_token}
            assert stack.cli("restore", name, "--sequence", "0", env=inside).returncode == 0
            assert (notes(cell), cell.holder() is None) == ([], False)
            assert stack.cli("restore", name, "--undo", "--preempt").returncode == 0
        assert notes(cell) == ["kept"]
