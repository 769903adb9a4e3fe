"""A made-up session with a checkpoint, tool calls, a restore and a compaction.

`python -m tests.acceptance.console.story` retakes the README's screenshot from it.
"""

import tempfile
from pathlib import Path

from cellq import Client
from tests.acceptance.console.browser import chromium
from tests.support.programs import ROOT
from tests.support.stack import Stack


def tell(client, cell_id):
    client.create(cell_id, name="Nightly export times out")
    cell = client.cell(cell_id)

    def say(role, content):
        cell.append(f"{role}_message", {"content": content})

    def use(tool, args, output, ok=True):
        cell.append("tool_call", {"call_id": "call-1", "tool": tool, "args": args})
        cell.append("tool_result", {"call_id": "call-1", "ok": ok, "output": output})

    say("system", "You look after the billing service. Try every change on staging first.")
    say("user", "The nightly export has timed out three nights running. Can you find out why?")
    use("read_logs", {"job": "nightly-export"}, "statement timeout after 900 s")
    use("explain", {"query": "export_invoices"}, "Seq Scan on invoices (rows=41000000)")
    say("agent", "The export scans every invoice. I can raise the timeout or add an index.")
    before = cell.checkpoint("before the fix")
    say("user", "Try the timeout.")
    use("set_config", {"statement_timeout": "30min"}, "ok")
    use("run_job", {"job": "nightly-export"}, "statement timeout after 1800 s", ok=False)
    say("agent", "It still times out, so waiting longer is no cure.")
    cell.restore(checkpoint_id=before.id)
    cell.append("compaction", {"summary": "The export times out because it scans 41 million invoices."})
    say("user", "Add the index on staging, then run the export again.")
    use("run_sql", {"sql": "CREATE INDEX CONCURRENTLY ON invoices (issued_on)"}, "CREATE INDEX")
    use("run_job", {"job": "nightly-export", "env": "staging"}, {"rows": 18204, "seconds": 6.4})
    say(
        "agent",
        "With the index it takes 6.4 seconds. Shall I open a migration for production?",
    )
    cell.checkpoint("index works")
    say("user", "Yes, please.")
    return cell


def take_screenshot(path):
    with (
        tempfile.TemporaryDirectory() as folder,
        Stack(Path(folder) / "data") as stack,
        chromium() as browser,
    ):
        with Client(stack.url) as client:
            tell(client, "billing-4182")
        page = browser.new_page(viewport={"width": 1120, "height": 700})
        page.goto(f"{stack.url}/#/cell?id=billing-4182")
        page.locator("summary", has_text="run_job").click()
        page.get_by_text("index works").wait_for()
        page.get_by_role("region", name="Transcript").evaluate("pane => pane.scrollTop = pane.scrollHeight")
        page.screenshot(path=path)


if __name__ == "__main__":
    take_screenshot(ROOT / "docs/images/console.png")
