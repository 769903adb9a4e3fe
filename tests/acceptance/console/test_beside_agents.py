"""A cell's page while an agent writes to the cell, holds it, or has given it up; and in an outage."""

import re
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.programs import paused


@pytest.fixture(scope="module", autouse=True)
def failing(http, cell_named):
    """Five attempts take a quarter of a minute, so they are made while the first tests run."""

    def fail():
        queue = f"console-{uuid4().hex}"
        cells = [cell_named(f"{queue}-{end}") for end in "abcde"]
        for cell in cells:
            cell.post("/wake", queue=queue)
        for _ in range(5 * len(cells)):
            taken = http.post(f"/api/v1/queues/{queue}/take", json={"wait_seconds": 20}).json()
            cell_named(taken["cell_id"]).post("/lock/release", token=taken["lock"]["token"], done=False)
        return queue, cells

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(fail)


def decide_while_the_agent_writes(console, cell, button):
    cell.say("one", "two")
    cell.post("/kv", key="k", value="after two")
    page = console.open_cell(cell.id)
    console.entry(2).get_by_role("button", name=button).click()
    expect(page.get_by_label("Include what was written to KV after this event")).to_be_checked()
    cell.say("three")
    cell.post("/kv", key="k", value="after three")
    return page


def test_a_fork_of_the_newest_event_takes_nothing_that_came_later(console, cell, cell_named):
    page = decide_while_the_agent_writes(console, cell, "Fork from event #2")
    page.get_by_label("Id of the new cell").fill((fork := cell_named(f"{cell.id}-2")).id)
    console.confirm("Fork")
    expect(page.locator(".toast")).to_have_text("Forked from event #2")
    assert (fork.contents(), fork.get("/kv")["kv"]) == (["one", "two"], {"k": "after two"})


def test_a_restore_to_the_newest_event_keeps_nothing_that_came_later(console, cell):
    page = decide_while_the_agent_writes(console, cell, "Restore to event #2")
    console.allow_failed_requests("409")
    console.confirm("Restore")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("new events")
    console.confirm("Restore")
    expect(page.locator(".toast")).to_have_text("Restored to event #2")
    assert (cell.contents(), cell.get("/kv")["kv"]) == (["one", "two"], {"k": "after two"})


def test_a_fork_of_the_head_names_the_event_that_it_took(console, cell):
    cell.say("one")
    page = console.open_cell(cell.id)
    console.button("Fork").click()
    cell.say("two")
    console.confirm("Fork")
    expect(page.locator(".toast")).to_have_text("Forked from event #2")


def test_a_restore_of_a_locked_cell_names_the_holder_and_offers_to_take_the_lock(console, cell):
    cell.say("one", "two")
    token = cell.post("/lock", holder="<b>agent-7</b>", ttl_seconds=600)["lock"]["token"]
    console.allow_failed_requests("409")
    page = console.open_cell(cell.id)
    console.button("Restore to event #1").click()
    console.confirm("Restore")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("<b>agent-7</b>")
    # The second half of a double click that came after the answer is no consent.
    console.button("End the lock and restore").dispatch_event("click", {"detail": 2})
    expect(console.button("Cancel")).to_be_enabled()
    assert cell.contents() == ["one", "two"]
    console.confirm("End the lock and restore")
    console.expect_sequences([1, 3])
    with pytest.raises(httpx.HTTPStatusError, match="409"):
        cell.post("/lock/renew", token=token)


def test_a_dialog_that_is_still_loading_does_not_open_after_back(console, cell):
    cell.say("one", "two")
    page = console.open_cell(cell.id)
    page.get_by_role("link", name="Details").click()
    page.get_by_role("link", name="Transcript").click()
    console.button("Restore to event #1").evaluate(
        "button => { history.back(); addEventListener('popstate', () => button.click(), { once: true }); }"
    )
    expect(page.locator(".facts")).to_be_visible()
    # No dialog opens beside another, so this one would not.
    page.wait_for_timeout(300)
    console.button("Checkpoint").click()
    expect(page.get_by_role("dialog")).to_contain_text("Make a checkpoint")


def test_a_write_that_fails_after_its_page_was_left_says_so(console, cell):
    cell.say("one")
    console.allow_failed_requests("net::ERR_FAILED")
    console.open("nowhere")
    page, held = console.open_cell(cell.id), console.hold("**/fork")
    console.button("Fork").click()
    console.confirm("Fork")
    held()
    page.go_back()
    expect(page.get_by_text("There is no such page")).to_be_visible()
    held().abort()
    expect(page.locator(".toast")).to_contain_text("cannot be reached")


def test_a_fork_offers_undo_only_for_its_own_restores(console, cell, cell_named):
    cell.say("one", "two")
    cell.post("/restore", sequence=1)
    cell.say("three")
    fork = cell_named(cell.post("/fork")["cell"]["id"])
    fork.post("/restore", sequence=3)
    page = console.open_cell(fork.id)
    console.expect_sequences([1, 3, 5])
    expect(page.get_by_role("button", name="Undo")).to_have_count(1)
    console.button("Undo restore #5").click()
    console.confirm("Restore")
    console.expect_sequences([1, 3, 4, 6])


def test_a_transcript_that_failed_in_an_outage_loads_when_it_ends(console, cell):
    cell.say("one")
    console.allow_failed_requests("net::ERR_FAILED")
    console.page.route(re.compile("/turns|/checkpoints"), lambda route: route.abort())
    page = console.open("cell", id=cell.id)
    expect(page.get_by_role("alert")).to_contain_text(["The gateway cannot be reached."] * 2)
    page.unroute_all()
    console.expect_sequences([1])
    expect(page.get_by_role("link", name="Head #1")).to_be_visible()
    cell.say("two")
    expect(page.get_by_role("link", name="Head #2")).to_be_visible()


def test_a_page_is_not_live_while_its_cell_cannot_be_read(console, cell):
    cell.say("one")
    console.allow_failed_requests("503")
    page = console.open_cell(cell.id)
    page.route(f"**{cell.path}", lambda route: route.fulfill(status=503))
    cell.say("two")
    expect(page.locator(".stream")).to_have_text("Reconnecting…")
    page.unroute(f"**{cell.path}")
    cell.say("three")
    expect(page.locator(".stream")).to_have_text("Live")


def test_the_cluster_page_says_what_it_does_not_know(console, new_stack):
    console.url = (own := new_stack()).url
    httpx.post(f"{own.url}/api/v1/cells", json={"id": "a"}, trust_env=False).raise_for_status()
    with paused(own.pids()["worker-0"]):
        event, queued = {"event_type": "a", "payload": {}}, {"Prefer": "respond-async"}
        httpx.post(f"{own.url}/api/v1/cells/a/events", json=event, headers=queued, trust_env=False)
        page = console.open("cluster")
        expect(page.locator(".tiles")).to_contain_text("Shards serving0 of 4")
        for label in ("Cells", "Parked cells"):
            expect(page.locator(f".tiles dt:text-is('{label}') + dd")).to_have_text("unknown")
        expect(page.locator("td[data-label=Cells]")).to_have_text(["unknown"] * 4)
        expect(page.locator(".tiles dt:text-is('Longest lag') + dd")).to_have_text(re.compile("[1-9].* s"))


def test_a_heading_shows_a_failure_beside_a_reminder(console, failing):
    queue, cells = failing.result()
    cells[0].post("/wake", queue="reminders", at="2040-01-01T12:00:00Z")
    summary = console.open_cell(cells[0].id).locator(".summary")
    expect(summary).to_contain_text(re.compile("wakes .*2040.* in reminders"))
    expect(summary).to_contain_text(f"failed in {queue}")


def row_of(page, cell):
    return page.get_by_role("row").filter(has_text=cell.id)


def test_a_second_click_on_wake_again_wakes_no_other_cell(console, failing):
    queue, (_, clicked, following, *_) = failing.result()
    page = console.open("queues", id=queue)
    row_of(page, clicked).get_by_role("button").hover()
    for _ in range(2):
        page.mouse.down()
        page.mouse.up()
        expect(page.locator(".tiles dd").first).to_have_text("1")
    expect(row_of(page, clicked)).to_contain_text("woken")
    assert [wake["state"] for wake in following.get("/wakes")["wakes"]] == ["failed"]
    assert len(clicked.get("/wakes")["wakes"]) == 2


def test_waking_a_cell_that_has_been_deleted_makes_no_empty_one(console, failing, http):
    queue, (*_, deleted) = failing.result()
    console.allow_failed_requests("404")
    page, held = console.open("queues", id=queue), console.hold("**/wake")
    row_of(page, deleted).get_by_role("button").click()
    held()
    deleted.delete()
    held().continue_()
    expect(page.locator(".toast")).to_contain_text("Could not wake the cell")
    assert http.get("/api/v1/cells", params={"id_prefix": deleted.id}).json()["cells"] == []
