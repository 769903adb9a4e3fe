"""What a round does on the event loop, which the heartbeat and every other cell share."""

import asyncio
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import apsw
import pytest
from msgspec import Raw

from cellq_core.api.events import Append, NewEvent
from cellq_core.identity import cell_name
from cellq_core.positions import stream_id_of
from cellq_core.redis.wire import COMMAND_VERSION, Envelope, encode
from cellq_worker.cell import CellFile
from cellq_worker.clock import Clock
from cellq_worker.protocol.lease import Lease
from cellq_worker.protocol.tenure import Round
from cellq_worker.settings import WorkerSettings
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.pool import Pool
from cellq_worker.shard.turns import Turns
from cellq_worker.shard.uploads import Uploads
from cellq_worker.storage import litestream
from cellq_worker.storage.catalog import Catalog
from cellq_worker.storage.changes import ReplicaRow
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.queued import QueuedCells
from cellq_worker.storage.restores import Restorer

pytestmark = pytest.mark.anyio


@pytest.fixture
async def shard(tmp_path):
    url, binary, tasks = (tmp_path / "bucket").as_uri(), litestream.find_binary(None), []
    services = SimpleNamespace(
        settings=WorkerSettings(bucket_url=url),
        shards=1,
        directory=tmp_path,
        bucket=(bucket := open_bucket(url)),
        daemon=litestream.Daemon(binary, bucket, tmp_path),
        restorer=Restorer(binary, bucket),
        pool=Pool(10, 0, 1024),
        turns=Turns(),
        clock=Clock(),
        restores=asyncio.Semaphore(),
        spawn=lambda work: (tasks.append(asyncio.create_task(work)), tasks[-1])[1],
    )
    shard = Shard(services, 0, "holder", 1, Lease(released=True), world := SimpleNamespace())
    world.apply = shard.apply
    shard.use_catalog(await services.restorer.catalog(0, shard.new_path("catalog")))
    shard.queues.cells = QueuedCells(shard.catalog.path)
    yield shard
    for slot in list(shard.slots.values()):
        await slot.close()
    await asyncio.gather(*tasks)
    shard.queues.close()
    shard.catalog.close()
    services.daemon.stop()


def append(shard, payload=b"1"):
    position, op = shard.tenure.cursor + 1, encode(Append([NewEvent("note", payload)]))
    message = encode(Envelope(COMMAND_VERSION, "w", "c", "", 0, Raw(op), f"key-{position}"))
    shard.take(stream_id_of(position).encode(), [b"w", message])
    return shard.slots[cell_name("w", "c")]


async def upload(uploads, slot):
    with slot.lent():
        await uploads.upload(slot, scrub_ms=0, afresh=False)


async def test_a_catalog_is_written_beside_the_loop(shard, monkeypatch):
    on_the_loop = []

    def watch(db):
        db.set_update_hook(
            lambda *_: on_the_loop.append(threading.current_thread() is threading.main_thread())
        )

    monkeypatch.setattr(apsw, "connection_hooks", [watch])
    carried = {"name": [(position, bytes(1000)) for position in range(1, 1001)]}
    await Catalogs(shard).write(Round(1, 1000, 1000, carried))
    assert on_the_loop.count(False) >= 1000
    assert not any(on_the_loop)
    assert shard.catalog.commands(list(range(1, 1001))) == carried["name"]


async def test_a_long_wal_is_checkpointed_beside_the_loop_while_its_commands_wait(shard, monkeypatch):
    for _ in range(4):
        slot = append(shard, b'"%b"' % (b"x" * 800_000))
    seen = []
    monkeypatch.setattr(
        CellFile, "checkpoint", lambda _: seen.append((threading.current_thread(), slot.paused.locked()))
    )
    with slot.lent():
        await slot.ready()
    await upload(Uploads(shard, Catalogs(shard)), slot)
    assert [(thread is threading.main_thread(), paused) for thread, paused in seen] == [(False, True)]


def take_the_write_lock(path, times):
    """As Litestream does for a checkpoint."""
    with closing(apsw.Connection(str(path))) as db:
        db.set_busy_timeout(1000)
        for _ in range(times):
            db.execute("BEGIN IMMEDIATE; ROLLBACK")
            time.sleep(0.01)


async def test_a_cell_that_is_written_without_a_pause_lets_litestream_have_the_write_lock(shard, monkeypatch):
    def slowly(file, quick, commit=CellFile.commit):
        time.sleep(0.02)
        commit(file, quick)

    monkeypatch.setattr(CellFile, "commit", slowly)
    with (slot := append(shard)).lent():
        await slot.ready()
        with slot.syncing():
            taking = asyncio.ensure_future(asyncio.to_thread(take_the_write_lock, slot.local.path, 20))
            while not taking.done():
                for _ in range(8):
                    append(shard)
                await slot.ready()
    await taking
    assert slot.outline().header.event_sequence == shard.tenure.cursor


async def test_changes_made_during_a_write_that_fails_are_written_with_its_own(shard, monkeypatch):
    catalogs = Catalogs(shard)
    await upload(Uploads(shard, catalogs), slot := append(shard))
    tombstone = ReplicaRow("gone", "w", "gone", "cells/0/gone.1.1/", 1, 1, 0, None, 0)
    catalogs.changes.rows["gone"] = tombstone, 2
    await catalogs.write(Round(1, 0, 0, {}))
    catalogs.changes.forgotten.add("gone")
    catalogs.changes.garbage.add("before/")
    rows_meanwhile = []

    def fail(*_):
        catalogs.changes.garbage.add("during/")
        rows_meanwhile.append(shard.catalog.row("gone"))
        raise apsw.FullError

    with monkeypatch.context() as full:
        full.setattr(Catalog, "write", fail)
        with pytest.raises(apsw.FullError):
            await catalogs.write(Round(1, 0, 0, {}))
    assert rows_meanwhile == [None], "a cell could start from a replica that is about to be garbage"
    await catalogs.write(Round(1, 0, 0, {}))
    assert shard.catalog.garbage().keys() == {"before/", "during/", tombstone.prefix}
    assert shard.catalog.rows() == [slot.row]


async def test_a_cell_whose_local_file_is_damaged_starts_again_from_its_replica(shard):
    uploads = Uploads(shard, Catalogs(shard))
    await upload(uploads, slot := append(shard))
    row, damaged = slot.row, slot.local.path
    await slot.ready()
    slot.shelve()
    with damaged.open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    append(shard)
    with pytest.raises(apsw.CorruptError, match=r"damaged|malformed"):
        await upload(uploads, slot)
    assert await slot.ready()
    assert (slot.row, slot.outline().header.event_sequence) == (row, 2)
    assert slot.local.path != damaged
