"""Summaries, which a job copies from cells into memories. So every check of them waits."""

from tests.model.checks import SUMMARY_TYPE
from tests.model.model import History
from tests.model.step import EITHER, step
from tests.model.steps.deleting import erase_caller
from tests.model.values import CALLERS


def _summaries(s, branch="trunk", caller_id="*", cell_id=None):
    found = s.access.memory(caller_id, branch).memories(type=SUMMARY_TYPE, session_id=cell_id)
    return {(memory.session_id, memory.content, memory.caller_id) for memory in found}


def _wait_for_copy(s, cell_id, text, caller_id, branches=("trunk",)):
    def has_come():
        return all(_summaries(s, name, cell_id=cell_id) == {(cell_id, text, caller_id)} for name in branches)

    s.wait_for(has_come, f"the summary of {cell_id!r} to be {text[:20]!r}, and to belong to {caller_id!r}")


@step(1, EITHER, slow=True)
def let_summaries_follow(s):
    """No branch keeps a summary that no cell has, or keeps it for another owner."""
    cell, handle = s.live(History)
    cell.summary = handle.update(summary=s.values.text()).summary
    _wait_for_copy(s, cell.id, cell.summary, cell.caller_id)
    held = {(each.id, each.summary, each.caller_id) for each in s.space.cells.values()}
    s.cluster.fleet.wait_for(
        lambda: all(_summaries(s, name) <= held for name in s.space.branches), "old summaries to be erased"
    )


@step(1, EITHER, slow=True)
def correct_a_summary(s):
    """It has no owner at first. Its correction holds when it gets one, and comes back from the trash."""
    handle, memory, owner = s.client.create("corrected"), s.access.memory(None), s.pick(CALLERS)
    wrong, right = s.values.text(), s.values.text()
    handle.update(summary=wrong)
    _wait_for_copy(s, handle.id, wrong, None)
    (filed,) = memory.memories(session_id=handle.id)
    assert s.access.memory(owner).search(wrong[:1000], type=SUMMARY_TYPE, session_id=handle.id) == []
    memory.update(filed.id, right)
    branch = memory.create_branch("corrected")
    handle.delete()
    s.wait_for(lambda: not _summaries(s, cell_id=handle.id), "the summary to go with its cell")
    handle.undelete()
    handle.update(caller_id=owner)
    _wait_for_copy(s, handle.id, right, owner, ("trunk", branch.name))
    memory.delete_branch(branch)
    handle.delete(now=True)


@step(1, EITHER, slow=True)
def delete_a_summarys_memory(s):
    """Nothing shows that the job has left it deleted, so this waits for the job of a later summary."""
    handle, later, text = s.client.create("forgotten"), s.client.create("later"), s.values.text()
    handle.update(summary=text)
    _wait_for_copy(s, handle.id, text, None)
    assert s.access.memory(None).forget_all(session_id=handle.id) == 1
    if s.chance(0.5):
        handle.delete()
        handle.undelete()
    else:
        handle.update(caller_id=s.pick(CALLERS))
    _wait_for_copy(s, later.id, later.update(summary=s.values.text()).summary, None)
    assert _summaries(s, cell_id=handle.id) == set()
    handle.delete(now=True)
    later.delete(now=True)


@step(1, EITHER, slow=True)
def delete_a_caller_whose_id_another_has_now(s):
    (first, second), text = s.random.sample(CALLERS, 2), s.values.text()
    s.client.create("reused", caller_id=first).delete()
    handle = s.client.create("reused", caller_id=second)
    handle.update(summary=text)
    _wait_for_copy(s, handle.id, text, second)
    erase_caller(s, first, now=True, beside=[handle.id])
    assert _summaries(s, cell_id=handle.id) == {(handle.id, text, second)}
    handle.delete(now=True)
