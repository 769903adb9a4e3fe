"""The decisions that durability rests on, with no clock, socket or file.

`lease` decides who should own a shard and when a lease may be taken. `tenure` is what an owner does, from
its claim to its release. `pulse` ties one log to one bucket, and `joining` lets a worker in. The worker and
the simulation drive this same code.
"""
