"""What a round does on the event loop, which the heartbeat and every other cell share."""

import asyncio
import threading
from types import SimpleNamespace

import apsw
import pytest

from cellq_core.commands.history import Append, NewEvent
from cellq_worker import litestream
from cellq_worker.cell import CellFile
from cellq_worker.protocol.tenure import Round
from cellq_worker.settings import WorkerSettings
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.pool import Pool
from cellq_worker.shard.replication import Replication
from cellq_worker.shard.turns import Turns
from cellq_worker.storage.bucket import open_bucket
from cellq_worker.storage.catalog import Catalog, Row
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
        syncs=asyncio.Semaphore(),
        restores=asyncio.Semaphore(),
        spawn=lambda work: (tasks.append(asyncio.create_task(work)), tasks[-1])[1],
    )
    shard = Shard(services, 0, "holder", 1, None)
    shard.use_catalog(await services.restorer.catalog(0, shard.new_path("catalog")))
    yield shard
    for slot in list(shard.slots.values()):
        await slot.close()
    await asyncio.gather(*tasks)
    shard.catalog.close()
    services.daemon.stop()


async def changed_slot(shard):
    slot = shard.slot("name", "w", "c")
    async with slot.paused():
        await slot.open()
    shard.changed(slot)
    return slot


async def test_a_catalog_is_written_beside_the_loop(shard, monkeypatch):
    on_the_loop = []

    def watch(db):
        db.set_update_hook(
            lambda *_: on_the_loop.append(threading.current_thread() is threading.main_thread())
        )

    monkeypatch.setattr(apsw, "connection_hooks", [watch])
    carried = {"name": [(position, bytes(1000)) for position in range(1, 1001)]}
    await Replication(shard).write_catalog(Round(1, 1000, 1000, carried))
    assert on_the_loop.count(False) >= 1000
    assert not any(on_the_loop)
    assert shard.catalog.restored().carried == carried


async def test_a_long_wal_is_checkpointed_beside_the_loop_while_its_commands_wait(shard, monkeypatch):
    slot, seen = await changed_slot(shard), []
    slot.file.apply(1, "key", b"digest", Append([NewEvent("note", b'"%b"' % (b"x" * 3 * 2**20))]), None)
    slot.file.commit()
    monkeypatch.setattr(
        CellFile, "checkpoint", lambda _: seen.append((threading.current_thread(), slot.in_use))
    )
    await Replication(shard).sync_cells(set(), lambda: False)
    assert [(thread is threading.main_thread(), paused) for thread, paused in seen] == [(False, True)]


async def test_changes_made_during_a_write_that_fails_are_written_with_its_own(shard, monkeypatch):
    replication = Replication(shard)
    slot = await changed_slot(shard)
    await replication.sync_cells(set(), lambda: False)
    tombstone = Row("gone", "w", "gone", "cells/0/gone.1.1/", 1, 1, 0, None, 0)
    replication.changes.rows["gone"] = tombstone, slot.summary()
    await replication.write_catalog(Round(1, 0, 0, {}))
    replication.changes.forgotten.add("gone")
    replication.changes.garbage.add("before/")
    rows_meanwhile = []

    def fail(*_):
        replication.changes.garbage.add("during/")
        rows_meanwhile.append(shard.catalog.row("gone"))
        raise apsw.FullError

    with monkeypatch.context() as full:
        full.setattr(Catalog, "write", fail)
        with pytest.raises(apsw.FullError):
            await replication.write_catalog(Round(1, 0, 0, {}))
    assert rows_meanwhile == [None], "a cell could start from a replica that is about to be garbage"
    await replication.write_catalog(Round(1, 0, 0, {}))
    assert shard.catalog.garbage().keys() == {"before/", "during/", tombstone.prefix}
    assert shard.catalog.rows() == [slot.row]


async def test_a_cell_whose_local_file_is_damaged_starts_again_from_its_replica(shard):
    replication, slot = Replication(shard), await changed_slot(shard)
    await replication.sync_cells(set(), lambda: False)
    row, damaged = slot.row, slot.path
    with damaged.open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(4096))
    shard.changed(slot)
    await replication.sync_cells(set(), lambda: False)
    assert (slot.row, "damaged" in replication.failure or "malformed" in replication.failure) == (row, True)
    slot.when_ready((ready := asyncio.Future()).set_result)
    assert isinstance(await ready, CellFile)
    assert slot.path != damaged
