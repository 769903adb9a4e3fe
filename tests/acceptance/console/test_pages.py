"""The list of cells, memory, the cluster, keys, and how the files are served."""

import re
from importlib.resources import files

import httpx
import pytest
from playwright.sync_api import Error, expect

from cellq_core.api.keys import describe_key


def test_cells_are_listed_filtered_and_paged(console, name, cell_named, http):
    ids = [f"{name}-{number}" for number in range(50)] + [f"{name}/会话 1", f"{name}/../x"]
    for cell_id in ids:
        http.post("/api/v1/cells", json={"id": cell_id, "kind": "thread" if "/" in cell_id else "session"})
    failed = cell_named(ids[-1])
    failed.say("hello")
    size_bytes = failed.post("/close", outcome="failure", summary="Ran out of road")["cell"]["size_bytes"]
    listing = http.get("/api/v1/cells", params={"id_prefix": name, "kind": "*"}).json()["cells"]
    newest_first = [cell["id"] for cell in listing]
    assert sorted(newest_first) == sorted(ids)

    page = console.open("cells", id_prefix=name)
    links = page.locator(".row-link")
    expect(links).to_have_text(newest_first[:50])
    page.get_by_role("link", name="Older").click()
    expect(links).to_have_text(newest_first[50:])
    page.get_by_role("link", name="Newer").click()
    expect(links).to_have_text(newest_first[:50])

    page.get_by_label("Outcome").select_option("failure")
    expect(page.locator("tbody td")).to_have_text(
        [f"{failed.id}Ran out of road", "failure", "thread", "–", "#1", f"{size_bytes} B", "just now"]  # noqa: RUF001
    )
    links.click()
    expect(console.entry(1)).to_contain_text("hello")
    expect(console.button("Fork from event #1")).to_have_count(1)
    expect(console.button("Restore to event #1")).to_have_count(0)
    page.go_back()
    expect(page.get_by_label("Outcome")).to_have_value("failure")
    page.get_by_label("Kind").fill("session")
    expect(page.get_by_text("No cells match")).to_be_visible()


def test_the_list_keeps_its_place_through_a_reload_and_a_visit_to_a_cell(console, name, http):
    for number in range(101):
        http.post("/api/v1/cells", json={"id": f"{name}-{number}"})
    ids = [cell["id"] for cell in http.get("/api/v1/cells", params={"id_prefix": name}).json()["cells"]]
    page = console.open("cells", id_prefix=name)
    links = page.locator(".row-link")
    for start in (50, 100):
        page.get_by_role("link", name="Older").click()
        expect(links).to_have_text(ids[start : start + 50])
    page.reload()
    page.get_by_role("link", name="Newer").click()
    expect(links).to_have_text(ids[50:100])
    links.nth(45).click()
    expect(page.get_by_text("No events yet")).to_be_visible()
    page.go_back()
    expect(links.nth(45)).to_be_focused()
    expect(links.nth(45)).to_be_in_viewport()
    expect(links.first).not_to_be_in_viewport()


def test_the_list_is_filtered_by_days_and_sorted_by_activity(console, name, cell_named):
    old, new = cell_named(f"{name}-old"), cell_named(f"{name}-new")
    new.say("one")
    export = new.get("/export")["export"]
    old.post("/import", **export | {"meta": export["meta"] | {"created_at": "2020-06-15T12:00:00Z"}})
    old.say("two")
    page = console.open("cells", id_prefix=name)
    links = page.locator(".row-link")
    expect(links).to_have_text([new.id, old.id])
    page.get_by_label("Sort by").select_option("Activity")
    expect(links).to_have_text([old.id, new.id])
    page.get_by_label("Created from").fill("2020-06-17")
    expect(links).to_have_text([new.id])
    day = page.evaluate("new Date('2020-06-15T12:00:00Z').toLocaleDateString('sv')")
    for label in ("Created from", "Created to"):
        page.get_by_label(label).fill(day)
    expect(links).to_have_text([old.id])


def test_a_search_leads_to_its_event_and_back(console, name, cell_named):
    markup = "<img src=x onerror=alert(1)>"
    long = cell_named(f"{name}/long")
    long.say(*["filler"] * 400, f"{markup} Ticket {name[8:].upper()}", *["filler"] * 400)
    cell_named(f"{name}/late").say(*[name[8:]] * 21)
    page = console.open("cells")
    page.get_by_label("Search all events").fill(name[8:])
    page.keyboard.press("Enter")
    hits = page.get_by_role("list", name="Hits").get_by_role("listitem")
    expect(hits).to_have_count(20)
    console.button("Find more").click()
    expect(page.get_by_role("status").first).to_contain_text("22 hits, from")
    expect(hits.last.locator("p")).to_have_text(f"{markup} Ticket {name[8:].upper()}")
    expect(hits.last.locator("mark")).to_have_text(name[8:].upper())
    hits.last.click()
    expect(page.locator(".entry.marked")).to_contain_text(markup)
    expect(console.entry(401)).to_be_in_viewport()
    page.go_back()
    expect(hits.last.get_by_role("link")).to_be_focused()
    page.get_by_label("Event type").fill("tool_call")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Nothing found")).to_be_visible()


def test_a_cell_is_searched_from_one_match_to_the_next(console, cell):
    cell.say("a refund", *["filler"] * 400, "the Refund", "no more")
    page = console.open_cell(cell.id)
    page.keyboard.press("/")
    page.keyboard.type("refund")
    for sequence, count in ((1, "1 of 2"), (402, "2 of 2"), (1, "1 of 2")):
        page.keyboard.press("Enter")
        expect(page.locator(".entry.marked")).to_have_attribute("data-sequence", str(sequence))
        expect(page.locator(".find [role=status]")).to_have_text(count)
    console.button("Previous match").click()
    expect(console.entry(402)).to_be_in_viewport()
    page.get_by_label("Find in this cell").fill("absent")
    page.keyboard.press("Enter")
    expect(page.locator(".find [role=status]")).to_have_text("None")


def test_queues_are_counted_and_a_cell_shows_its_holder_and_next_wake_up(
    console, name, cell, cell_named, http
):
    cell.post("/wake", queue=name)
    cell.post("/wake", queue=name, at="2040-01-01T12:00:00Z")
    http.post(f"/api/v1/queues/{name}/take", json={"holder": "<b>agent</b>", "ttl_seconds": 600})
    cell_named(f"{name}-due").post("/wake", queue=name)
    page = console.open_cell(cell.id)
    expect(page.locator(".summary")).to_contain_text(
        re.compile(f"locked by <b>agent</b>wakes .*2040.* in {name}")
    )
    page.get_by_role("link", name="Queues").click()
    cells = page.get_by_role("row").filter(has_text=name).get_by_role("cell")
    expect(cells).to_have_text([name, "1", re.compile(r"[\d.]+ s"), "1", "0", "0"])


def test_loading_failure_and_absence_each_say_so(console, cell):
    cell.say("hello")
    console.allow_failed_requests("403|404")
    held = console.hold(f"**{cell.path}")
    page = console.open("cell", id=cell.id)
    expect(page.get_by_text("Loading the cell…")).to_be_visible()
    held().fulfill(status=403, body="A proxy's page")
    expect(page.get_by_role("alert")).to_contain_text("The server answered 403.")
    console.button("Try again").click()
    console.expect_sequences([1])

    console.open("cell", id=cell.id, at=9)
    expect(page.get_by_text("There is no event #9")).to_be_visible()
    console.open("cell", id=f"{cell.id}-not")
    expect(page.get_by_text("There is no such cell")).to_be_visible()
    console.open("nowhere")
    expect(page.get_by_text("There is no such page")).to_be_visible()


def test_a_narrow_window_reaches_the_tree_and_never_scrolls_sideways(console, cell):
    cell.say("x" * 5000)
    console.page.set_viewport_size({"width": 360, "height": 700})
    page = console.open_cell(cell.id)
    console.button("Show more").click()
    expect(console.entry(1).locator(".prose")).to_have_text("x" * 5000)
    expect(page.locator(".tree")).to_be_hidden()
    overflows = "elements => elements.filter(each => each.scrollWidth > each.clientWidth).length"
    assert page.locator("html, main, .scroller").evaluate_all(overflows) == 0
    page.get_by_role("link", name="Branches").click()
    page.get_by_role("link", name="Head #1").click()
    expect(console.entry(1)).to_be_in_viewport()


def test_memories_are_searched_and_a_branch_is_compared(console, name, http):
    session = {"x-claw-session": http.post("/v1/sessions", json={"agent_id": name}).json()["token"]}

    def call(method, path, branch=None, **body):
        query = {"branch": branch} if branch else {}
        return http.request(method, f"/v1/{path}", params=query, json=body or None, headers=session)

    def remember(branch, content, **fields):
        return call("POST", "memories", branch, content=content, **fields).json()["memory_id"]

    # The trunk is shared with other tests, so both sides are branches of this test's own.
    base, trial = f"{name}-base", f"{name}-trial"
    call("POST", "branches", name=base)
    tea = remember(base, "Ada drinks <b>oolong</b>", type=name, tags=["taste"], metadata={"n": 2**70})
    desk = remember(base, "Ada sits by the window", type=name)
    call("POST", "branches", name=trial, **{"from": base})
    call("PATCH", f"memories/{tea}", trial, content="Ada drinks coffee")
    call("DELETE", f"memories/{desk}", trial)
    remember(trial, "Ada has a cat", type=name)

    page = console.open("memory", branch=base, type=name, match="words")
    found = page.locator(".memories .prose")
    expect(found).to_have_text(["Ada sits by the window", "Ada drinks <b>oolong</b>"])
    page.get_by_role("searchbox").fill("oolong")
    page.keyboard.press("Enter")
    expect(found).to_have_text(["Ada drinks <b>oolong</b>"])
    expect(page.locator(".memories details")).to_contain_text(f'"n": {2**70}')
    page.locator("[role=search] [name=branch]").select_option(trial)
    expect(page.get_by_text("No memories match")).to_be_visible()

    page.get_by_role("link", name="Compare branches").click()
    expect(page.locator(".tiles")).to_be_visible()
    page.locator("[name=target]").select_option(base)
    expect(page.locator(".tiles dd").nth(2)).to_have_text("1")
    changes = {
        "added": ["Ada has a cat"],
        "removed": ["Ada sits by the window"],
        "modified": ["Ada drinks <b>oolong</b>", "Ada drinks coffee"],
    }
    for kind, contents in changes.items():
        expect(page.locator(".memories li", has_text=kind).locator(".prose")).to_have_text(contents)


def test_keys_are_asked_for_kept_in_the_tab_and_decide_what_shows(console, new_stack):
    operator_key = "an-operators-key-for-this-test"
    keyed = new_stack(CELLQ_BOOTSTRAP_KEY=operator_key)
    read_key = keyed.cli("keys", "create", "--read-only").stdout.strip()
    console.url = keyed.url
    console.allow_failed_requests("401")

    def sign_in(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    page = console.open("cells")
    sign_in("not-a-key")
    expect(page.get_by_role("alert")).to_have_text("The API key is unknown or revoked.")
    sign_in(operator_key)
    expect(page.get_by_text("No cells yet")).to_be_visible()

    with httpx.Client(headers={"Authorization": f"Bearer {operator_key}"}, trust_env=False) as http:
        event = {"event_type": "user_message", "payload": {"content": "hello"}}
        http.post(f"{keyed.url}/api/v1/cells/a/events", json=event).raise_for_status()
        shards = http.get(f"{keyed.url}/api/v1/cluster").json()["shards"]
    page.get_by_role("link", name="Cluster").click()
    expect(page.locator("tbody .mono")).to_have_text([shard["owner"] for shard in shards])
    expect(page.locator(".tiles")).to_contain_text("Shards serving4 of 4")

    console.button("Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0
    sign_in(read_key)
    expect(page.get_by_text("This page needs an operator's key")).to_be_visible()
    expect(page.get_by_role("link", name="Cluster")).to_have_count(0)
    page.get_by_role("link", name="Memory").click()
    expect(page.get_by_text("No memories yet")).to_be_visible()
    console.open_cell("a")
    page.reload()
    expect(console.entry(1)).to_contain_text("hello")
    expect(page.locator(".stream")).to_have_text("Live")
    expect(console.button("Export")).to_be_visible()
    expect(page.get_by_role("button", name=re.compile("Fork|Restore|Checkpoint"))).to_have_count(0)
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]") == [
        [read_key],
        0,
        "",
    ]
    assert [url for url in [*console.requests, page.url] if read_key in url or operator_key in url] == []

    assert keyed.cli("keys", "revoke", describe_key(read_key, "default", "read").id).returncode == 0
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    expect(page.get_by_label("API key")).to_be_focused()
    expect(page.locator(".entry")).to_have_count(0)


def test_the_browser_refuses_markup_and_inline_styles_and_logs_it(console):
    page = console.open("nowhere")
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>bold</b>'")
    with page.expect_console_message(lambda message: "style-src" in message.text):
        page.evaluate("document.body.setAttribute('style', 'color: red')")
    with pytest.raises(AssertionError):
        console.check()
    console.errors.clear()


def test_every_file_is_served_under_a_strict_policy(stack):
    names = [file.name for file in (files("cellq_gateway") / "console").iterdir()]
    with httpx.Client(base_url=stack.url, trust_env=False) as http:
        for path in ["/", *(f"/console/{name}" for name in names)]:
            answer = http.get(path)
            assert answer.status_code == 200, path
            policy = answer.headers["content-security-policy"]
            assert "default-src 'none'" in policy
            assert "frame-ancestors 'none'" in policy
            assert "unsafe" not in policy
            assert answer.headers["x-content-type-options"] == "nosniff"
        assert http.get(path, headers={"If-None-Match": answer.headers["etag"]}).status_code == 304
        assert http.get("/console/..%2Fapp.py").status_code == 404
