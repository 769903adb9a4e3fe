import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from cellq import Branch
from cellq_ops.rendering import transcribe, tree

STORED = "2026-05-06T00:00:00Z"


@pytest.mark.parametrize(
    ("event_type", "fields", "shown"),
    [
        ("entry.system", {"timestamp": "2024-03-01T12:00:00.5+02:00"}, "2024-03-01T10:00:00Z"),
        ("codex.event_msg", {"timestamp": "2024-03-01T10:00:00Z"}, "2024-03-01T10:00:00Z"),
        ("user_message", {"create_time": 1709287200.25}, "2024-03-01T10:00:00Z"),
        ("user_message", {"createdAt": 1709287200250}, "2024-03-01T10:00:00Z"),
        ("user_message", {"parts": [{"timestamp": "2024-03-01T10:00:00Z"}]}, "2024-03-01T10:00:00Z"),
        ("user_message", {"timestamp": "2024-03-01 10:00:00"}, "2024-03-01T10:00:00"),
        *(("user_message", {"timestamp": each}, STORED) for each in ("soon", 12, 1e300, True, None, [1])),
        ("booking", {"timestamp": "2024-03-01T10:00:00Z"}, STORED),
    ],
)
def test_a_message_that_has_a_time_of_its_own_is_shown_with_it(event_type, fields, shown):
    payload, stored = json.dumps({"content": "Hi"} | fields).encode(), datetime(2026, 5, 6, tzinfo=UTC)
    event = SimpleNamespace(sequence=1, parent_sequence=None, created_at=stored)
    event.event_type, event.payload = event_type, payload
    assert next(transcribe(event)).split()[1] == shown


def test_side_branches_hang_off_the_largest():
    parents = {1: 0, 2: 1, 3: 2, 4: 2, 5: 4, 6: 5}
    assert list(tree(parents, [Branch("x", 3, True), Branch("y", 6, False)], [])) == [
        "* 1..2 (2 events)",
        "|\\_ * 3  branch x (active)",
        "* 4..6 (3 events)  branch y",
    ]


def test_an_empty_cell_has_its_one_branch():
    assert list(tree({}, [Branch("x", 0, True)], [])) == ["* start  branch x (active)"]


def test_thousands_of_rewinds_give_a_narrow_tree():
    parents = {n: n - 2 if n % 2 == 0 else n - 1 for n in range(1, 6001)}
    lines = list(tree(parents, [], []))
    assert len(lines) == 6001
    assert max(map(len, lines)) < 20
