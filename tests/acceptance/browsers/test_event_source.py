"""A browser's `EventSource` gives up for good at any status but 200, so an outage must not give it one."""

import os
import signal

import pytest

from cellq import Client
from tests.acceptance.console.browser import chromium
from tests.integration.gateway.helpers import Cell, http, refused
from tests.support.programs import wait_until
from tests.support.stack import Stack

_LISTEN = """(address) => new Promise((opened) => {
  const source = new EventSource(address);
  Object.assign(window, { heard: [], errors: 0 });
  source.onopen = () => opened();
  source.onmessage = (message) => heard.push(JSON.parse(message.data).payload);
  source.onerror = () => (errors++, source.readyState === EventSource.CLOSED && heard.push("closed"));
})"""


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    settings = {"CELLQ_REQUEST_SECONDS": "1", "CELLQ_SHARDS": "1"}
    with Stack(tmp_path_factory.mktemp("impatient") / "data", **settings) as stack:
        yield stack


@pytest.mark.parametrize("away", ["redis", "worker-0"])
def test_an_event_source_that_reconnects_in_an_outage_resumes(impatient, away):
    with chromium() as browser, Client(impatient.url) as client, http(impatient.url) as plain:
        cell, page = client.cell(away), browser.new_page()
        cell.append("note", "before")
        page.goto(f"{impatient.url}/health")
        page.evaluate(_LISTEN, f"/api/v1/cells/{away}/stream?named=false&token={cell.token()}")
        cell.append("note", "first")
        wait_until(lambda: page.evaluate("heard") == ["first"], "the first event")
        pids = impatient.pids()
        os.kill(pids[away], signal.SIGSTOP)
        try:
            os.kill(pids["gateway"], signal.SIGKILL)
            wait_until(lambda: page.evaluate("errors") >= 2, "an attempt to reconnect", 30)
            wait_until(lambda: impatient.pids().get("gateway") != pids["gateway"], "a new gateway")
            # Other clients are told of the outage, as is a source that has no place to go on from.
            refused(Cell(plain, away).get("/stream", since=0), 503, "unavailable")
            fresh = plain.get(f"/api/v1/cells/{away}/stream", headers={"Accept": "text/event-stream"})
            refused(fresh, 503, "unavailable")
        finally:
            os.kill(pids[away], signal.SIGCONT)
        cell.append("note", "second")
        wait_until(lambda: len(page.evaluate("heard")) > 1, "the source to resume", 30)
        assert page.evaluate("heard") == ["first", "second"]
