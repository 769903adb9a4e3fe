"""With long ids and on a small screen, all that a page shows can be read and pressed."""

from uuid import uuid4

import pytest
from playwright.sync_api import expect

from cellq import Client

# What is wrong with the page as it is laid out.
FAULTS = """() => {
  const shown = (query) => [...document.querySelectorAll(query)].filter((each) => each.checkVisibility());
  const named = (fault) => (each) => `${fault}: ${each.localName} ${each.textContent.slice(0, 30)}`;
  const isOff = (each) => {
    const { left, right } = each.getBoundingClientRect();
    return left < 0 || right > innerWidth;
  };
  const overflows = (each) => each.scrollWidth > each.clientWidth + 1;
  const boxes = "html, main, nav, dialog, .table, td, h1, .row-link, .detail, .summary > *, .about, .speaker";
  return [
    ...shown("a, button, input, select").filter(isOff).map(named("off the screen")),
    ...shown(boxes).filter(overflows).map(named("cut or spilling")),
    ...shown("td.grow").filter((each) => each.clientWidth < 200).map(named("squeezed")),
  ];
}"""


@pytest.fixture(scope="module")
def long(stack):
    """An id of which there is a cell, a fork, a copy in the trash, a queue, a caller and a memory."""
    word = uuid4().hex * 4
    with Client(stack.url) as client:
        for is_deleted in True, False:
            client.create(word, name=f"Refund of order {word}", caller_id=word, kind=word[:60])
            cell = client.cell(word)
            cell.append("user_message", {"content": "refund"})
            if is_deleted:
                cell.delete()
        cell.restore(sequence=1)
        cell.fork(f"{word}/fork")
        cell.wake(word, delay_seconds=3600)
        memory = client.memory().on(client.memory().create_branch(word[:60]))
        memory.remember("refund", caller_id=word, type=word[:60], tags=[word[:60]])
    return word


@pytest.mark.parametrize("width", [360, 800, 1160])
def test_no_page_cuts_an_id_or_puts_a_button_off_the_screen(console, long, width):
    console.page.set_viewport_size({"width": width, "height": 700})
    faults = {}
    for view, params, last in (
        ("cells", {"id_prefix": long}, "td"),
        ("trash", {"id_prefix": long}, "td"),
        ("queues", {}, "td"),
        ("queues", {"id": long}, ".tiles"),
        ("cluster", {}, "td"),
        ("search", {"q": "refund", "id_prefix": long}, ".hits"),
        ("memory", {"branch": long[:60], "caller_id": long}, ".memories"),
        ("cell", {"id": f"{long}/fork"}, ".entry"),
        ("cell", {"id": long}, ".summary:has-text('wakes')"),
    ):
        page = console.open(view, **params)
        page.evaluate("new Promise(requestAnimationFrame)")
        expect(page.locator(last).first).to_be_visible()
        faults[view, *params] = page.evaluate(FAULTS)
    console.button("Delete").click()
    faults["dialog"] = page.evaluate(FAULTS)
    assert {place: found for place, found in faults.items() if found} == {}
