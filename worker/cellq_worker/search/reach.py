"""What a shard knows of its index without reading it, and so without numpy."""

from typing import NamedTuple


class Reach(NamedTuple):
    """How far a cell's entries go. A later one is greater."""

    # The cell's position when its entries were begun. An erasure after that means beginning again.
    born: int
    # They have the events up to this one, as the cell had them at this position.
    sequence: int
    position: int


class BadSegment(Exception):
    """The file is missing, damaged or of another format."""
