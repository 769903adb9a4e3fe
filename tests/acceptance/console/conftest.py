import re
from urllib.parse import quote, urlencode
from uuid import uuid4

import httpx
import pytest
from playwright.sync_api import expect

from cellq import Client
from tests.acceptance.console.browser import chromium

_WAIT_MS = 20_000
expect.set_options(timeout=_WAIT_MS)


# Playwright runs an event loop in this thread while it lasts, which would trip other suites' asyncio.
@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def context(browser):
    with browser.new_context(viewport={"width": 1200, "height": 800}) as shared:
        shared.set_default_timeout(_WAIT_MS)
        yield shared


class Console:
    """A browser tab, and all that it has logged as an error. Policy violations are logged so too."""

    def __init__(self, page, url):
        self.page, self.url = page, url
        self.errors, self.requests, self._expected = [], [], []
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(f"uncaught: {error}"))
        page.on("request", lambda request: self.requests.append(request.url))

    def open(self, view, **params):
        self.page.goto(f"{self.url}/#/{view}?{urlencode(params)}")
        return self.page

    def open_cell(self, cell_id, **params):
        self.open("cell", id=cell_id, **params)
        expect(self.page.locator(".stream")).to_have_text("Live")
        return self.page

    def allow_failed_requests(self, pattern):
        """Chromium logs each request that fails, also those that a test makes fail."""
        self._expected.append(f"Failed to load resource: .*({pattern})")

    def expect_sequences(self, sequences):
        expect(self.page.locator(".entry > header .sequence")).to_have_text([f"#{n}" for n in sequences])

    def entry(self, sequence):
        return self.page.locator(f'.entry[data-sequence="{sequence}"]')

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def confirm(self, name):
        self.page.get_by_role("dialog").get_by_role("button", name=name, exact=True).click()

    def hold(self, url):
        """Keep back the next request to `url`. Returns a function that waits for it and gives its route."""
        held = []
        self.page.route(url, lambda route: held.append(route), times=1)

        def arrived():
            for _ in range(_WAIT_MS // 20):
                if held:
                    return held[0]
                self.page.wait_for_timeout(20)
            raise AssertionError(f"No request went to {url}.")

        return arrived

    def check(self):
        assert [e for e in self.errors if not any(re.match(pattern, e) for pattern in self._expected)] == []
        assert [url for url in self.requests if not url.startswith((f"{self.url}/", "blob:"))] == []


@pytest.fixture
def console(context, stack):
    with context.new_page() as page:
        tab = Console(page, stack.url)
        yield tab
        tab.check()


@pytest.fixture
def name():
    return f"console-{uuid4().hex}"


@pytest.fixture(scope="module")
def http(stack):
    hooks = {"response": [httpx.Response.raise_for_status]}
    with httpx.Client(base_url=stack.url, trust_env=False, timeout=60, event_hooks=hooks) as client:
        yield client


class Cell:
    """A cell, written over plain HTTP so that a test controls the bytes."""

    def __init__(self, http, cell_id):
        self.http, self.id = http, cell_id
        self.path = f"/api/v1/cells/{quote(cell_id, safe='')}"

    def get(self, route=""):
        return self.http.get(self.path + route).json()

    def post(self, route, **body):
        return self.http.post(self.path + route, json=body).json()

    def append(self, event_type, payload, **fields):
        self.post("/events", event_type=event_type, payload=payload, **fields)

    def say(self, *contents, **fields):
        events = [{"event_type": "user_message", "payload": {"content": content}} for content in contents]
        self.post("/events/batch", events=events, **fields)

    def delete(self):
        self.http.delete(self.path)

    def contents(self):
        return [message["content"] for message in self.get("/messages")["messages"]]


@pytest.fixture(scope="module")
def cell_named(http):
    return lambda cell_id: Cell(http, cell_id)


@pytest.fixture
def cell(cell_named, name):
    return cell_named(name)


@pytest.fixture
def memory(stack, name):
    """A branch of this test's own, named `name`. It starts with what other tests left on the trunk."""
    with Client(stack.url) as client:
        yield client.memory().on(client.memory().create_branch(name))
