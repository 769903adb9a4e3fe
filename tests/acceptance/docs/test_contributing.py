"""The contributing page's example, added to a copy of the source just as the page has it."""

import json
import os
import re
import shutil
import subprocess
import sys

from tests.integration.gateway.helpers import Cell, http, ok, refused
from tests.support.programs import ROOT

PACKAGES = "core", "worker", "gateway", "client", "ops"
PROGRAM = """
import json, os
from cellq import Client
cells = [Client(os.environ[name]).cell("counted") for name in ("CELLQ_URL", "CELLQ_REDIS_URL")]
print(json.dumps([[cell.count(), cell.count("note")] for cell in cells]))
"""


def test_an_operation_takes_three_files(new_stack, tmp_path):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("typescript"))
    page = (ROOT / "docs/contributing.md").read_text()
    additions = re.findall(r"^\*\*\w[^`]*`(\S+\.py)`.*?^```py\n(.*?)^```", page, re.MULTILINE | re.DOTALL)
    assert len(additions) == 3
    for path, code in additions:
        with (tmp_path / path).open("a") as file:
            file.write(f"\n\n{code}")

    stack = new_stack(PYTHONPATH=os.pathsep.join(str(tmp_path / package) for package in PACKAGES))
    with http(stack.url) as client:
        cell = Cell(client, "counted")
        cell.say("Hi")
        cell.fill(2)
        assert ok(cell.get("/events/count", event_type="note")) == {"count": 2}
        assert "'event_type'?" in refused(cell.get("/events/count", type="note"), 400, "invalid_request")
        described = ok(client.get("/openapi.json"))["paths"]["/api/v1/cells/{id}/events/count"]["get"]
    assert (described["operationId"], described["security"]) == ("count_events", [{"key": []}])
    run = subprocess.run([sys.executable, "-c", PROGRAM], env=stack.env, capture_output=True, timeout=60)
    assert json.loads(run.stdout or "null") == [[3, 2], [3, 2]], run.stderr
