"""A field that comes twice is refused, however the JSON spells it and whatever else it holds."""

import random

import pytest

from cellq_core.api.events import AppendEvent, AppendEvents
from cellq_core.api.records import CommitOps
from cellq_core.errors import InvalidRequest
from cellq_gateway import inputs

PIECES = [":", "\\", "u003a", "u003A", "\\u003a", '"', '":', ",", "a", "é", "{"]


def read(kind, body):
    return inputs.read_body(kind.operation.form, body.encode(), {})


def test_an_escaped_colon_does_not_hide_a_repeat():
    with pytest.raises(InvalidRequest, match="'event_type' comes more than once"):
        read(AppendEvent, r'{"event_type":"a","event_type":"b","turn_id":"t\u003a1","payload":{}}')


@pytest.mark.parametrize("seed", range(3))
def test_a_body_is_refused_exactly_if_a_field_repeats(seed):
    chance = random.Random(seed)

    def spelt(text):
        def spellings(sign):
            plain = f"\\{sign}" if sign in '\\"' else sign
            return plain, plain, f"\\u{ord(sign):04x}", f"\\u{ord(sign):04X}"

        return '"' + "".join(chance.choice(spellings(sign)) for sign in text) + '"'

    def text():
        return spelt("".join(chance.choices(PIECES, k=chance.randrange(4))))

    def members(pairs):
        chance.shuffle(pairs)
        colon = chance.choice([":", " : "])
        return "{" + ",".join(spelt(name) + colon + value for name, value in pairs) + "}"

    def payload():
        """It is the user's own, and may repeat a name."""
        return chance.choice([text(), "null", '"\\ud800"', members([("key", text()), ("key", text())])])

    def event(repeats, **others):
        makers = {"event_type": text, "payload": payload, "turn_id": lambda: "null", "key": text} | others
        names = [*makers, *chance.choices(list(makers), k=repeats)]
        return members([(name, makers[name]()) for name in names])

    for _ in range(500):
        repeats = chance.choice([0, 1, 1, 2])
        kind, body = chance.choice(
            [
                (AppendEvent, event(repeats)),
                (AppendEvents, members([("events", f"[{event(0)},{event(repeats)}]")])),
                (AppendEvents, members([("events", "[]")] * (1 + repeats) + [("wake", text())])),
                (CommitOps, members([("ops", f"[{event(repeats, op=lambda: spelt('append'))}]")])),
            ]
        )
        if repeats:
            with pytest.raises(InvalidRequest, match="more than once"):
                read(kind, body)
        else:
            assert type(read(kind, body)) is kind
