"""A write that takes history back must not go unnoticed by a lock's holder, who would write it again.

So without the token it is refused, or *preempts*: it applies and ends the lock. A command says which in its
`if_locked`. One that was logged with None applies whatever the lock.
"""

from typing import Literal

IfLocked = Literal["refuse", "preempt"] | None


def if_locked(preempt: bool) -> IfLocked:
    return "preempt" if preempt else "refuse"


def as_asked(given: IfLocked) -> IfLocked:
    """For a fingerprint. Stored receipts hold digests of requests that said nothing of the lock."""
    return given if given == "preempt" else None
