"""The transcript can read events that its stream never gave."""

from playwright.sync_api import expect


def test_events_that_only_the_transcript_read_are_not_kept_once_they_are_lost(console, cell, cell_named):
    cell.say("one")
    copy = cell_named(cell.post("/fork")["cell"]["id"])
    console.allow_failed_requests("net::ERR_FAILED")
    console.page.route("**/stream?*", lambda route: route.abort())
    page = console.open("cell", id=cell.id, at=1)
    console.expect_sequences([1])
    cell.say("lost")
    console.button("Latest").click()
    console.expect_sequences([1, 2])
    cell.http.delete(cell.path)
    copy.post("/fork", id=cell.id)
    cell.say("new")
    # The page's polls may have met the moment without a cell.
    console.allow_failed_requests("404")
    page.unroute("**/stream?*")
    expect(page.get_by_role("alert")).to_contain_text("were lost")
