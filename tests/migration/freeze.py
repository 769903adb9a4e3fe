"""Freezes what this release stores: `python -m tests.migration.freeze tests/migration/format-N`.

The folder gets a bucket with replicas and carried commands, the commands that the bucket does not hold yet,
the pulse that Redis had recorded, and all that the API then showed. Run it once, when a release changes a
format. Never write a released folder again: users have data like it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import msgspec
import redis

from cellq import Client
from cellq_core.redis import names
from tests.migration.contents import carry, fill, fill_with_format_3, observe
from tests.support.stack import Stack

SHARDS = 2


def freeze(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"CELLQ_SHARDS": SHARDS, "CELLQ_CONFIRM_SECONDS": 3600, "CELLQ_ERASE_SECONDS": 10**7}
        with Stack(Path(scratch, "data"), **{name: str(value) for name, value in settings.items()}) as stack:
            key, revoked = (stack.cli("keys", "create", "--workspace", "w").stdout.strip() for _ in range(2))
            stack.cli("keys", "revoke", revoked).check_returncode()
            with Client(stack.url, api_key=key) as client:
                fill(client, "replicated")
                fill_with_format_3(client, "replicated")
                for cell in list(client.list_cells(kind="*")):
                    client.cell(cell.id).backup()
                carry(client)
            stack.stop()
            stack.start()
            with Client(stack.url, api_key=key) as client:
                fill(client, "queued")
                fill_with_format_3(client, "queued")
                client.cell("carried/plain").append("note", "queued")
                seen = observe(client)
            with redis.from_url(stack.redis_url) as server:
                logs = [server.xrange(names.log(shard)) for shard in range(SHARDS)]
                pulse = server.hget(names.CLUSTER, "pulse")
            stack.kill()
            shutil.copytree(stack.data / "bucket", folder / "bucket")
    (folder / "logs.msgpack").write_bytes(msgspec.msgpack.encode(logs))
    (folder / "pulse.json").write_bytes(pulse)
    expected = {"key": key, "revoked_key": revoked, "seen": seen}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    freeze(Path(sys.argv[1]))
