"""Deleting and undeleting a cell, and correcting memories."""

from playwright.sync_api import expect

from cellq import Client


def confirm(console, word):
    console.page.get_by_role("dialog").get_by_role("button", name=word).click()


def test_a_cell_is_deleted_and_undeleted_from_its_page_or_the_trash(console, name, cell_named):
    cell = cell_named(f"{name}/<b>")
    cell.say("keep me")
    console.allow_failed_requests("404")
    page = console.open_cell(cell.id)
    for from_the_trash in False, True:
        console.button("Delete").click()
        confirm(console, "Delete")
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
        confirm(console, "Save")
        expect(found).to_have_text(["drinks <b>coffee</b>"])
        assert memory.recall(key).content == "drinks <b>coffee</b>"
        console.button("Delete").click()
        confirm(console, "Delete")
        expect(page.get_by_text("No memories match")).to_be_visible()

        console.open("memory", tab="diff", branch=name)
        expect(page.locator(".notice")).to_contain_text("would add 51, update 0 and delete 0. Conflicts: 0.")
        expect(page.locator(".memories li").first).to_contain_text("a merge adds it")
        expect(page.locator(".memories li").first).to_contain_text("bob")
