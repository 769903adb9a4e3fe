"""Every Redis key and channel."""

from functools import cache

# A hash: the cluster's id, its number of shards, its signing secret, and the run in which they were loaded.
# Also the last pulse, with the run and the server that recorded it, and the id proposed for a new log.
# While it has a `refusal`, no write is logged, and that sentence says why. `clock.lua` explains its `clock`.
CLUSTER = "cellq:cluster"
# A hash of API keys by id, and the set of revoked ids. Both only grow.
KEYS = "cellq:keys"
REVOKED = "cellq:revoked"
# A sorted set of workers, by the time of their last heartbeat.
WORKERS = "cellq:workers"
# A hash of what background jobs found wrong, for `cellq status`.
PROBLEMS = "cellq:problems"
# The time of the last snapshot. It is also the field of the snapshots' problem.
SNAPSHOT = "cellq:snapshot"


@cache
def log(shard: int) -> str:
    """The stream of commands. An entry has one field, named after its workspace."""
    return f"cellq:{{{shard}}}:log"


@cache
def state(shard: int) -> str:
    """A hash: the lease, the run in which the log was opened, its last and trimmed IDs, and its backlog."""
    return f"cellq:{{{shard}}}:state"


def swept(shard: int) -> str:
    """The set of garbage that jobs have removed and the owner has not yet struck off."""
    return f"cellq:{{{shard}}}:swept"


class Channels:
    """Pub/sub ignores database numbers, so channels carry theirs: clusters can share a server."""

    def __init__(self, database: int) -> None:
        self._prefix = f"cellq:{database}:"
        # An owner names its shard here when it starts to answer; senders then resend what still waits.
        self.served = f"{self._prefix}served"

    def inbox(self, process: str) -> str:
        return f"{self._prefix}to:{process}"

    def requests(self, shard: int) -> str:
        return f"{self._prefix}shard:{shard}"

    def live(self, cell_name: str) -> str:
        return f"{self._prefix}live:{cell_name}"
