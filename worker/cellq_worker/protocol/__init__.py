"""The decisions that durability rests on, with no clock, socket or file.

`lease` decides who should own a shard and when a lease may be taken. `tenure` is what an owner does, from
its claim to its release. Its `ledger` has the commands that no replica holds, `pacing` says when a cell gets
a replica, and `slot` has a cell's states. `pulse` ties one log to one bucket, and `joining` lets a worker in.
The worker and the simulation drive this same code.
"""
