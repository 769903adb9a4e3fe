"""`cellq bench`: starts servers of its own, measures them, and checks that they kept what they acknowledged.

A *measure* (`comparisons`, `scale_cells`, `scale_load`, `scale_bucket`) asks the `lab` for a *side*, cellq or
PostgreSQL, and drives it with the loops of `load`. `run` collects the figures, and `report` and
`chart` show them.
"""
