"""Following a cell, and what a browser may do with a cell token."""

import json
from itertools import islice

import pytest
from websockets.sync.client import connect

from cellq import Client, Forbidden, NewEvent, Unauthorized
from cellq.transports.call import segment
from tests.model import checks
from tests.model.cluster import PATIENCE_SECONDS
from tests.model.model import History
from tests.model.step import HTTP, refused_if, step
from tests.model.steps.history import note_events
from tests.model.values import EVENT_TYPES, SESSION_IDS


def open_session(s):
    return s.live(History, fits=lambda cell: not cell.is_closed)


def append_and_hear(s, cell, stream):
    new = NewEvent("note", s.values.json())
    note_events(cell.content, [new], [s.client.cell(cell.id).append(new.event_type, new.payload)])
    checks.check_events([next(stream)], cell.content.active[-1:])


@step(1)
def follow_a_cell(s):
    """Every branch's events, then those that come, and then perhaps its end."""
    cell, handle = open_session(s)
    since = s.pick(cell.content.after)
    earlier = [event for event in cell.content.events.values() if event.sequence > since]
    with handle.stream(since) as stream:
        checks.check_events(islice(stream, len(earlier)), earlier)
        append_and_hear(s, cell, stream)
        if s.chance(0.1):
            handle.delete()
            s.space.throw_away(cell, "deleted")
            assert list(stream) == []


@step(1, HTTP)
def append_over_a_socket(s):
    (cell, _), payload = open_session(s), s.values.object()
    url = f"{s.access.url.replace('http', 'ws')}/api/v1/cells/{segment(cell.id)}/ws"
    headers = {"authorization": f"Bearer {s.access.key}"}
    with connect(url, additional_headers=headers, proxy=None, open_timeout=PATIENCE_SECONDS) as socket:
        socket.send(json.dumps({"action": "append_event", "event_type": "note", "payload": payload}))
        heard = json.loads(socket.recv(PATIENCE_SECONDS))["data"]
    event = cell.content.append("note", payload)
    event.id = heard["id"]
    assert (heard["sequence"], checks.exact(heard["payload"])) == (event.sequence, checks.exact(payload))


@step(1, HTTP)
def issue_a_token(s):
    cell, handle = s.live(History)
    options = s.pick([{}, {}, {"scope": "all"}, {"event_types": [EVENT_TYPES[0]]}])
    s.kept.tokens.append((handle.token(10**6, **options), options, cell.id, cell.life))
    _use_token(s, *s.kept.tokens[-1])


@step(1, HTTP)
def use_an_old_token(s):
    _use_token(s, *s.pick(s.kept.tokens))


def _use_token(s, token, options, cell_id, life):
    cell = s.space.cells.get(cell_id)
    with Client(s.access.url, api_key=token, timeout_seconds=PATIENCE_SECONDS) as browser:
        handle = browser.cell(cell_id)
        with refused_if({Unauthorized: not cell or cell.life != life}):
            events = handle.events()
        types = options.get("event_types")
        checks.check_events(events, [e for e in cell.content.active if not types or e.event_type in types])
        other = browser.cell(s.pick(each for each in SESSION_IDS if each != cell_id))
        beyond = [other.events, browser.list_cells, handle.delete, handle.token]
        if options.get("scope") == "all":
            checks.check_kv(handle, cell.content)
        else:
            beyond += [handle.kv, handle.export, handle.checkpoints, lambda: checks.check_records(handle, {})]
        for call in s.random.sample(beyond, 3):
            with pytest.raises(Forbidden):
                call()
