"""A workspace's retention, through a gateway and straight onto Redis."""

import json

from cellq import Client
from cellq_core import limits


def test_retention_can_be_turned_off(stack, url):
    def seconds_after(*arguments):
        done = stack.cli("retention", *arguments, "--json", "--url", url)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)["idle_seconds"]

    # The stack is shared, so this is too long to expire any cell.
    with Client(url) as client:
        assert client.set_retention(limits.TTL_SECONDS).idle_seconds == limits.TTL_SECONDS
        assert seconds_after("off") is None
        assert client.retention().idle_seconds is None
