"""A shard on its owner.

`loop` takes commands and hands them to each cell's `slot`; `reads` does so with requests. `owner` does the
I/O of the tenure: `catalogs` for its rounds, and `upkeep` between them. Beside those, `replicas` picks cells
and `uploads` replicates them. `control` answers the operator.
"""
