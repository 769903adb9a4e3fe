"""Memories: their owners, branches, merges and transactions."""

from dataclasses import replace

from cellq import BranchExists, Forbidden, MemoryNotFound
from cellq.memory import MemoryChanged
from tests.model import checks
from tests.model.checks import SUMMARY_TYPE, check_memories, is_visible
from tests.model.cluster import MEMORY_TRANSPORTS
from tests.model.model import Memory, MemoryBranch, words_of
from tests.model.step import NothingToDo, refused_if, step
from tests.model.values import CALLERS

BRANCH_NAMES = "idea", "é😀/ ?#%"
_TAGS = "tea", "é😀 &=", "t" * 256
_MOST_MEMORIES = 25


def _somewhere(s, callers=(None, "*", *CALLERS)):
    """Some branch's memories, some caller, and that caller's handle on the branch."""
    name, caller_id = s.maybe(s.space.branches) or "trunk", s.pick(callers)
    return s.space.branches[name].memories, caller_id, s.access.memory(caller_id, name)


def new_memory(s, caller_id):
    return Memory(
        s.values.text(), caller_id, s.pick(["fact", "message"]), (s.pick(_TAGS),), s.values.object()
    )


def _store(target, new):
    return target.remember(new.content, type=new.type, tags=new.tags, metadata=new.metadata)


def _check_view(found, memories, caller_id):
    check_memories(found, {id: each for id, each in memories.items() if is_visible(each, caller_id)})
    assert caller_id == "*" or all(m.caller_id == caller_id for m in found if m.memory_type == SUMMARY_TYPE)


def _is_anothers(memory, caller_id):
    return caller_id is not None and not is_visible(memory, caller_id)


@step(4, MEMORY_TRANSPORTS)
def remember(s):
    memories, caller_id, handle = _somewhere(s, (None, *CALLERS))
    if len(memories) >= _MOST_MEMORIES:
        raise NothingToDo
    new = new_memory(s, caller_id)
    memories[_store(handle, new)] = new


@step(1, MEMORY_TRANSPORTS)
def recall(s):
    """The memory may be of another branch, or of the other workspace."""
    (memories, caller_id, handle), elsewhere = _somewhere(s), s.pick(s.run.spaces.values()).branches["trunk"]
    id = s.maybe(elsewhere.memories, 0.2) or s.pick(memories)
    with refused_if({MemoryNotFound: id not in memories or _is_anothers(memories[id], caller_id)}):
        found = handle.recall(id)
    check_memories([found], {id: memories[id]})


@step(1, MEMORY_TRANSPORTS)
def list_memories(s):
    (memories, caller_id, handle), tag = _somewhere(s), s.maybe(_TAGS, 0.3)
    wanted = {id: each for id, each in memories.items() if tag in (None, *each.tags)}
    _check_view(handle.memories(tag=tag), wanted, caller_id)


@step(1, MEMORY_TRANSPORTS)
def search_memories(s):
    """By keywords it finds only the memories with that word, and by meaning any that its caller may see."""
    (memories, caller_id, handle), semantic = _somewhere(s), s.chance(0.3)
    (word,) = words_of(s.pick(memories.values()).content)
    hits = handle.search(word, top_k=100, semantic=semantic)
    near = {hit.id for hit in hits if semantic}
    _check_view(hits, {id: m for id, m in memories.items() if id in near or word in m.content}, caller_id)


def _refusals(memory, caller_id):
    is_shared = memory.caller_id is None and caller_id not in (None, "*")
    return {MemoryNotFound: _is_anothers(memory, caller_id), Forbidden: is_shared}


def _one_to_change(s):
    """Half of the time the caller is the memory's owner."""
    name = s.pick(s.space.branches)
    memories = s.space.branches[name].memories
    id = s.pick(memories)
    caller_id = memories[id].caller_id if s.chance(0.5) else s.pick((None, "*", *CALLERS))
    return memories, id, caller_id, s.access.memory(caller_id, name)


@step(2, MEMORY_TRANSPORTS)
def edit_memory(s):
    (memories, id, caller_id, handle), text, is_stale = _one_to_change(s), s.values.text(), s.chance(0.1)
    with refused_if(_refusals(memories[id], caller_id) | {MemoryChanged: is_stale}):
        handle.update(id, text, expected_version="0" if is_stale else None)
    memories[id] = replace(memories[id], content=text)


@step(1, MEMORY_TRANSPORTS)
def forget_memory(s):
    memories, id, caller_id, handle = _one_to_change(s)
    with refused_if(_refusals(memories[id], caller_id)):
        handle.forget(id)
    del memories[id]


@step(1, MEMORY_TRANSPORTS)
def forget_memories(s):
    (memories, caller_id, handle), tag = _somewhere(s), s.pick(_TAGS)
    doomed = [id for id, each in memories.items() if tag in each.tags and caller_id in ("*", each.caller_id)]
    assert handle.forget_all(tag=tag) == len(doomed)
    for id in doomed:
        del memories[id]


@step(1, MEMORY_TRANSPORTS)
def run_two_transactions(s):
    memories, caller_id, handle = _somewhere(s, (None, *CALLERS))
    new, dropped = new_memory(s, caller_id), handle.transaction()
    with handle.transaction() as kept:
        dropped.begin()
        id = _store(kept, new)
        _store(dropped, new_memory(s, caller_id))
        _check_view(handle.memories(), memories, caller_id)
    dropped.rollback()
    memories[id] = new


@step(1, MEMORY_TRANSPORTS)
def create_branch(s):
    free = [name for name in BRANCH_NAMES if name not in s.space.branches]
    name, trunk = s.pick(free or BRANCH_NAMES), s.space.branches["trunk"].memories
    with refused_if({BranchExists: name in s.space.branches}):
        assert s.access.memory(None).create_branch(name).name == name
    s.space.branches[name] = MemoryBranch(dict(trunk), dict(trunk))


def _some_branch(s):
    name = s.pick(list(s.space.branches)[1:])
    return name, s.space.branches[name], s.space.branches["trunk"].memories


@step(1, MEMORY_TRANSPORTS)
def delete_branch(s):
    """Only when all names are in use, so that there is mostly a branch to work on."""
    name = s.pick(BRANCH_NAMES if len(s.space.branches) > len(BRANCH_NAMES) else ())
    s.access.memory(None).delete_branch(name)
    del s.space.branches[name]


@step(1, MEMORY_TRANSPORTS)
def read_branches(s):
    handle, name = s.access.memory(None), s.pick(s.space.branches)
    listed = {branch.name: branch for branch in handle.branches()}
    assert list(listed) == list(s.space.branches)
    assert handle.get_branch(name) == listed[name]


def _changes(branch, trunk):
    """By id, what the branch has changed and the trunk lacks, and whether that is a conflict."""
    ids = dict.fromkeys([*branch.base, *branch.memories])
    versions = {id: (branch.base.get(id), branch.memories.get(id), trunk.get(id)) for id in ids}
    return {id: ours != base for id, (base, theirs, ours) in versions.items() if theirs not in (base, ours)}


@step(1, MEMORY_TRANSPORTS)
def diff_branch(s):
    (name, branch, trunk), caller_id = _some_branch(s), s.pick((None, "*", *CALLERS))
    found = {each.id: each for each in s.access.memory(caller_id).diff(name).entity_diffs}
    changes = _changes(branch, trunk)
    for id, memory in (trunk | branch.memories).items():
        theirs, ours = branch.memories.get(id), trunk.get(id)
        assert (id in found) == (theirs != ours and is_visible(memory, caller_id))
        if id in found:
            assert found[id].kind == ("added" if not ours else "modified" if theirs else "removed")
            effect = "add" if not ours else "update" if theirs else "delete"
            assert found[id].merge == ("keep" if id not in changes else "conflict" if changes[id] else effect)


@step(1, MEMORY_TRANSPORTS)
def merge_branch(s):
    (name, branch, trunk), strategy = _some_branch(s), s.pick([None, "theirs", "ours"])
    changes, merged = _changes(branch, trunk), s.access.memory(None).merge(name, strategy)
    disputed = {each.id for each in (merged.resolved if strategy else merged.conflicts)}
    assert disputed & {*trunk, *branch.memories} == {id for id in changes if changes[id]}
    left_open = {id: branch.base[id] for id in changes if changes[id] and not strategy}
    for id, is_conflict in changes.items():
        if strategy == "theirs" or not is_conflict:
            trunk.pop(id, None)
            trunk.update({id: branch.memories[id]} if id in branch.memories else {})
    branch.base = branch.memories | left_open
    checks.check_branch(s, "trunk")


@step(1, MEMORY_TRANSPORTS, slow=True)
def sync_memories(s):
    assert s.access.memory(None).sync().pushed >= sum(
        len(each.memories) for each in s.space.branches.values()
    )
