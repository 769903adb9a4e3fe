"""Background jobs, on RQ. Each is idempotent, and changes cells only by sending commands.

Nothing waits on a job's result: a shard's owner hands the same work over again for as long as it is undone.
"""
