"""The worker: cells, the shard loop, leases, replication and background jobs."""
