"""Erased bytes leave every copy: workers' files, Redis's, and every state that the bucket can restore."""

import secrets
import shutil
import time
from contextlib import suppress

import httpx
import redis

from cellq import Client
from cellq_ops.tables.refresh import refresh
from cellq_worker.search import segments
from cellq_worker.search.query import Query
from cellq_worker.storage import litestream
from cellq_worker.storage.opening import open_bucket
from tests.support.fleet import read_status
from tests.support.programs import paths_in, wait_until

ERASE_SECONDS = 20


def markers_in(data, markers):
    # Redis compresses its snapshots in runs of 32 bytes, so a marker may be cut in two.
    return {
        name for name, text in markers.items() if text[:12].encode() in data or text[12:].encode() in data
    }


def on_disk(folder, markers):
    found = set()
    for path in paths_in(folder):
        with suppress(OSError):
            found |= markers_in(path.read_bytes(), markers)
    return found


def in_any_index(folder, markers):
    """The search index has words as hashes, on the workers and in the bucket."""
    found = set()
    for path in paths_in(folder, "**/index/*"):
        with suppress(segments.BadSegment):
            found |= {n for n, text in markers.items() if segments.matching([path], Query(text))}
    return found


def in_any_restore(stack, markers, scratch):
    """LTX files are compressed, so each is looked at by restoring its prefix at its txid."""
    binary, bucket, found = litestream.find_binary(None), open_bucket((stack.data / "bucket").as_uri()), set()
    for name in bucket.objects("cells/") + bucket.objects("shards/"):
        if txid := litestream.last_txid(name):
            scratch.mkdir()
            try:
                litestream.restore(binary, bucket, name.partition("ltx/")[0], txid, scratch / "db")
                found |= markers_in((scratch / "db").read_bytes(), markers)
            except litestream.LitestreamError:
                assert not bucket.exists(name), f"{name} cannot be inspected"
            shutil.rmtree(scratch)
    return found


def test_a_marker_that_was_redacted_deleted_or_expired_is_gone_though_the_worker_is_killed(
    new_stack, tmp_path
):
    stack = new_stack(CELLQ_ERASE_SECONDS=str(ERASE_SECONDS), CELLQ_SHARDS="2")
    names = "event", "kv", "deleted", "metadata", "expired", "large", "seed", "staged", "late", "kept"
    names += "holder", "queue"
    markers = {name: secrets.token_hex(12) for name in names}
    with httpx.Client(base_url=f"{stack.url}/api/v1/cells", trust_env=False, timeout=60) as http:

        def post(path, **body):
            return http.post(path, json=body).raise_for_status()

        def append(cell, payload):
            post(f"/{cell}/events", event_type="note", payload=payload)

        def derived():
            with Client(stack.url) as client:
                refresh(client, tmp_path / "tables", "jsonl", lambda *_: None)
                return {
                    "search": {name for name, text in markers.items() if client.search(text)},
                    "feed": markers_in(str(client.changes()).encode(), markers),
                    "tables": on_disk(tmp_path / "tables", markers),
                }

        append("redacted", markers["event"])
        append("redacted", markers["kept"])
        post("/redacted/kv", key="k", value=markers["kv"])
        post("/redacted/kv", key="k", value="newer")
        post(f"{stack.url}/api/v1/cells", id="deleted", metadata={"note": markers["metadata"]})
        append("deleted", markers["deleted"])
        post("/deleted/wake", queue=markers["queue"])
        post(f"{stack.url}/api/v1/queues/{markers['queue']}/take", holder=markers["holder"], ttl_seconds=600)
        append("expired", markers["expired"])
        # Large enough to be scrubbed late, and for its fork's seed to go through the bucket.
        append("large", markers["large"])
        append("large", markers["seed"])
        append("large", secrets.token_hex(2**20))
        post("/large/fork", id="child")
        http.post("/never/import/parts", content=markers["staged"]).raise_for_status()
        assert on_disk(stack.data / "redis", markers) >= {"event", "kv", "deleted", "expired", "large"}
        assert on_disk(stack.data / "bucket" / "seeds", markers) >= {"seed", "staged"}
        for cell in ("redacted", "deleted", "expired", "large", "child"):
            post(f"/{cell}/backup")
        assert in_any_restore(stack, markers, tmp_path / "scratch") >= set(names) - {"staged", "late"}

        in_events = {"event", "deleted", "expired", "large", "seed", "kept"}
        wait_until(lambda: in_any_index(stack.data / "bucket", markers) == in_events, "the index to be saved")
        assert derived() == {"search": in_events, "feed": {"metadata"}, "tables": in_events | {"metadata"}}

        post("/large/redact", sequences=[1, 2])
        post("/large/backup")
        post("/redacted/redact", sequences=[1], keys=["k"])
        for cell in ("deleted", "child"):
            http.delete(f"/{cell}").raise_for_status()
        http.patch("/expired", json={"ttl_seconds": 1}).raise_for_status()
        assert sum(shard.pending_erasures for shard in read_status(stack.redis_url)) > 0
        stack.kill_worker()
        append("late", markers["late"])
        http.delete("/late").raise_for_status()
        erased_at = time.monotonic()

        def left():
            in_files = on_disk(stack.data, markers) | in_any_index(stack.data, markers)
            return in_files | in_any_restore(stack, markers, tmp_path / "scratch")

        def settled():
            shards = read_status(stack.redis_url)
            return all(shard.state == "serving" and not shard.pending_erasures for shard in shards)

        assert derived() == {"search": {"kept"}, "feed": set(), "tables": {"kept"}}
        wait_until(settled, "no erasure to be pending", 120, pause_seconds=0.5)
        wait_until(lambda: left() == {"kept"}, lambda: f"{left()} to be erased", 120, pause_seconds=2)
        print(f"erased after {time.monotonic() - erased_at:.0f} s")
        events = http.get("/redacted/events").json()["events"]
        assert [event["payload"] for event in events] == [{"redacted": True}, markers["kept"]]


def test_status_says_when_redis_will_not_rewrite_its_aof(new_stack):
    stack = new_stack(CELLQ_ERASE_SECONDS="10", CELLQ_SHARDS="1")
    with redis.from_url(stack.redis_url) as server, httpx.Client(base_url=stack.url, trust_env=False) as http:
        server.execute_command("ACL", "SETUSER", "default", "-bgrewriteaof")
        http.post("/api/v1/cells", json={"id": "c"}).raise_for_status()
        http.delete("/api/v1/cells/c").raise_for_status()
        wait_until(lambda: "does not rewrite its AOF" in str(read_status(stack.redis_url)), "the problem")
        assert read_status(stack.redis_url)[0].pending_erasures == 1
        server.execute_command("ACL", "SETUSER", "default", "+bgrewriteaof")
        wait_until(lambda: not read_status(stack.redis_url)[0].pending_erasures, "the erasure to complete")
        assert read_status(stack.redis_url)[0].problems == []
