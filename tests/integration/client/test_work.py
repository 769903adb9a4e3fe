"""Locks and queues, over both transports."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

import cellq
from cellq import AsyncClient, CellLocked, Client, InvalidRequest, LockLost
from tests.support.programs import wait_until


@pytest.fixture
def client(url):
    with Client(url) as client:
        yield client


@pytest.fixture
def http(stack):
    with httpx.Client(base_url=f"{stack.url}/api/v1", trust_env=False, timeout=60) as http:
        yield http


def steal(http, locked):
    assert http.post(f"/cells/{locked.id}/lock/release", json={"token": locked.lock_token}).status_code == 200


def counts(client, name):
    queue = client.queue(name)
    return queue.due, queue.scheduled, queue.running, queue.failed


def test_a_lock_is_renewed_for_as_long_as_its_block_lasts(cell):
    with cell.lock(ttl_seconds=3, holder="ada") as locked:
        first = cell.holder()
        wait_until(lambda: cell.holder().expires_at > first.expires_at, "a renewal")
        with pytest.raises(CellLocked), cell.lock(wait_seconds=0.05):
            pass
        locked.enqueue("note", "fenced")
        cell.append("note", "a user's")
    assert (first.holder, cell.holder(), len(locked.events())) == ("ada", None, 2)
    with pytest.raises(LockLost):
        locked.append("note", "late")


def test_every_write_of_a_stale_holder_is_refused(cell, http):
    cell.append("note", 1)
    with cell.lock() as locked:
        point, before = locked.checkpoint(), cell.export()
        stale = cell.fenced(locked.lock_token)
        stale.fork().delete()
    writes = [
        *(stale.checkpoint, stale.clear, stale.delete, stale.fork, stale.reopen),
        lambda: stale.append("note", 2),
        lambda: stale.append_batch([cellq.NewEvent("note", 2)]),
        lambda: stale.enqueue("note", 2),
        lambda: stale.commit([cellq.ops.append("note", 2)]),
        lambda: stale.set("k", 1),
        lambda: stale.unset("k"),
        lambda: stale.update(name="x"),
        lambda: stale.close("success"),
        lambda: stale.restore(point.id),
        lambda: stale.redact([1]),
        lambda: stale.wake("q"),
    ]
    with cell.lock():
        for write in writes:
            with pytest.raises(LockLost):
                write()
    assert (cell.export(), cell.wakes()) == (before, [])


def test_a_blocking_holder_hears_of_its_loss_at_its_next_call_and_at_the_end(cell, http):
    def is_known(locked):
        try:
            locked.check_lock()
        except LockLost:
            return True

    def hold():
        with cell.lock(ttl_seconds=3) as locked:
            steal(http, locked)
            wait_until(lambda: is_known(locked), "the loss to be noticed")

    with pytest.raises(LockLost, match="released"):
        hold()
    with pytest.raises(LockLost), cell.lock() as locked:
        steal(http, locked)
    with cell.lock() as locked:
        locked.delete()


def test_an_async_holder_is_interrupted_by_its_loss(url, name, http):
    async def hold():
        async with AsyncClient(url) as client, client.cell(name).lock(ttl_seconds=3) as locked:
            steal(http, locked)
            await asyncio.sleep(200)

    with pytest.raises(LockLost):
        asyncio.run(hold())


def test_more_waiters_than_connections_each_get_their_turn(url, name):
    async def add_one(cell):
        async with cell.lock() as locked:
            await locked.set("n", await locked.get("n", 0) + 1)

    async def crowd():
        async with AsyncClient(url) as client:
            await asyncio.gather(*(add_one(client.cell(name)) for _ in range(12)))
            return await client.cell(name).get("n")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cellq.transports.http._REQUESTS_AT_ONCE", 4)
        assert asyncio.run(crowd()) == 12


def test_a_waiter_gets_a_lock_that_its_holder_has_left_to_expire(cell, http):
    held = http.post(f"/cells/{cell.id}/lock", json={"ttl_seconds": 0.5}).json()["lock"]
    with cell.lock(wait_seconds=10) as locked:
        assert locked.append("note", 1).created_at >= datetime.fromisoformat(held["expires_at"])


def test_cells_are_taken_from_the_one_due_longest_and_counted(client, name):
    now = datetime.now(UTC)
    for number in (3, 9, 1, 7, 5, 2, 8):
        client.cell(f"{name}/{number}").wake(name, at=now - timedelta(minutes=number))
    later = client.cell(f"{name}/later")
    timer = later.wake(name, delay_seconds=3600)
    client.cell(f"{name}/0").append("user_message", "hi", wake=name)
    assert (counts(client, name), client.queue(name).oldest_wait_seconds >= 540) == ((8, 1, 0, 0), True)
    order = []
    for job in client.work(name, wait_seconds=0):
        with job as cell:
            order.append(cell.id[-1])
            assert (counts(client, name), job.attempt, cell.holder().queue) == (
                (8 - len(order), 1, 1, 0),
                1,
                name,
            )
    assert ("".join(order), [wake.id for wake in later.wakes()]) == ("98753210", [timer.id])
    assert [queue.scheduled for queue in client.queues() if queue.queue == name] == [1]
    later.cancel_wake(timer.id)
    assert name not in [queue.queue for queue in client.queues()]


def test_a_waiting_agent_gets_a_timer_a_failure_and_a_crash_each_in_its_time(client, name):
    wake, jobs = (
        client.cell(name).wake(name, delay_seconds=0.3),
        client.work(name, ttl_seconds=2, wait_seconds=10),
    )
    job = next(jobs)
    assert job.lock.expires_at - timedelta(seconds=2) >= wake.at
    with pytest.raises(ZeroDivisionError), job:
        _ = 1 / 0
    crashed, last = next(jobs), next(jobs)
    assert (crashed.attempt, last.attempt) == (2, 3)
    assert last.lock.expires_at - timedelta(seconds=2) >= crashed.lock.expires_at
    with last as cell:
        cell.append("note", "done")
    assert client.cell(name).wakes() == []


def test_many_agents_in_two_clients_do_each_wake_up_once(stack, name):
    async def agent(client, done):
        async for job in client.work(name):
            async with job as cell:
                await cell.append("answer", job.attempt)
            done.put_nowait(job.cell_id)

    async def run():
        async with AsyncClient(stack.url) as one, AsyncClient(stack.redis_url) as two:
            done, ids = asyncio.Queue(), [f"{name}/{number:02}" for number in range(60)]
            agents = [asyncio.create_task(agent(each, done)) for each in (one, two) * 8]
            await asyncio.gather(*(two.cell(each).wake(name) for each in ids))
            assert sorted([await done.get() for _ in ids]) == ids
            assert [info.event_sequence for info in await one.list_cells(id_prefix=name)] == [1] * 60
        await asyncio.wait_for(asyncio.gather(*agents), 30)

    asyncio.run(run())


def test_a_repeated_request_finds_the_lock_that_it_got(http, name):
    for number in range(3):
        http.post(f"/cells/{name}{number}/wake", json={"queue": name})
    for path, body in (
        (f"/queues/{name}/take", {}),
        (f"/cells/{name}/lock", {}),
        (f"/cells/{name}w/lock", {"wait_seconds": 5}),
    ):
        first, again = (http.post(path, json=body, headers={"Idempotency-Key": "same"}) for _ in range(2))
        assert (first.is_success, first.json()) == (True, again.json())
    assert [http.post(f"/queues/{name}/take").status_code for _ in range(3)] == [200, 200, 204]


def test_an_agent_that_has_hung_up_is_given_nothing(stack, http, name):
    def in_flight():
        return next(
            line
            for line in http.get(f"{stack.url}/metrics").text.splitlines()
            if line.startswith("cellq_requests_in_flight")
        )

    usual, body = in_flight(), b'{"wait_seconds": 50}'
    with socket.create_connection(("127.0.0.1", stack.port)) as gone:
        head = f"POST /api/v1/queues/{name}/take HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        gone.sendall(head.encode() + body)
        wait_until(lambda: in_flight() != usual, "the request to arrive")
    wait_until(lambda: in_flight() == usual, "the request to end", 20)
    http.post(f"/cells/{name}/wake", json={"queue": name})
    assert (
        f'cellq_queue_cells{{queue="{name}",state="due",workspace="default"}} 1.0'
        in http.get(f"{stack.url}/metrics").text
    )
    assert http.post(f"/queues/{name}/take").json()["attempt"] == 1


def test_a_blocking_loop_ends_when_its_client_is_closed(url, name):
    client, began = Client(url), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        jobs = pool.submit(lambda: (began.set(), list(client.work(name)))[1])
        began.wait()
        time.sleep(0.2)
        client.close()
        assert jobs.result(40) == []


BAD = [
    *[("wake", {"queue": queue}, "queue's name") for queue in ("", "a b", "a/b", "é", "q" * 129, "q\n")],
    *[
        ("wake", {"queue": "q", "at": at}, "time with a zone")
        for at in ("soon", "2030-01-01T00:00", "0001-01-01T00:00Z")
    ],
    ("wake", {"queue": "q", "delay_seconds": -1}, "delay_seconds"),
    ("wake", {"queue": "q", "delay_seconds": 1, "at": "2030-01-01T00:00Z"}, "not both"),
    ("events", {"event_type": "t", "payload": 1, "wake": ""}, "queue's name"),
    *[("lock", {"ttl_seconds": ttl}, "ttl_seconds") for ttl in (0, -1, 1e9, "30")],
    ("lock", {"wait_seconds": 61}, "wait_seconds"),
    ("lock", {"holder": "a\nb"}, "holder"),
    *[
        (f"lock/{step}", {"token": token}, "token")
        for step in ("renew", "release")
        for token in ("", 7, "x" * 256)
    ],
    ("kv", {"key": "k", "value": 1, "fence": "x"}, "no field 'fence'"),
]


def test_a_bad_name_time_or_token_gets_400_and_creates_nothing(http, name, stack):
    answers = [(http.post(f"/cells/{name}/{route}", json=body), cause) for route, body, cause in BAD]
    answers += [
        (http.post("/queues/a%20b/take"), "queue's name"),
        (http.get("/queues/-"), "queue's name"),
        (http.post(f"/cells/{name}/clear", headers={"Cellq-Lock": ""}), "token is empty"),
        (http.post("/cells", json={"id": name}, headers={"Cellq-Lock": "x"}), "names none"),
    ]
    for answer, cause in answers:
        assert (answer.status_code, cause in answer.text) == (400, True), answer.text
    with Client(stack.redis_url) as client:
        for bad in ({"at": datetime(2030, 1, 1)}, {"delay_seconds": float("nan")}):
            with pytest.raises(InvalidRequest):
                client.cell(name).wake("q", **bad)
        assert not client.cell(name).exists()
