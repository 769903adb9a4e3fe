"""Search, for both clients over both transports."""

import random
from contextlib import suppress

import httpx
import msgspec
import pytest

import cellq
from cellq import Client, InvalidRequest, NewEvent


def places(hits):
    return [(hit.cell_id.rpartition("/")[2], hit.sequence) for hit in hits]


def say(cell, *texts):
    return cell.append_batch([NewEvent("user_message", {"content": text}) for text in texts])


def later_than(client, name):
    """Wait until a write is sure to be in a later millisecond."""
    clock = client.cell(f"clock-{name}")
    now = clock.append("tick", 1).created_at
    while clock.append("tick", 1).created_at == now:
        pass


def test_a_search_gives_what_a_plain_scan_gives_whatever_was_done(url, name):
    chance, words = random.Random(url[0]), [f"w{n}" for n in range(12)]

    def some():
        return " ".join(chance.choices(words, k=3))

    with Client(url) as client:

        def any_cell():
            return client.cell(f"{name}/{chance.randrange(10)}")

        moves = [
            *[lambda cell: say(cell, some(), some())] * 5,
            lambda cell: cell.append("note", some(), parent_sequence=1),
            lambda cell: cell.append("note", some(), key="once"),
            lambda cell: cell.append("note", [some(), " " * 2**20]),
            lambda cell: cell.set("kv", some()),
            lambda cell: cell.restore(sequence=chance.randrange(6)),
            lambda cell: cell.redact([chance.randint(1, 4)]),
            lambda cell: cell.fork(any_cell().id),
            lambda cell: client.import_cell(cell.export(), any_cell().id),
            lambda cell: cell.evict(),
            lambda cell: cell.clear(),
            lambda cell: cell.delete(),
        ]
        found = 0
        for step in range(160):
            with suppress(cellq.Refused):
                chance.choice(moves)(any_cell())
            if step % 10 == 9:
                word, cells = chance.choice(words), client.list_cells(id_prefix=name, order="updated")
                wanted = [
                    (info.id, event.sequence)
                    for info in cells
                    for event in client.cell(info.id).events()
                    if word in str(event.payload).replace("'", " ").split()
                ]
                hits = client.search(word, id_prefix=name, limit=None)
                assert [(hit.cell_id, hit.sequence) for hit in hits] == wanted
                found += len(wanted)
    assert found > 20


def test_hits_come_from_the_cell_that_changed_last_and_fit_the_filters(client, name):
    for end, options in {"a": {"caller_id": "ada"}, "b": {"kind": "job"}, "c": {}}.items():
        cell = client.create(f"{name}/{end}", **options)
        say(cell, "no", f"Ticket {name} is late")
        later_than(client, name)
    client.cell(f"{name}/a").append("tool_result", {"output": {"ticket": name}})
    assert places(client.search(name)) == [("a", 2), ("a", 3), ("c", 2), ("b", 2)]
    (hit,) = client.search(name, kind="job")
    assert (hit.cell_id, hit.sequence, hit.snippet) == (f"{name}/b", 2, f"Ticket {name} is late")
    assert places(client.search(f"late {name}", caller_id="ada")) == [("a", 2)]
    assert places(client.search(name, event_type="tool_result")) == [("a", 3)]
    assert places(client.cell(f"{name}/a").search(name, since=2)) == [("a", 3)]
    assert client.search(f"no {name}") == client.search("?! *") == []


@pytest.mark.parametrize("limit", [1, 3, 7])
def test_pages_give_every_hit_once(stack, name, limit):
    with Client(stack.redis_url) as client:
        for number in range(6):
            say(client.cell(f"{name}/{number}"), *[name] * number, "other")
        whole = client.search(name, limit=None)
    hits, query = [], {"q": name, "limit": limit}
    while query.get("cursor", "") is not None:
        page = httpx.get(f"{stack.url}/api/v1/search", params=query, trust_env=False).json()
        assert (page.keys(), len(page["hits"]) <= limit) == ({"hits", "next_cursor"}, True)
        hits, query["cursor"] = hits + msgspec.convert(page["hits"], list[cellq.Hit]), page["next_cursor"]
    assert (hits, len(hits), whole.next_cursor) == (whole, 15, None)


def test_a_cell_that_changes_while_a_reader_pages_is_not_passed_over(client, name):
    for end in "abc":
        say(client.cell(f"{name}/{end}"), name)
        later_than(client, name)
    first = client.search(name, limit=1)
    say(client.cell(f"{name}/a"), "moves ahead")
    assert places(first + client.search(name, cursor=first.next_cursor)) == [("c", 1), ("b", 1), ("a", 1)]


def test_a_bad_search_names_its_cause(client):
    for query, cause in ((" ", "query is empty"), ("x" * 1025, "limit is 1024"), ("\ud800", "surrogate")):
        with pytest.raises(InvalidRequest, match=cause):
            client.search(query)
    for options in ({"limit": 0}, {"cursor": "x"}, {"cursor": "lQHCwKEfAQ"}, {"event_type": ""}):
        with pytest.raises(InvalidRequest, match=r"limit|cursor|cell id|event_type"):
            client.search("word", **options)


def test_no_query_is_syntax_and_a_snippet_is_the_text_itself(url, name):
    text = f'{name} NEAR(a, b) NOT col:val "; DROP TABLE events; -- <b>\\d+ 100% [x] ^$ \x1b\0'
    with Client(url) as client:
        say(client.cell(name), text)
        for part in (text, *text.split(), '"', '""', "'", "\\", "(?", "\0"):
            assert [hit.snippet for hit in client.search(f"{name} {part}")] == [text], part
