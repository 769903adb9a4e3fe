"""Long and deadly commands on a real worker, and what it says of evictions and of a redacted cell's forks."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from cellq_core import cluster
from cellq_core.api.branches import ForkCell
from cellq_core.api.cells import Backup, Create, Delete, GetCell
from cellq_core.api.events import Append, NewEvent, ReadEvents
from cellq_core.api.kv import GetKv, ReadKv, SetKv
from cellq_core.api.records import CollectRecords, Commit, PutRecord, ReadRecords, RecordQuery
from cellq_core.api.redaction import RedactCell
from cellq_core.api.transfer import Export
from cellq_core.errors import CellNotFound, Conflict, TooLarge, Unavailable
from cellq_core.identity import cell_name
from cellq_core.redis import names
from cellq_core.redis.sender import Sender
from tests.support.programs import paths_in
from tests.support.stack import Stack
from tests.support.steps import run_steps

pytestmark = pytest.mark.anyio

LARGE = bytes(3 * 2**20)


@pytest.fixture(scope="module")
def traps(tmp_path_factory):
    return tmp_path_factory.mktemp("traps")


@pytest.fixture(scope="module")
def stack(tmp_path_factory, traps):
    path = [str(Path(__file__).with_name("traps")), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"CELLQ_CONFIRM_SECONDS": "0.5", "CELLQ_LEASE_SECONDS": "1", "CELLQ_SHARDS": "1"}
    settings |= {
        "CELLQ_COMMAND_MEMORY_BYTES": 96 * 2**20,
        "PYTHONPATH": os.pathsep.join(path),
        "TRAPS": traps,
    }
    with Stack(tmp_path_factory.mktemp("runners") / "data", **settings) as running:
        yield running


@pytest.fixture
async def sender(stack):
    async with Sender(stack.redis_url, request_seconds=60) as sender:
        yield sender


def note(payload):
    return Append([NewEvent("note", json.dumps(payload).encode())])


async def send(sender, cell, op, **options):
    return json.loads(await sender.send("w", cell, op, **options))


async def until(holds):
    async with asyncio.timeout(60):
        while not (value := await found if asyncio.iscoroutine(found := holds()) else found):
            await asyncio.sleep(0.05)
    return value


async def parked(sender):
    (status,) = await cluster.read_status(sender)
    return {cell.id: cell.reason for cell in status.parked} if status.state == "serving" else {}


async def log_is_trimmed(sender):
    (status,) = await cluster.read_status(sender)
    return status.state == "serving" and not status.backlog_bytes


def deaths(stack):
    return stack.output().count("worker started") - 1


@pytest.mark.parametrize(
    ("work", "op"),
    [("delete", Delete()), ("collect", Commit([CollectRecords(b"loose")])), ("checkpoint", Backup())],
)
async def test_long_work_leaves_the_heartbeat_and_other_cells_alone(sender, traps, work, op):
    connection = await sender.connection()

    async def beats():
        return int(await connection.call("HGET", names.state(0), "beat"))

    (traps / work).touch()
    try:
        create = Create(kind="large" if work == "checkpoint" else "session")
        await send(sender, work, Commit([PutRecord(b"large", LARGE)], create=create))
        working = asyncio.create_task(send(sender, work, op))
        await until((traps / f"{work}.reached").exists)
        first = await beats()
        await send(sender, f"beside-{work}", note(1), seconds=10)
        async with asyncio.timeout(30):
            while await beats() < first + 3:
                await asyncio.sleep(0.05)
    finally:
        (traps / work).unlink()
    await working


async def test_a_read_that_crashes_its_worker_is_refused_by_the_next(stack, sender):
    await send(sender, "read", note(1))
    died = deaths(stack)
    # The second comes when the new worker no longer doubts every read.
    for pause_seconds in (0, 2.1):
        await asyncio.sleep(pause_seconds)
        with pytest.raises(Unavailable, match="Segmentation fault"):
            await send(sender, "read", GetKv("crash"))
    assert len((await send(sender, "read", ReadEvents()))["events"]) == 1
    assert deaths(stack) <= died + 1
    assert await parked(sender) == {}


async def test_a_command_that_crashes_its_worker_is_parked_by_the_next_and_can_be_dropped(stack, sender):
    died = deaths(stack)
    before = [
        sender.enqueue("w", cell, SetKv(f"k{n}", b"1")) for n in range(5) for cell in ("deadly", "next")
    ]
    # A sender that gets no answer logs its command again.
    copies = [sender.enqueue("w", "deadly", SetKv("crash", b"1"), "same-key") for _ in range(2)]
    await asyncio.gather(*before, *copies, sender.enqueue("w", "deadly", SetKv("after", b"1")))
    assert (await until(lambda: parked(sender))).keys() == {"deadly"}
    assert len((await send(sender, "next", ReadKv()))["kv"]) == 5
    assert "Segmentation fault" in stack.cli("status").stdout
    assert deaths(stack) == died + 1

    # Now only the catalog has the command, and another worker gets it from there.
    await until(lambda: log_is_trimmed(sender))
    stack.kill_worker()
    assert (await until(lambda: parked(sender))).keys() == {"deadly"}
    with pytest.raises(Conflict, match="still parked"):
        await cluster.repair_cell(sender, "w", "deadly", accept_loss=False)
    repaired = stack.cli("repair", "deadly", "--workspace", "w", "--accept-loss")
    assert repaired.stdout.strip().endswith("is given up."), repaired
    assert (await send(sender, "deadly", ReadKv()))["kv"].keys() == {"after", *(f"k{n}" for n in range(5))}
    assert deaths(stack) == died + 2


async def test_a_command_that_runs_out_of_memory_never_touches_the_worker(stack, sender):
    died, connections = deaths(stack), 3_000_000
    node = b"\x92\xc4\x00\xdd" + connections.to_bytes(4) + b"\xc4\x02ab" * connections
    await send(sender, "hungry", Commit([PutRecord(b"node", node)]))
    with pytest.raises(TooLarge, match="CELLQ_COMMAND_MEMORY_BYTES"):
        await send(sender, "hungry", ReadRecords([RecordQuery(key=b"node", follow=True)]))
    await sender.enqueue("w", "hungry", Commit([CollectRecords(b"piece")]))
    assert "96 MiB" in (await until(lambda: parked(sender)))["hungry"]
    await send(sender, "beside-hungry", note(1))
    assert "given up" in await cluster.repair_cell(sender, "w", "hungry", accept_loss=True)
    await send(sender, "hungry", note(1))
    assert deaths(stack) == died


@pytest.mark.parametrize("victim", ["worker", "runner"])
async def test_a_kill_from_outside_leaves_no_command_parked(stack, sender, traps, victim):
    await send(sender, victim, Commit([PutRecord(b"large", LARGE)]))
    (reached := traps / "delete.reached").unlink(missing_ok=True)
    (traps / "delete").touch()
    try:
        deleting = asyncio.create_task(send(sender, victim, Delete()))
        pid = int(await until(lambda: reached.exists() and reached.read_text()))
        stack.kill_worker() if victim == "worker" else os.kill(pid, signal.SIGKILL)
    finally:
        (traps / "delete").unlink()
    await deleting
    with pytest.raises(CellNotFound):
        await send(sender, victim, GetCell())
    assert await parked(sender) == {}


async def test_evicting_says_whether_the_cell_has_left(stack, sender):
    def is_on_worker():
        return any(paths_in(stack.data / "workers", f"**/{cell_name('w', 'busy')}.*"))

    async def keep_writing():
        for number in range(10_000):
            await send(sender, "busy", note(number))

    await send(sender, "busy", note(0))
    writers = [asyncio.create_task(keep_writing()) for _ in range(4)]
    answers = [await send(sender, "busy", Backup(evict=True)) for _ in range(3)]
    for writer in writers:
        writer.cancel()
    assert {"status": "backed_up"} in answers
    await send(sender, "busy", Export())
    assert await send(sender, "busy", Backup(evict=True)) == {"status": "evicted"}
    await until(lambda: not is_on_worker())


async def test_a_redaction_names_every_descendant_even_past_deleted_ones(stack, sender):
    async def forks(cell):
        return sorted(json.loads(await run_steps(sender, cell, RedactCell([1])))["forks"])

    for root in ("a", "other"):
        await send(sender, root, note("secret"))
    for parent, child in ("ab", "bc", "cd", "de", "af", ("other", "x")):
        await run_steps(sender, parent, ForkCell(id=child))
    assert (await forks("a"), await forks("c"), await forks("e")) == (list("bcdef"), list("de"), [])
    for cell in "bc":
        await send(sender, cell, Delete(now=True))
    await send(sender, "f", Delete())
    assert await forks("a") == list("def")
    await until(lambda: log_is_trimmed(sender))
    stack.kill_worker()
    assert await forks("a") == list("def")
    # The id `a` now names a descendant of its own descendants.
    await send(sender, "a", Delete())
    await run_steps(sender, "e", ForkCell(id="a"))
    assert await forks("a") == list("def")
