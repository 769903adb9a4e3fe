"""Deleting and undeleting a cell, and correcting memories."""

import pytest
from playwright.sync_api import expect

from cellq import Client


def test_a_cell_is_deleted_and_undeleted_from_its_page_or_the_trash(console, name, cell_named):
    cell = cell_named(f"{name}/<b>")
    cell.say("keep me")
    console.allow_failed_requests("404")
    page = console.open_cell(cell.id)
    for from_the_trash in False, True:
        console.button("Delete").click()
        console.confirm("Delete")
        expect(page.get_by_text("This cell was deleted")).to_be_visible()
        if from_the_trash:
            page.get_by_role("link", name="Trash").click()
            expect(page.get_by_role("row").filter(has_text=cell.id)).to_have_count(1)
        console.button(f"Undelete {cell.id}").click()
        expect(console.entry(1)).to_contain_text("keep me")
        expect(page.locator(".stream")).to_have_text("Live")
    cell.say("and go on")
    console.expect_sequences([1, 2])


def test_memories_are_paged_filtered_by_owner_edited_and_deleted(console, name, stack):
    with Client(stack.url) as client:
        memory = client.memory().on(client.memory().create_branch(name))
        for number in range(51):
            memory.remember(f"number {number}", type=name, caller_id="bob")
        key = memory.remember("drinks tea", type=name, caller_id="<i>ada</i>", tags=["taste"])
        page = console.open("memory", branch=name, type=name)
        found = page.locator(".memories .prose")
        expect(found).to_have_count(50)
        page.get_by_role("link", name="Older").click()
        expect(found).to_have_text(["number 1", "number 0"])
        page.get_by_role("link", name="Newer").click()
        page.get_by_role("link", name="<i>ada</i>").click()
        expect(page.get_by_label("Caller")).to_have_value("<i>ada</i>")
        page.get_by_label("Tag").fill("taste")
        page.keyboard.press("Enter")
        expect(found).to_have_text(["drinks tea"])

        console.button("Edit").click()
        page.get_by_label("Text").fill("drinks <b>coffee</b>")
        console.confirm("Save")
        expect(found).to_have_text(["drinks <b>coffee</b>"])
        assert memory.recall(key).content == "drinks <b>coffee</b>"
        console.button("Delete").click()
        console.confirm("Delete")
        expect(page.get_by_text("No memories match")).to_be_visible()

        console.open("memory", tab="diff", branch=name)
        expect(page.locator(".notice")).to_contain_text("would add 51, update 0 and delete 0. Conflicts: 0.")
        expect(page.locator(".memories li").first).to_contain_text("a merge adds it")
        expect(page.locator(".memories li").first).to_contain_text("bob")


def trash_of(http, cell_id):
    return http.get("/api/v1/trash", params={"id_prefix": cell_id}).json()["cells"]


def test_the_copy_that_is_chosen_in_the_trash_comes_back(console, cell):
    for text in ("older", "newer"):
        cell.say(text)
        cell.delete()
    console.open("trash", id_prefix=cell.id)
    expect(buttons := console.button(f"Undelete {cell.id}")).to_have_count(2)
    buttons.last.click()
    expect(console.entry(1)).to_contain_text("older")


def test_a_session_that_was_written_to_after_its_deletion_is_recovered(console, cell, http):
    cell.say("the", "session")
    cell.delete()
    cell.say("stray")
    console.allow_failed_requests("409")
    page = console.open("trash", id_prefix=cell.id)
    console.button(f"Undelete {cell.id}").click()
    expect(page.get_by_role("dialog")).to_contain_text("1 event")
    assert cell.contents() == ["stray"]
    console.confirm("Replace")
    expect(page.locator(".entry .prose")).to_have_text(["the", "session"])
    assert [each["event_sequence"] for each in trash_of(http, cell.id)] == [1]


def test_the_trash_shows_names_and_causes_and_asks_before_a_deleted_user_returns(console, cell, http, stack):
    http.post("/api/v1/cells", json={"id": cell.id, "name": "Trip to Oslo", "caller_id": cell.id})
    with Client(stack.url) as client:
        client.delete_caller(cell.id)
    page = console.open("trash", caller_id=cell.id)
    row = page.get_by_role("row").filter(has_text=cell.id)
    expect(row).to_contain_text("Trip to Oslo")
    expect(row).to_contain_text("caller deleted")
    console.button(f"Undelete {cell.id}").click()
    expect(page.get_by_role("dialog")).to_contain_text("All of this caller's data was deleted")
    assert len(trash_of(http, cell.id)) == 1
    console.confirm("Undelete")
    expect(page.get_by_role("heading", level=1)).to_have_text("Trip to Oslo")


def test_undelete_pressed_again_writes_once_and_a_lost_answer_is_no_failure(console, cell):
    cell.say("one")
    cell.delete()
    console.allow_failed_requests("net::ERR_FAILED")
    page, held = console.open("trash", id_prefix=cell.id), console.hold("**/undelete")
    console.button(f"Undelete {cell.id}").evaluate("button => { button.click(); button.click(); }")
    # The list stays as it is, as it does between two of its refreshes.
    page.route("**/trash?*", lambda route: route.abort())
    held().fetch()
    assert len([url for url in console.requests if url.endswith("/undelete")]) == 1
    held().abort()
    expect(page.locator(".toast")).to_contain_text("cannot be reached")
    console.button(f"Undelete {cell.id}").click()
    expect(console.entry(1)).to_contain_text("one")


@pytest.mark.parametrize(("verb", "confirm"), [("Edit", "Save"), ("Delete", "Delete")])
def test_a_memory_that_an_agent_has_changed_is_shown_before_it_is_lost(console, name, memory, verb, confirm):
    key = memory.remember("drinks tea", type=name)
    console.allow_failed_requests("409")
    page = console.open("memory", branch=name, type=name)
    console.button(verb).click()
    if verb == "Edit":
        page.get_by_label("Text").fill("drinks green tea")
    for text in ("is allergic to tea", "is allergic to nuts"):
        memory.update(key, text)
        page.get_by_role("dialog").get_by_role("button", name=confirm).click()
        expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(text)
        assert memory.recall(key).content == text
    console.confirm(f"{confirm} anyway")
    expect(page.locator(".memories .prose")).to_have_text(["drinks green tea"] if verb == "Edit" else [])


def test_back_closes_a_dialog(console, name, memory):
    memory.remember("drinks tea", type=name)
    page = console.open("memory", type=name)
    page.locator("[role=search] [name=branch]").select_option(name)
    console.button("Delete").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.go_back()
    expect(page.locator("dialog")).to_have_count(0)


def test_a_delete_dialog_says_what_it_deletes(console, name, memory, cell, http):
    memory.remember("drinks tea", type=name, caller_id="ada")
    dialog = console.open("memory", branch=name, type=name).get_by_role("dialog")
    console.button("Delete").click()
    for text in ("drinks tea", "ada", name):
        expect(dialog).to_contain_text(text)
    http.post("/api/v1/cells", json={"id": cell.id, "name": "Trip to Oslo"})
    console.open_cell(cell.id)
    console.button("Delete").click()
    for text in ("Trip to Oslo", cell.id):
        expect(dialog).to_contain_text(text)


def test_deleting_the_last_memory_of_a_page_shows_the_page_before(console, name, memory):
    for number in range(51):
        memory.remember(f"number {number}", type=name)
    page = console.open("memory", branch=name, type=name, offset=50)
    console.button("Delete").click()
    console.confirm("Delete")
    expect(page.locator(".memories .prose")).to_have_count(50)


@pytest.mark.parametrize("view", ["cells", "trash"])
def test_a_later_page_that_has_become_empty_gives_way_to_an_earlier_one(
    console, name, cell_named, http, view
):
    for cell in (older := cell_named(f"{name}-a")), cell_named(f"{name}-b"):
        cell.say("one")
        if view == "trash":
            cell.delete()
    first = http.get(f"/api/v1/{view}", params={"id_prefix": name, "limit": 1}).json()
    (kept,) = (each["id"] for each in first["cells"])
    http.delete(cell.path if kept == older.id else older.path, params={"now": True})
    page = console.open(view, id_prefix=name, cursor=first["next_cursor"])
    expect(page.locator("tbody tr")).to_contain_text([kept])


def test_a_search_before_the_branches_have_loaded_stays_on_its_branch(console, name, memory):
    memory.remember("drinks tea", type=name)
    held = console.hold("**/v1/branches")
    page = console.open("memory", branch=name, type=name, match="words")
    held()
    page.get_by_role("searchbox").fill("tea")
    page.keyboard.press("Enter")
    expect(page.locator(".pager")).to_contain_text("The best 1 memory")
