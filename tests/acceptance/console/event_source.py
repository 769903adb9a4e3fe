"""A browser's own `EventSource`, on a page of the gateway's."""

_LISTEN = """(path) => new Promise((opened) => {
  const source = new EventSource(`${path}/stream?named=false`);
  window.heard = [];
  source.onopen = () => opened();
  source.onmessage = (message) => heard.push(message.lastEventId);
  source.onerror = () => source.readyState === EventSource.CLOSED && heard.push("closed");
})"""


def listen(page, url, cell_path):
    """Returns a function that gives each message's id so far, and "closed" once the source gives up."""
    page.goto(f"{url}/health")
    page.evaluate(_LISTEN, cell_path)
    return lambda: page.evaluate("heard")
