"""`cellq up` under load, with its processes killed."""

import os
import signal

import pytest

from tests.faults.faults import spread_cells
from tests.faults.load import Load
from tests.support.programs import wait_until


@pytest.mark.soak
def test_nothing_acknowledged_is_lost_when_the_worker_redis_or_everything_is_killed(new_stack):
    stack = new_stack(CELLQ_CONFIRM_SECONDS="1", CELLQ_LEASE_SECONDS="1")

    def kill_redis():
        os.kill(stack.pids()["redis"], signal.SIGKILL)

    def kill_everything_in_the_middle_of_a_write():
        stack.kill()
        (log,) = stack.data.glob("redis/appendonlydir/*.incr.aof")
        with log.open("ab") as file:
            file.write(b"*1\r\n$5\r\nMULTI\r\n*5\r\n$4\r\nXADD\r\n$13\r\ncellq:{0")
        stack.start()

    with Load([stack.port], spread_cells("cell")) as load:
        for fault in (stack.kill_worker, kill_redis, kill_everything_in_the_middle_of_a_write):
            wait_until(load.progress(), "writes before the fault")
            fault()
        wait_until(load.progress(), "writes after the last fault")
    assert load.failed_requests
