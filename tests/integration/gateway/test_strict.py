"""Nothing in a request is passed over. These walk the route table, so they cover later routes too."""

import json
import string
from typing import get_origin
from uuid import uuid4

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cellq import Client, InvalidRequest
from cellq_core.api.forms import MayBeEmpty, Members
from cellq_gateway.routing import route_table
from tests.integration.gateway.helpers import CELLS, Cell, http, memory_session, ok, receive, refused
from tests.integration.memory.helpers import Agent, failed

ROUTES = [route for route in route_table() if route.documented]
# Where just any text or number would be refused.
VALUES = {"since": "2030-01-31", "until": "2030-01-31", "strategy": "ours"}
VALUES |= {"vector": "AAAAAA==", "vectors": ["AAAAAA=="]}
# A field of a body that may be empty, and what it then means. Any other must be refused, or not be found.
EMPTY_MEANS = {
    "is stored as it is": "name summary label caller_id turn_id key value tags scopes payload metadata",
    "names nothing, beside a field that does": "sequences keys",
    "asks for nothing": "events ops queries refresh delete put known lineage vectors expected_records",
    "is the widest, as documented": "namespace prefix start end join prefixes suffixes",
    "is left out, as by Axonio's clients": "type memory_type session_id from target target_id strategy role",
}


@pytest.fixture(scope="module")
def caller(stack):
    with http(stack.url) as client:
        client.headers.update(memory_session(client))
        yield client


def example(label, shape):
    match shape:
        case msgspec.inspect.UnionType(types=[first, *_]):
            return example(label, first)
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            return 1
        case msgspec.inspect.RawType():
            return {}
        case _ if label in VALUES:
            return VALUES[label]
        case msgspec.inspect.StructType():
            tag = {shape.tag_field: shape.tag} if shape.tag else {}
            return tag | {f.encode_name: example(f.encode_name, f.type) for f in shape.fields if f.required}
        case msgspec.inspect.ListType():
            return [example("", shape.item_type)]
        case msgspec.inspect.LiteralType():
            return shape.values[0]
        case msgspec.inspect.BoolType():
            return False
    return "abcd"


def example_of(field):
    return example(field.label, msgspec.inspect.type_info(field.codec.shape))


def parameter(field):
    return f"{field.label}.key" if field.hint == Members else field.label


def least(form):
    return example("", msgspec.inspect.type_info(form.shape))


def written(pairs):
    return "{" + ",".join(f"{json.dumps(name)}:{json.dumps(value)}" for name, value in pairs) + "}"


def places(form, around=lambda text: text):
    """Each object in a body: its form, and a function that puts the rest of a body around its JSON."""
    yield form, around
    for field in form.fields:
        hole = ["@"] if get_origin(field.hint) is list else "@"
        text = json.dumps(least(form) | {field.label: hole})
        for inner in form.inner.get(field.label, ()):
            yield from places(inner, lambda part, text=text: around(text.replace('"@"', part)))


class Place:
    """The query of a route, or an object in its body."""

    def __init__(self, route, form, around=None):
        self.route, self.form, self.around = route, form, around
        self.fields = form.fields if form else []
        self.least = least(form) if form else {}

    def __repr__(self):
        return f"{self.route.name} {self.form.kind.__name__ if self.form else 'nothing'}"

    def send(self, caller, *pairs, cell="strict", headers=None):
        route, named = self.route, dict(pairs)
        pairs = [*(pair for pair in self.least.items() if pair[0] not in named), *pairs]
        query = least(route.query) if route.query else {}
        body = json.dumps(least(route.body)) if route.body else None
        if self.around:
            body = self.around(written(pairs))
        else:
            query = [(name, value[0] if isinstance(value, list) else value) for name, value in pairs]
        path = route.path.format_map(dict.fromkeys(route.params, "abcd") | {"id": cell})
        with caller.stream(route.method, path, params=query, content=body, headers=headers) as answer:
            said = json.loads(answer.read()) if answer.status_code >= 400 else {}
            return answer.status_code, said.get("detail") or said.get("error", "")


QUERIES = [Place(route, route.query) for route in ROUTES]
BODIES = [
    Place(route, *place)
    for route in ROUTES
    if route.body and not route.body.is_upload
    for place in places(route.body)
]


@st.composite
def slips(draw):
    """A function that misspells any name, as a slip of the hand or of the memory would."""
    at, letter = draw(st.integers(0, 30)), draw(st.sampled_from(string.ascii_lowercase))
    return draw(
        st.sampled_from(
            [
                lambda name: name[: at % len(name)] + name[at % len(name) + 1 :],
                lambda name: name[: at % len(name)] + letter + name[at % len(name) :],
                lambda name: name + "s",
                lambda name: name.upper(),
                lambda name: name.replace("_", "") + "[]",
            ]
        )
    )


@settings(derandomize=True, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck))
@given(slip=slips())
def test_any_misspelt_name_is_refused_and_the_nearest_is_offered(caller, slip):
    for place in (*QUERIES, *BODIES):
        known = [field.label for field in place.fields]
        for field in place.fields:
            if (wrong := slip(field.label)) not in (*known, "op"):
                status, said = place.send(caller, (wrong, example_of(field)))
                assert (status, repr(wrong) in said, "did you mean" in said) == (400, True, True), (
                    place,
                    said,
                )
                # A short name may be as near to another.
                assert len(field.label) < 7 or said.endswith(f"{field.label!r}?"), (place, said)


@pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.name)
def test_a_route_refuses_what_it_has_no_use_for(caller, route):
    places = [Place(route, route.query)]
    if route.needs != "public" and not (route.body and route.body.is_upload):
        places.append(Place(route, route.body, around=str))
    for place in places:
        status, said = place.send(caller, ("user_id", "bob"))
        assert (status, "'user_id'" in said) == (400, True), said


@pytest.mark.parametrize("place", [place for place in (*QUERIES, *BODIES) if place.fields], ids=repr)
def test_any_repeated_name_is_refused_unless_it_makes_a_list(caller, place):
    for field in place.fields:
        status, said = place.send(caller, *[(parameter(field), example_of(field))] * 2)
        if place.around or get_origin(field.hint) is not list:
            assert (status, f"{parameter(field)!r} comes more than once" in said) == (400, True), said
        else:
            assert field.label in ("tag", "event_type")
            assert (status, said) == place.send(caller, (field.label, example_of(field)))
            assert status == 200 or "is a WebSocket" in said


@pytest.mark.parametrize("place", [place for place in QUERIES if place.fields], ids=repr)
def test_any_empty_parameter_is_refused_unless_it_narrows_nothing(caller, place):
    for field in place.fields:
        status, said = place.send(caller, (parameter(field), ""))
        if field.hint == MayBeEmpty:
            assert (field.label in ("cursor", "q", "target"), "empty" in said) == (True, False)
        else:
            assert (status, f"{parameter(field)!r} is empty" in said) == (400, True), said


@pytest.mark.parametrize("place", [place for place in BODIES if place.fields], ids=repr)
def test_any_empty_field_is_refused_or_has_a_meaning(caller, place):
    meant = " ".join(EMPTY_MEANS.values()).split()
    Cell(caller, cell := f"strict-{uuid4()}").say("first")
    for field in place.fields:
        status, said = place.send(
            caller, (field.label, [] if isinstance(example_of(field), list) else ""), cell=cell
        )
        assert status < 500, said
        assert status >= 400 or field.label in meant, field.label


@pytest.mark.parametrize(
    "route", [route for route in ROUTES if route.needs != "public"], ids=lambda r: r.name
)
def test_any_header_that_is_repeated_with_another_value_is_refused(caller, route):
    for name in {"Authorization", *route.headers} - {"Prefer"}:
        status, said = Place(route, route.query).send(caller, headers=[(name, "1"), (name, "2")])
        assert (status, name.lower() in said) == (400, True), said


def test_a_repeated_preference_is_honoured_and_an_odd_token_or_key_refused(cell):
    headers = [("Prefer", "respond-async"), ("Prefer", "wait=5")]
    ok(cell.post("/events", headers, event_type="note", payload=1), 202)
    assert "empty" in refused(cell.post("/reopen", {"Idempotency-Key": ""}), 400, "invalid_request")
    for query in ("token", "token=", "token=a&token=b"):
        assert "'token'" in refused(cell.client.get(f"{cell.path}?{query}"), 400, "invalid_request")


@pytest.mark.parametrize(
    ("body", "said"),
    [
        ({"sequence": 1}, "'sequences'?"),
        ({"key": "k"}, "'keys'?"),
        ({}, "nothing"),
        ({"keys": None}, "nothing"),
    ],
)
def test_a_redaction_that_would_erase_nothing_is_refused(cell, body, said):
    cell.say("secret")
    assert said in refused(cell.post("/redact", **body), 400, "invalid_request")


def test_a_patch_a_filter_or_a_message_that_would_be_half_read_changes_nothing(cell):
    cell.say("kept")
    before = cell.get("/export").content
    assert "'summary'?" in refused(cell.patch(name="new", sumary="lost"), 400, "invalid_request")
    assert "more than once" in refused(cell.get("/events", event_type=["a", "b"]), 400, "invalid_request")
    assert (
        "$.events[1]"
        in cell.post("/events/batch", events=[{"event_type": "a", "payload": 1}, {"type": 1}]).text
    )
    with cell.socket() as socket:
        socket.send('{"action":"append_event","event_type":"note","payload":1,"expected":0}')
        assert "'expected_sequence'?" in receive(socket)["error"]
    assert cell.get("/export").content == before


def test_a_payload_may_repeat_its_own_names_and_the_consoles_page_takes_any_query(cell):
    text = '{"event_type":"a:b","turn_id":"\\u003a","payload":{"key":1,"key":2,"payload":"x:y"}}'
    assert '{"key":1,"key":2,"payload":"x:y"}' in cell.post_text("/events", text).text
    assert cell.client.get("/?utm_source=chat").status_code == 200


def test_a_search_of_memories_never_widens(stack):
    bob, alice, health = (f"{tag}:{uuid4()}" for tag in ("bob", "alice", "health"))
    with Agent(stack.url) as agent, Client(stack.url) as client:
        for content, tags in {
            "Bob's pills": [bob, health],
            "Alice's pills": [alice, health],
            "pills": [bob],
        }.items():
            agent.remember(content, tags=tags)
        assert agent.search("pills", False, tag=[bob, health]) == ["Bob's pills"]
        assert agent.contents(tag=[health, alice]) == ["Alice's pills"]
        assert [hit.content for hit in client.memory().search("pills", tag=(health, bob))] == ["Bob's pills"]
        shown = stack.cli("memory", "search", "pills", "--tag", bob, "--tag", health).stdout
        assert ("Bob's" in shown, "Alice's" in shown) == (True, False)
        for query in (
            {"user_id": "bob"},
            {"tags": bob},
            {"agent_id": ""},
            {"tag": [bob, ""]},
            {"branch": ""},
        ):
            failed(agent.get("/memories/search", q="pills", **query), 400, "invalid_request")
        for wanted in ({"tag": ""}, {"tag": []}, {"type": ""}, {"agent_id": ""}, {"session_id": ""}):
            with pytest.raises(InvalidRequest):
                client.memory().search("pills", **wanted)
        failed(agent.post("/memories", content="x", type="a", memory_type="b"), 400, "invalid_request")


def test_what_the_clients_of_cellz_and_axonio_send_is_taken(caller, stack):
    cell = Cell(
        caller, ok(caller.post(CELLS, json={"id": None, "name": None, "metadata": None}), 201)["cell"]["id"]
    )
    event = {"turn_id": None, "event_type": "user_message", "payload": {"content": "Hi"}}
    ok(cell.post("/events", **event), 201)
    ok(cell.post("/events/batch", events=[event]), 201)
    checkpoint = ok(cell.post("/checkpoints", label=None), 201)["checkpoint"]
    ok(cell.post("/restore", checkpoint_id=checkpoint["id"]))
    for body in (b"", b"{}", b"null"):
        ok(cell.post_text("/reopen", body))
    with Agent(stack.url, role="assistant", scopes=["*"], ttl_secs=3600) as agent:
        branch = ok(agent.post("/branches", name=uuid4().hex))["id"]
        agent.remember("Likes tea", type="context", tags=[], metadata={})
        agent.remember("Likes rain", type="", tags=None)
        assert ok(agent.get("/memories/search", q="", top_k=5, semantic="false")) == []
        ok(agent.get(f"/branches/{branch}/diff", target=""))
        ok(agent.post(f"/branches/{branch}/merge", target=""))


def test_a_repeated_action_on_a_websocket_is_refused(cell):
    with cell.socket() as socket:
        socket.send('{"action":"append_event","event_type":"note","payload":1,"action":"ping"}')
        assert "'action' comes more than once" in receive(socket)["error"]
        socket.send('{"action": "ping", "id": "a:\\u003a"}')
        assert receive(socket) == {"type": "pong"}
