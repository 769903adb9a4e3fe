"""`cellq bench`: starts servers of its own, measures them, and checks that they kept what they acknowledged.

A *measure* (in `comparisons`, `fleet_*` and `scale_*`) asks the `lab` for a *side*, cellq or PostgreSQL, and
drives it with the loops of `load`. `run` collects the figures, and `report` and `chart` show them.
"""
