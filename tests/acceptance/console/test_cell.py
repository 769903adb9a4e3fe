"""One cell's transcript, branch tree and actions."""

import json
import socket
import sys
from contextlib import contextmanager, suppress

from playwright.sync_api import expect

from cellq import Client
from tests.acceptance.console.story import tell
from tests.support import spellings
from tests.support.programs import ROOT, free_port, spawn, wait_until


def test_appends_arrive_live_and_results_fold_into_their_calls(console, cell, http):
    http.post("/api/v1/cells", json={"id": cell.id})
    page = console.open_cell(cell.id)
    expect(page.get_by_text("No events yet")).to_be_visible()

    cell.say("What is the weather?")
    expect(console.entry(1)).to_contain_text("What is the weather?")
    cell.append("tool_call", {"call_id": "c", "tool": "locate", "args": {"who": "me"}})
    expect(console.entry(2)).to_contain_text("no result")
    console.entry(2).locator("summary").click()
    cell.append("tool_result", {"call_id": "c", "ok": False, "output": "no signal"})
    expect(console.entry(2).locator(".result")).to_contain_text("no signal")
    expect(console.entry(2).locator("summary")).to_contain_text("failed")
    expect(console.entry(2).locator("summary")).to_be_focused()

    # The chat spelling, with an id used before and results in the other order.
    calls = [
        {"id": call_id, "type": "function", "function": {"name": tool, "arguments": '{"city":"Oslo"}'}}
        for call_id, tool in [("c", "forecast"), ("d", "tides")]
    ]
    cell.append("agent_message", {"role": "assistant", "content": None, "tool_calls": calls})
    for call_id, content in [("d", "low"), ("c", "rain"), ("stray", "unasked")]:
        cell.append("tool_result", {"role": "tool", "tool_call_id": call_id, "content": content})
    console.expect_sequences([1, 2, 4, 7])
    expect(console.entry(4).locator(".tool-name")).to_have_text(["forecast", "tides"])
    expect(console.entry(4).locator(".output")).to_have_text(["→ rain", "→ low"])
    expect(console.entry(7)).to_contain_text("unasked")

    http.delete(cell.path)
    console.allow_failed_requests("404")
    expect(page.get_by_text("This cell was deleted")).to_be_visible()


def test_the_adapters_tool_traffic_folds_too(console, cell):
    cell.append("item.function_call", {"call_id": "a", "name": "forecast", "arguments": "{}"})
    cell.append("item.function_call_output", {"call_id": "a", "output": "rain"})
    parts = [
        {"type": "text", "text": "Looking."},
        {"type": "tool_use", "id": "b", "name": "Read", "input": {}},
    ]
    cell.append("entry.assistant", {"message": {"content": parts}})
    result = {"type": "tool_result", "tool_use_id": "b", "content": "no file", "is_error": True}
    cell.append("entry.user", {"message": {"content": [result]}})
    page = console.open_cell(cell.id)
    expect(page.locator(".call summary")).to_have_text(["forecast{}→ rain", "Read{}→ no filefailed"])
    expect(page.locator(".entry .prose")).to_have_text(["Looking."])
    console.expect_sequences([1, 3])


def test_markup_stays_text_and_json_stays_as_sent(console, cell_named, name, http):
    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>"
    sent = r'{"2":12345678901234567890123,"1":1.0,"1":[1E400,-0,{}],"s":"\ud800\u0000\\\" ]}"}'
    cell = cell_named(f"{name}{markup}")
    http.post("/api/v1/cells", json={"id": cell.id, "name": markup, "metadata": {"note": markup}})
    cell.say(markup)
    cell.append(markup, markup)
    cell.post("/checkpoints", label=markup)
    cell.post("/kv", key=markup, value=markup)
    http.post(f"{cell.path}/kv", content=f'{{"key":"exact","value":{sent}}}')
    append_exact = f'{{"event_type":"exact","payload":{sent}}}'
    http.post(f"{cell.path}/events", content=append_exact)
    page = console.open_cell(cell.id)
    http.post(f"{cell.path}/events", content=append_exact)
    cell.append("tool_call", {"call_id": 1, "tool": markup, "args": markup})

    for place in (".entry .prose", ".entry.is-other .speaker", ".tool-name", ".tree", "h1"):
        expect(page.locator(place).first).to_contain_text(markup)
    exact = [console.entry(n).locator(".code").text_content() for n in (3, 4)]
    page.get_by_role("link", name="KV", exact=True).click()
    expect(page.locator(".facts dt", has_text=markup)).to_be_visible()
    exact.append(page.locator(".facts dt:has-text('exact') + dd").text_content())
    assert ["".join(text.split()) for text in exact] == ["".join(sent.split())] * 3
    page.get_by_role("link", name="Details").click()
    expect(page.locator(".facts dt:text-is('Metadata') + dd")).to_contain_text(markup)
    expect(page.locator("main script, main img")).to_have_count(0)
    assert page.evaluate("window.ran") is None


def _accepts(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextmanager
def _relay(port, stack, log):
    process = spawn([sys.executable, ROOT / "tests/support/relay.py", port, stack.port], log)
    try:
        wait_until(lambda: _accepts(port), "the relay to listen")
        yield
    finally:
        process.kill()
        process.wait()


def test_a_broken_connection_resumes_with_no_gap_and_no_repeat(console, cell, stack, tmp_path):
    port = free_port()
    console.url = f"http://127.0.0.1:{port}"
    console.allow_failed_requests("net::ERR_")
    cell.say("one")
    with _relay(port, stack, tmp_path / "relay.log"):
        page = console.open_cell(cell.id)
        console.expect_sequences([1])
        cell.say("two")
        console.expect_sequences([1, 2])
    expect(page.locator(".stream")).to_have_text("Reconnecting…")
    cell.say("three", "four")
    with _relay(port, stack, tmp_path / "relay.log"):
        expect(page.locator(".stream")).to_have_text("Live")
        console.expect_sequences([1, 2, 3, 4])
        cell.say("five")
        expect(page.locator(".entry .prose")).to_have_text(["one", "two", "three", "four", "five"])
    assert any("/stream?since=2&incarnation=" in url for url in console.requests)


def test_fork_from_an_event_opens_the_new_cell_which_exports(console, cell, cell_named):
    cell.say("one", "two", "three")
    page = console.open_cell(cell.id)
    console.button("Fork from event #2").click()
    new_id = page.get_by_label("Id of the new cell")
    new_id.fill(cell.id)
    console.allow_failed_requests("409|net::ERR_FAILED")
    new_id.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("exists")

    child = cell_named(f"../{cell.id}/会话 1?#%2F+&")
    new_id.fill(child.id)
    # The fork is made and its answer lost. Under a new idempotency key, a second try would find the id taken.
    page.route("**/fork", lambda route: (route.fetch(), route.abort()), times=1)
    new_id.press("Enter")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot be reached")
    new_id.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(child.id)
    console.expect_sequences([1, 2])
    assert (child.contents(), cell.contents()) == (["one", "two"], ["one", "two", "three"])

    with page.expect_download() as download:
        console.button("Export").click()
    assert json.loads(download.value.path().read_bytes()) == child.get("/export")
    page.locator(".summary").get_by_role("link", name=cell.id).click()
    expect(page.locator(".entry.marked")).to_contain_text("two")


def test_a_second_click_while_a_dialog_loads_opens_no_second_one(console, cell):
    cell.say("one", "two")
    page = console.open_cell(cell.id)
    # Both clicks come before any answer can.
    console.button("Restore to event #1").evaluate("button => { button.click(); button.click(); }")
    console.button("Restore").click()
    console.expect_sequences([1, 3])
    expect(page.locator("dialog")).to_have_count(0)


def test_restore_asks_first_and_leaves_the_old_branch_to_read(console, cell):
    cell.say("one", "two", "three")
    page = console.open_cell(cell.id)
    console.button("Restore to event #1").click()
    expect(console.button("Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    expect(console.button("Restore to event #1")).to_be_focused()

    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_be_visible()
    cell.say("four")
    console.allow_failed_requests("409")
    console.button("Restore").click()
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("new events")
    assert cell.contents() == ["one", "two", "three", "four"]

    console.button("Restore").click()
    console.expect_sequences([1, 5])
    assert cell.contents() == ["one"]
    page.get_by_role("link", name="End of branch").click()
    expect(page.get_by_text("Event #4 is not on the active branch")).to_be_visible()
    console.expect_sequences([1, 2, 3, 4])

    page.get_by_role("link", name="Back to the active branch").click()
    console.expect_sequences([1, 5])
    cell.post("/restore", sequence=3)
    console.expect_sequences([1, 2, 3, 6])


def test_the_tree_shows_checkpoints_and_compactions_and_restores_a_checkpoint(console, stack, cell):
    with Client(stack.url) as client:
        tell(client, cell.id)
    page = console.open_cell(cell.id)
    expect(page.locator(".tree li > :first-child, .tree .skipped")).to_have_text(
        [
            *("Start", "6 events", "before the fix #7", "5 events", "End of branch #13"),
            *("Restored to #7 #14", "Compaction #15", "5 events", "index works #21", "Head #22"),
        ]
    )
    cell.post("/kv", key="plan", value="after the last event")
    console.button("Checkpoint").click()
    page.get_by_label("Label").fill("planned")
    console.button("Make checkpoint").click()
    row = page.locator(".tree li", has_text="planned")
    row.hover()
    cell.post("/kv", key="plan", value="changed")
    row.get_by_role("button", name="Restore").click()
    console.button("Restore").click()
    expect(console.entry(23)).to_contain_text("Went back to event #22")
    assert cell.get("/kv") == {"kv": {"plan": "after the last event"}}


def test_ten_thousand_events_are_read_and_drawn_a_window_at_a_time(console, cell):
    cell.say(*map(str, range(1, 10_001)))
    # #10000 ends up as no branch's head, so nothing in the list of branches points at the jump after it.
    cell.say("aside", parent_sequence=5000)
    cell.say("back", parent_sequence=10_000)
    answers = []
    console.page.on("response", lambda response: "/events" in response.url and answers.append(response))
    page = console.open_cell(cell.id)
    console.expect_sequences([*range(9902, 10_001), 10_002])
    expect(page.locator(".tree li > :first-child, .tree .skipped")).to_have_text(
        [
            *("Start", "4,999 events", "Branch point #5000", "4,999 events"),
            *("Event #10000", "End of branch #10001", "Head #10002"),
        ]
    )
    assert sum(len(answer.json()["events"]) for answer in answers) < 150

    page.get_by_role("link", name="End of branch").click()
    console.expect_sequences([*range(4902, 5001), 10_001])
    page.locator(".edge button", has_text="earlier").click()
    console.expect_sequences([*range(4802, 5001), 10_001])
    expect(console.entry(4902)).to_be_in_viewport()

    page.locator(".transcript-foot button", has_text="First").click()
    console.expect_sequences(range(1, 102))
    for last in (201, 301, 401):
        page.locator(".edge button", has_text="later").click()
        console.expect_sequences(range(max(1, last - 299), last + 1))

    page.locator(".transcript-foot button", has_text="Latest").click()
    expect(console.entry(10_002)).to_be_in_viewport()
    cell.say(*["burst"] * 2000)
    expect(console.entry(12_002)).to_be_in_viewport()
    assert page.locator(".entry").count() <= 300


def test_the_keyboard_alone_reaches_an_event_and_its_payload(console, cell):
    cell.say("one", "two")
    page = console.open("cells")
    expect(page.get_by_role("heading", name="Cells", exact=True)).to_be_visible()
    page.keyboard.press("/")
    page.keyboard.insert_text(cell.id)
    expect(page.locator(".row-link")).to_have_text([cell.id])
    page.wait_for_url(f"**id_prefix={cell.id}")
    expect(page.locator(".row-link")).to_have_text([cell.id])
    for key in ["Tab"] * 4 + ["Enter"]:
        page.keyboard.press(key)
    console.expect_sequences([1, 2])
    for key in ["j", "j", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    expect(console.entry(2).locator(".payload")).to_contain_text('"content": "two"')
    expect(console.button("JSON of event #2")).to_have_css("outline-style", "solid")
    expect(console.entry(2).locator(".tools")).to_have_css("opacity", "1")


def test_redacted_text_leaves_a_transcript_that_is_open(console, cell):
    cell.say("my card is 4111")
    page = console.open("cell", id=cell.id)
    expect(console.entry(1)).to_contain_text("4111")
    cell.post("/redact", sequences=[1])
    cell.say("and the page stays live")
    console.expect_sequences([1, 2])
    expect(page.locator("body")).not_to_contain_text("4111", timeout=30_000)


def call_with_results(cell):
    cell.say("Prices?")
    cell.append("agent_message", {"content": spellings.USES})
    for result in spellings.RESULTS:
        cell.append("user_message", {"content": [result]})


def test_a_link_to_a_call_off_the_active_branch_shows_its_results(console, cell):
    call_with_results(cell)
    cell.say("Never mind", parent_sequence=1)
    for at in (2, 3):
        console.open_cell(cell.id, at=at)
        expect(console.page.get_by_text(f"Event #{at} is not on the active branch")).to_be_visible()
        expect(console.entry(2).locator(".output")).to_have_count(2)
        console.expect_sequences([1, 2])


def test_a_restore_on_a_calls_card_names_the_results_that_it_leaves_out(console, cell):
    call_with_results(cell)
    dialog = console.open_cell(cell.id).get_by_role("dialog")
    for name, left_out in (("Restore to event #2", "(#3, #4)"), ("Fork from event #3", "(#4)")):
        console.button(name).click()
        expect(dialog).to_contain_text(f"The results in this card {left_out} came later")
        console.button("Cancel").click()
        console.entry(2).locator("summary").first.click()


def test_a_restore_that_is_sent_cannot_seem_cancelled(console, cell):
    cell.say("one", "two")
    page, held = console.open_cell(cell.id), console.hold("**/restore")
    console.button("Restore to event #1").click()
    console.button("Restore").click()
    expect(console.button("Cancel")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_contain_text("can no longer be cancelled")
    held().continue_()
    expect(page.get_by_role("dialog")).to_have_count(0)
    console.expect_sequences([1, 3])


def test_a_cell_that_is_opened_before_its_first_event_appears(console, cell):
    console.allow_failed_requests("404")
    expect(console.open("cell", id=cell.id).get_by_text("There is no such cell")).to_be_visible()
    cell.say("Here now")
    expect(console.entry(1)).to_contain_text("Here now")


def test_a_copy_has_its_own_title_and_a_parent_shows_its_forks(console, cell, cell_named):
    cell.say("one")
    copy = cell_named(f"{cell.id}-copy")
    copy.post("/import", **cell.get("/export"))
    copy.post("/fork", id=f"{cell.id}-fork")
    page = console.open_cell(copy.id)
    expect(page.get_by_role("heading", level=1)).to_have_text(copy.id)
    page.get_by_role("link", name="1 fork").click()
    expect(page.locator(".row-link")).to_have_text([f"{cell.id}-fork"])
