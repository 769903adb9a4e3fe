"""The behaviours of Litestream that the promise rests on, pinned against the real binary."""

import asyncio
import shutil
from contextlib import closing

import apsw
import pytest

from cellq_core.errors import SetupError
from cellq_worker.cell import content_digest
from cellq_worker.storage import litestream
from cellq_worker.storage.opening import open_bucket
from cellq_worker.storage.restores import DamagedReplica
from tests.support.replicas import replicating

pytestmark = pytest.mark.anyio


@pytest.fixture
async def rig(tmp_path):
    """A cell, a daemon and a bucket, in paths that URLs and shells would trip over."""
    folder = tmp_path / "a b $HOME 会话"
    with replicating(open_bucket((folder / "bucket").as_uri()), folder) as rig:
        yield rig


async def test_a_sync_holds_all_that_was_committed_and_nothing_else(rig):
    registration = await rig.daemon.register(rig.path, "one/")
    rig.append()
    row = await rig.sync(registration)
    digest = content_digest(rig.path)
    rig.append()
    await rig.daemon.sync(registration, 0)
    assert await rig.restorer.cell(row._replace(txid=registration.txid), path := rig.new_path()) == 2
    assert content_digest(path) == digest


async def test_a_restore_at_a_txid_ignores_what_a_deposed_owner_writes_later(rig):
    registration = await rig.daemon.register(rig.path, "one/")
    row = await rig.sync(registration)
    before = {path: path.read_bytes() for path in rig.files("one/")}
    # Enough for Litestream to checkpoint, and to start its WAL again.
    for _ in range(12):
        rig.append(b'"%s"' % (b"x" * 2**20))
        latest = await rig.sync(registration)
    await rig.daemon.unregister(registration)
    assert await rig.restorer.cell(row, rig.new_path()) == 1
    assert await rig.restorer.cell(latest, rig.new_path()) == 13
    assert {path: path.read_bytes() for path in before} == before
    assert {path.parent.name for path in rig.files("one/")} == {"0"}, "something was compacted"


async def test_the_daemon_keeps_its_read_lock_after_a_sync(rig):
    await rig.sync(registration := await rig.daemon.register(rig.path, "one/"))
    await asyncio.sleep(0.2)
    rig.append()
    rig.file.commit()
    with closing(apsw.Connection(str(rig.path))) as db:
        assert db.pragma("journal_mode") == "wal"
        with pytest.raises(apsw.BusyError):
            db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)
        await rig.daemon.unregister(registration)
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)


async def test_a_replica_without_its_last_file_is_an_error_and_never_an_older_cell(rig):
    registration = await rig.daemon.register(rig.path, "one/")
    await rig.sync(registration)
    rig.append()
    row = await rig.sync(registration)
    rig.files("one/")[-1].unlink()
    with pytest.raises(DamagedReplica):
        await rig.restorer.cell(row, rig.new_path())
    # Left to itself, Litestream calls the older cell a success. Only the position gives that away.
    with pytest.raises(DamagedReplica, match="ends at position 1, before 2"):
        await rig.restorer.cell(row._replace(txid=None), rig.new_path())


@pytest.mark.parametrize("damage", ["first file gone", "all gone", "bytes changed", "cut short"])
async def test_a_damaged_replica_is_an_error_and_leaves_no_file(rig, damage):
    registration = await rig.daemon.register(rig.path, "one/")
    await rig.sync(registration)
    rig.append()
    row = await rig.sync(registration)
    await rig.daemon.unregister(registration)
    first = rig.files("one/")[0]
    data = first.read_bytes()
    {
        "first file gone": first.unlink,
        "all gone": lambda: shutil.rmtree(rig.bucket.directory / "one"),
        "bytes changed": lambda: first.write_bytes(
            data[:300] + bytes(b ^ 1 for b in data[300:340]) + data[340:]
        ),
        "cut short": lambda: first.write_bytes(data[: len(data) // 2]),
    }[damage]()
    with pytest.raises(DamagedReplica):
        await rig.restorer.cell(row, path := rig.new_path())
    assert not path.parent.exists()


async def test_another_cells_replica_is_refused(rig):
    row = await rig.sync(await rig.daemon.register(rig.path, "one/"))
    with pytest.raises(DamagedReplica):
        await rig.restorer.cell(row._replace(id="another"), rig.new_path())


async def test_registering_a_file_twice_fails_since_litestream_would_keep_the_first_prefix(rig):
    first = await rig.daemon.register(rig.path, "one/")
    with pytest.raises(ConnectionError, match="already"):
        await rig.daemon.register(rig.path, "two/")
    assert not first.alive


async def test_a_new_prefix_is_whole_after_a_checkpoint_while_the_daemon_was_dead(rig):
    first = await rig.daemon.register(rig.path, "one/")
    await rig.sync(first)
    first.process.kill()
    rig.append()
    rig.file.commit()
    rig.file.checkpoint()
    rig.append()
    with pytest.raises(litestream.LitestreamError, match="died"):
        await rig.sync(first)
    row = await rig.sync(await rig.daemon.register(rig.path, "two/"))
    await rig.restorer.cell(row, path := rig.new_path())
    assert content_digest(path) == content_digest(rig.path)


def test_an_old_litestream_is_refused(tmp_path):
    old = tmp_path / "litestream"
    old.write_text("#!/bin/sh\necho v0.5.16\n")
    old.chmod(0o700)
    with pytest.raises(SetupError, match=r"0\.5\.17 or later"):
        litestream.find_binary(str(old))
