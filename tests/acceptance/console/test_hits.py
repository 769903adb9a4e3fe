"""A search's hits, and the places that they lead to."""

import json

import pytest
from playwright.sync_api import expect

FILLER = "Some words that say nothing.\n" * 400


def open_hit(console, cell, query):
    page = console.open("search", q=query, id_prefix=cell.id)
    page.get_by_role("list", name="Hits").get_by_role("link").click()
    return page


def test_erased_text_does_not_come_back_with_the_list_of_hits(console, cell):
    cell.say("my card is 4111")
    page = open_hit(console, cell, "card")
    expect(console.entry(1)).to_contain_text("4111")
    cell.post("/redact", sequences=[1])
    page.go_back()
    expect(page.get_by_text("Nothing found")).to_be_visible()


def test_a_hit_has_its_speaker_and_time(console, cell):
    cell.say("a refund?")
    cell.append("entry.assistant", {"message": {"content": "no refund"}})
    cell.append("audit", "refund")
    page = console.open("search", q="refund", id_prefix=cell.id)
    expect(page.locator(".hits .speaker")).to_have_text(["User", "Agent", "audit"])
    times = page.locator(".hits time").evaluate_all("times => times.map(time => time.dateTime)")
    assert times == [event["created_at"] for event in cell.get("/events")["events"]]


# Each word that is searched for, how it is written in its event, and that event.
PLACES = [
    ("apple", "Apple", "user_message", {"content": f"pineapple {FILLER}Apple {FILLER}"}),
    ("prompt", "prompt", "system_message", {"content": f"{FILLER * 50}prompt"}),
    ("creme", "Crème", "agent_message", {"content": f"ﬁ Straße {FILLER}Crème"}),
    ('"say so"', "say, so", "agent_message", {"content": f"{FILLER}say, so"}),
    ("idea", "idea", "agent_message", {"content": [{"type": "thinking", "thinking": f"{FILLER}idea"}]}),
    ("oslo", "Oslo", "tool_call", {"call_id": "c", "tool": "find", "args": {"text": f"{FILLER}Oslo"}}),
    (
        "北京",
        r"\u5317\u4eac",
        "tool_result",
        {"call_id": "c", "output": json.dumps([*range(900), "在北京市"])},
    ),
    ("trace7", "trace7", "user_message", {"content": "Hi", "extra": {"log": f"{FILLER}trace7"}}),
    ("custom", "custom", "audit", {"rows": [*range(900), "custom"]}),
]


@pytest.mark.parametrize("width", [1200, 360])
def test_the_word_of_a_hit_is_marked_and_in_sight_wherever_it_stands(console, cell, width):
    cell.post("/events/batch", events=[{"event_type": kind, "payload": said} for *_, kind, said in PLACES])
    console.page.set_viewport_size({"width": width, "height": 700})
    for query, written, *_ in PLACES if width > 360 else PLACES[5:7]:
        mark = open_hit(console, cell, query).locator(".entry.marked mark")
        expect(mark).to_have_text([written])
        expect(mark).to_be_in_viewport(ratio=0.9)


def test_find_marks_its_word_and_the_text_before_it_can_be_read(console, cell):
    cell.say(f"The start. {FILLER}needle")
    page = console.open_cell(cell.id)
    page.get_by_label("Find in this cell").fill("needle")
    page.keyboard.press("Enter")
    expect(page.locator("mark")).to_be_in_viewport()
    console.button("Show from the start").click()
    expect(console.entry(1).locator(".prose")).to_have_text(f"The start. {FILLER}needle")
