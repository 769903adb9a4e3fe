"""What gateways, workers, jobs and clients share of long-term memory.

Each branch of a workspace's memories is an internal cell, and one more cell, the directory, holds the
branches' names and the revoked sessions. So memories are logged, replicated and erased like any other data.
"""
