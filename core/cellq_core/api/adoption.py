"""*Adopting* a LangGraph thread: then its checkpoints follow the history, and its messages are events.

That adds events, so it has to be in the log, or a replay would answer later commands differently. A saver's
commit asks for it, and so do a checkpoint and a restore. A thread that was stored without is adopted by a
chore, or by the first sender whose read it refuses. A branch of memories in an earlier layout is indexed
again in the same way.

The rules for threads were *revised* after 0.2.0, and that has to be in the log for the same reason. A commit,
a restore and an import say `revised`, and so does a fork's seed. A thread follows the revised rules from the
first of those on: see `keeping.revise` in the worker.
"""

from cellq_core.api.base import Write
from cellq_core.errors import Conflict


class NotAdopted(Conflict):
    code = "not_adopted"


class Adopt(Write, tag="adopt"):
    """Answers `Done`. It does nothing to a cell that has no need of it."""
