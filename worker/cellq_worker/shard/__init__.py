"""A shard on its owner.

`loop` takes commands and requests and hands them to each cell's `slot`. `owner` does the I/O of the tenure:
`replication` for its rounds, and `upkeep` between them. `control` answers the operator.
"""
