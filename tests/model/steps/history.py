"""A session's history: events, KV, records, checkpoints, restores, forks and redaction."""

from functools import partial

from cellq import (
    CellClosed,
    CellExists,
    CellLocked,
    CellNotFound,
    Defaults,
    EntryNotFound,
    IdempotencyMismatch,
    KeyNotFound,
    NewEvent,
    SequenceConflict,
    VersionConflict,
    ops,
)
from tests.model import checks
from tests.model.checks import brief, check_events, exact
from tests.model.model import REMOVED, History, sequence_at, words_of
from tests.model.step import refused_if, step
from tests.model.values import EVENT_TYPES, KV_KEYS, LABELS, RECORD_KEYS, SESSION_IDS, words_in

_ROLES = {"user_message": "user", "agent_message": "assistant"}
_MOST_ENTRIES = 40


def new_event(s):
    event_type = s.pick(EVENT_TYPES)
    payload = {"content": s.values.text()} if event_type in _ROLES else s.values.json()
    return NewEvent(event_type, payload, s.maybe(LABELS, 0.3), s.maybe(LABELS, 0.1))


def note_events(history, sent, answers, onto=None):
    """The model takes an event's id from its first answer, and nothing else."""
    for new, answer in zip(sent, answers, strict=True):
        event = history.append(new.event_type, new.payload, new.turn_id, new.key, onto)
        if not event.id:
            event.id, onto = answer.id, None
        assert brief(answer) == brief(event)


def is_closed(cell):
    return cell is not None and cell.is_closed


def writable(s):
    """A session to write to, which may be missing or closed. One that has grown long is deleted first."""
    cell, handle = s.any_of(SESSION_IDS)
    if cell and len(cell.content.events) + len(cell.content.kv_writes) > _MOST_ENTRIES:
        handle.delete()
        s.space.throw_away(cell, "deleted")
        return None, handle
    return cell, handle


@step(14)
def append(s):
    (cell, handle), new, caller_id = writable(s), new_event(s), s.caller() if s.chance(0.2) else None
    sequence, is_stale = cell.content.sequence if cell else 0, s.chance(0.05)
    with refused_if({CellClosed: is_closed(cell), SequenceConflict: is_stale}):
        answer = handle.append(
            new.event_type,
            new.payload,
            turn_id=new.turn_id,
            key=new.key,
            expected_sequence=s.pick([sequence + 1, 2**63 - 1]) if is_stale else s.maybe([sequence]),
            defaults=caller_id and Defaults(caller_id),
        )
    cell = s.space.get_or_create(handle.id)
    cell.caller_id = cell.caller_id or caller_id
    note_events(cell.content, [new], [answer])


@step(3)
def append_batch(s):
    (cell, handle), sent = writable(s), [new_event(s) for _ in range(s.random.randint(1, 4))]
    with refused_if({CellClosed: is_closed(cell)}):
        answers = handle.append_batch(sent)
    note_events(s.space.get_or_create(handle.id).content, sent, answers)


@step(1)
def enqueue(s):
    cell, handle = s.live(History, fits=lambda cell: not cell.is_closed)
    sent, sequence = [NewEvent("token", s.values.json()) for _ in range(3)], cell.content.sequence
    for new in sent:
        handle.enqueue(new.event_type, new.payload)
    handle.flush()
    note_events(cell.content, sent, handle.events(since=sequence))


def rewinding(s, cell, handle):
    """A locked cell goes back for its holder, or for one who preempts. Returns a handle, and whether to."""
    if cell.lock and s.chance(0.3):
        return handle.fenced(cell.lock), False
    return handle, s.chance(0.4)


def is_barred(cell, handle, preempt):
    return cell.lock is not None and handle.lock_token is None and not preempt


@step(2)
def append_sibling(s):
    cell, handle = s.live(History, fits=lambda cell: cell.content.events)
    history, new = cell.content, NewEvent("note", s.values.json())
    parent, (handle, preempt) = s.pick(range(history.sequence)), rewinding(s, cell, handle)
    causes = {CellClosed: cell.is_closed, EntryNotFound: parent not in history.after}
    with refused_if(causes | {CellLocked: is_barred(cell, handle, preempt)}):
        answer = handle.append(new.event_type, new.payload, parent_sequence=parent, preempt=preempt)
    cell.lock = None if preempt else cell.lock
    note_events(history, [new], [answer], history.after[parent])


@step(1)
def append_with_a_key_to_repeat(s):
    (cell, handle), new = writable(s), NewEvent("note", s.values.object())
    send = partial(handle.append, new.event_type, idempotency_key=f"key-{s.run.count}")
    with refused_if({CellClosed: is_closed(cell)}):
        answer = send(new.payload)
    note_events(s.space.get_or_create(handle.id).content, [new], [answer])
    s.kept.repeats.append((handle.id, send.keywords, new, answer.id))


@step(1)
def repeat_an_append(s):
    """On either transport, and whatever has become of its cell, it changes nothing."""
    (cell_id, options, new, event_id), differs = s.pick(s.kept.repeats), s.chance(0.2)
    handle = s.client.cell(cell_id)
    with refused_if({IdempotencyMismatch: differs}):
        answer = handle.append(new.event_type, "another" if differs else new.payload, **options)
    assert answer.id == event_id
    assert handle.exists() == (cell_id in s.space.cells)


@step(8)
def read_events(s):
    cell, handle = s.any_of(SESSION_IDS)
    every, descending, limit = s.chance(0.3), s.chance(0.3), s.maybe([1, 3, 2**31])
    since, before = s.maybe(range(9)) or 0, s.maybe([1, 9, 20, 2**63 - 1], 0.3)
    event_type, turn_id = s.maybe(EVENT_TYPES, 0.2), s.maybe(LABELS, 0.1)
    with refused_if({CellNotFound: not cell}):
        page = handle.events(
            since=since,
            before=before,
            limit=limit,
            order="desc" if descending else "asc",
            event_type=event_type,
            turn_id=turn_id,
            branch="all" if every else "active",
        )
    events = [
        event
        for event in (cell.content.events.values() if every else cell.content.active)
        if since < event.sequence < (before or 2**63)
        and event_type in (None, event.event_type)
        and turn_id in (None, event.turn_id)
    ]
    check_events(page, events[:: -1 if descending else 1][:limit])
    assert page.has_more == (len(events) > len(page))


def _spoken(history):
    return [e for e in history.active if e.event_type in _ROLES and "content" in e.payload]


@step(2)
def read_messages(s):
    cell, handle = s.live(History)
    found = [(m.sequence, m.role, m.content) for m in handle.messages() if words_in(m.content)]
    assert found == [(e.sequence, _ROLES[e.event_type], e.payload["content"]) for e in _spoken(cell.content)]


@step(2)
def read_context(s):
    cell, handle = s.live(History)
    context = handle.context(format=s.pick(["openai", "anthropic"]))
    assert words_in(context) == words_of([event.payload for event in _spoken(cell.content)])


@step(1)
def read_turns(s):
    cell, handle = s.live(History)
    turns = {turn.sequence: turn for turn in handle.turns()}
    assert list(turns) == [event.sequence for event in cell.content.active]
    for event in cell.content.active:
        assert words_in(turns[event.sequence]) <= words_of(event)
    for event in _spoken(cell.content):
        turn = turns[event.sequence]
        assert (turn.role, turn.text) == (_ROLES[event.event_type], event.payload["content"])


@step(2)
def search_cell(s):
    cell, handle = s.live(History)
    word = s.pick(sorted(words_of(cell)))
    expected = [event.sequence for event in cell.content.active if word in words_of(event)]
    assert [hit.sequence for hit in handle.search(word)] == expected


@step(6)
def set_value(s):
    (cell, handle), key, value, is_stale = writable(s), s.pick(KV_KEYS), s.values.json(), s.chance(0.1)
    version = cell.content.kv[key].version if cell and key in cell.content.kv else 0
    with refused_if({CellClosed: is_closed(cell), VersionConflict: is_stale}):
        version = handle.set(key, value, expected_version=version + 1 if is_stale else s.maybe([version]))
    history = s.space.get_or_create(handle.id).content
    assert all(version > (write.version or 0) for write in history.kv_writes)
    history.write(key, value, version)


@step(2)
def unset_value(s):
    cell, handle = s.live(History)
    key = s.maybe(cell.content.kv, 0.8) or s.pick(KV_KEYS)
    with refused_if({CellClosed: cell.is_closed, KeyNotFound: key not in cell.content.kv}):
        handle.unset(key)
    cell.content.write(key, REMOVED)


@step(3)
def read_value(s):
    cell, handle = s.live(History)
    kv = cell.content.kv
    key = s.maybe(kv, 0.8) or s.pick(KV_KEYS)
    with refused_if({KeyNotFound: key not in kv}):
        entry = handle.entry(key)
    assert (entry.key, exact(entry.value), entry.version) == (key, exact(kv[key].value), kv[key].version)


@step(3)
def read_values(s):
    cell, handle = s.live(History)
    checks.check_kv(handle, cell.content)


@step(3)
def commit(s):
    """Its last op may fail, and then none applies."""
    (cell, handle), new, fails = writable(s), new_event(s), s.chance(0.15)
    key, value, data = s.pick(KV_KEYS), s.values.json(), s.values.binary()
    doomed, record_key = s.random.sample(RECORD_KEYS, 2)
    changes = [
        ops.append(new.event_type, new.payload, turn_id=new.turn_id, key=new.key),
        ops.set(key, value),
        ops.delete_records(key=doomed),
        ops.put_record(record_key, data, expected_version=2**63 - 1 if fails else None, erase=True),
    ]
    with refused_if({CellClosed: is_closed(cell), VersionConflict: fails}):
        appended, written, deleted, put = handle.commit(changes).results
    history = s.space.get_or_create(handle.id).content
    note_events(history, [new], [appended.event])
    history.write(key, value, written.version)
    assert deleted.deleted == (history.records.pop(doomed, None) is not None)
    history.records[record_key] = put.version, data


@step(2)
def read_records(s):
    cell, handle = s.live(History)
    checks.check_records(handle, cell.content.records)


@step(2)
def make_checkpoint(s):
    (cell, handle), label = s.live(History), s.values.text() if s.chance(0.8) else ""
    made = handle.checkpoint(label)
    assert (made.label, made.sequence) == (label, cell.content.sequence)
    cell.content.checkpoints[made.id] = label, cell.content.head


@step(1)
def read_checkpoints(s):
    cell, handle = s.live(History)
    assert {each.id: (each.label, each.sequence) for each in handle.checkpoints()} == {
        id: (label, sequence_at(path)) for id, (label, path) in cell.content.checkpoints.items()
    }


def _branches(history, handle):
    branches = handle.branches()
    assert sorted((each.head_sequence, each.active) for each in branches) == [
        (leaf, leaf == history.sequence) for leaf in history.leaves
    ]
    return branches


def _point(s, history, handle):
    """Some place in the history: as a request names it, and as a path."""
    places = {id: path for id, (_, path) in history.checkpoints.items()} | history.undos
    if checkpoint_id := s.maybe(places):
        return {"checkpoint_id": checkpoint_id}, places[checkpoint_id]
    if s.chance(0.4):
        branch = s.pick(_branches(history, handle))
        return {"branch_id": branch.id}, history.ends[branch.head_sequence]
    sequence = s.pick(history.after)
    return {"sequence": sequence}, history.after[sequence]


@step(3)
def restore(s):
    cell, handle = s.live(History)
    history = cell.content
    (point, path), (handle, preempt) = _point(s, history, handle), rewinding(s, cell, handle)
    with refused_if({CellClosed: cell.is_closed, CellLocked: is_barred(cell, handle, preempt)}):
        restored = handle.restore(**point, preempt=preempt)
    assert restored == sequence_at(path)
    cell.lock = None if preempt else cell.lock
    history.undos[restored.undo_checkpoint_id] = history.head
    rewound = NewEvent("rewound", {"checkpoint_id": point.get("checkpoint_id"), "target_sequence": restored})
    note_events(history, [rewound], handle.events(order="desc", limit=1), path)


def note_fork(s, parent, child_id, content):
    inherited = {name: getattr(parent, name) for name in ("metadata", "kind", "caller_id", "idle_seconds")}
    ancestors = (parent.id, parent.birth), *parent.ancestors
    return s.space.create(child_id, content=content, ancestors=ancestors, **inherited)


def free_id(s, cell, ids):
    """One of these ids for a copy of the cell. Whatever has it goes to the trash."""
    cell_id = s.pick(each for each in ids if each != cell.id)
    if other := s.space.cells.get(cell_id):
        s.client.cell(cell_id).delete()
        s.space.throw_away(other, "deleted")
    return cell_id


@step(1)
def fork(s):
    cell, handle = s.live(History)
    history, child_id = cell.content, s.pick(SESSION_IDS) if s.chance(0.3) else free_id(s, cell, SESSION_IDS)
    point, path = _point(s, history, handle) if s.chance(0.7) else ({}, history.head)
    if point.get("sequence") and s.chance(0.5):
        point = {"event_id": history.events[point["sequence"]].id}
    with refused_if({CellExists: child_id in s.space.cells}):
        info = handle.fork(child_id, **point).info()
    assert info.forked_from.sequence == sequence_at(path)
    checks.check_info(info, note_fork(s, cell, child_id, history.fork(path)))


@step(2)
def redact(s):
    cell, handle = s.live(History)
    history, is_unknown = cell.content, s.chance(0.1)
    keys = [s.pick(history.kv_writes).key] if history.kv_writes and s.chance(0.5) else []
    sequences = [s.pick(history.events)]
    with refused_if({EntryNotFound: is_unknown}):
        named = handle.redact([*sequences, *[history.sequence + 1] * is_unknown], keys)
    history.redact(sequences, keys)
    named = {*named, *(each.id for each in named.trashed)}
    assert {each.id for each in s.space.forks_of(cell)} - {cell.id} <= named
    assert named <= {each.id for each in s.space.every_cell() if each.forked_from}
