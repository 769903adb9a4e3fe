"""`cellq jobs`: one process for each queue, and one for snapshots."""

import logging
import multiprocessing
import os
import signal
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.synchronize import Event

import redis
from rq import SimpleWorker

from cellq_core.errors import SetupError
from cellq_core.logs import configure_logging
from cellq_core.redis import names
from cellq_core.redis.connection import ACL_RULES
from cellq_worker.jobs import context, snapshots
from cellq_worker.jobs.bucket_check import wait_for_a_new_pulse
from cellq_worker.jobs.chores import UPKEEP
from cellq_worker.jobs.queue import QUEUES, Msgpack
from cellq_worker.metrics import serve_metrics
from cellq_worker.processes import die_with_parent
from cellq_worker.snapshots.archive import Archive
from cellq_worker.storage.litestream import find_binary
from cellq_worker.storage.opening import open_bucket

log = logging.getLogger(__name__)


class _Worker(SimpleWorker):
    max_connection_wait_time = 1.0

    @property
    def dequeue_timeout(self) -> int:
        # Shorter than the socket's timeout, and short enough to notice a master that Sentinel has replaced.
        return 10

    def _install_signal_handlers(self) -> None:
        """Leave SIGTERM fatal: a job that is cut short is handed over again."""

    def subscribe(self) -> None:
        """cellq sends RQ no commands."""


def _work(queue: str, bucket_checked: Event) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if queue == UPKEEP:
        bucket_checked.wait()
    while True:
        try:
            worker = _Worker([queue], connection=context.connection(), serializer=Msgpack, worker_ttl=60)
            worker.work(logging_level="WARNING")
        except redis.exceptions.NoPermissionError as error:
            log.error("Redis refuses the jobs", extra={"cause": str(error), "acl_needed": ACL_RULES})
            return
        except redis.RedisError as error:
            log.debug("waiting for Redis", extra={"cause": str(error)})
        time.sleep(0.5)


def _take_snapshots(url: str, bucket_checked: Event) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    bucket_checked.wait()
    snapshots.keep_taking(Archive(url))


def run() -> None:
    configure_logging(context.settings().log_level)
    find_binary(context.settings().litestream)
    os.umask(0o077)
    fork = multiprocessing.get_context("fork")
    bucket_checked = fork.Event()
    children = [fork.Process(target=_work, args=(queue, bucket_checked), daemon=True) for queue in QUEUES]
    if url := context.settings().snapshot_url:
        open_bucket(url, "CELLQ_SNAPSHOT_URL")
        children.append(fork.Process(target=_take_snapshots, args=(url, bucket_checked), daemon=True))
    for child in children:
        child.start()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        serve_metrics(context.settings())
        wait_for_a_new_pulse()
        bucket_checked.set()
        if not url:
            with suppress(redis.RedisError):
                context.connection().hdel(names.PROBLEMS, names.SNAPSHOT)
        wait([child.sentinel for child in children])
    except KeyboardInterrupt:
        return
    finally:
        for child in children:
            child.kill()
            child.join()
    raise SetupError("A job process died: start `cellq jobs` again.")
