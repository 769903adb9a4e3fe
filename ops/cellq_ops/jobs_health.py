"""`cellq jobs --check`: a health check for a role that listens on no port."""

import socket

import redis
from rq import Worker

from cellq_core.errors import Unavailable
from cellq_worker.jobs import context
from cellq_worker.jobs.queue import QUEUES, Msgpack


def check_jobs() -> None:
    """Raise unless each queue has a process on this host whose heartbeat has not run out."""
    try:
        workers = Worker.all(context.connection(), serializer=Msgpack)
    except redis.RedisError as error:
        raise Unavailable(f"Redis cannot be asked about the jobs: {error}") from None
    here = [worker for worker in workers if worker.hostname == socket.gethostname()]
    if idle := set(QUEUES).difference(*(worker.queue_names() for worker in here)):
        raise Unavailable(f"Nothing on this host runs the {min(idle)} queue: start `cellq jobs`.")
