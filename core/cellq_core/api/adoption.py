"""*Adopting* a LangGraph thread: then its checkpoints follow the history, and its messages are events.

That adds events, so it has to be in the log, or a replay would answer later commands differently. A saver's
commit asks for it, and so do a checkpoint and a restore. A thread that was stored without is adopted by a
chore, or by the first sender whose read it refuses. A branch of memories in an earlier layout is indexed
again in the same way.
"""

from cellq_core.api.base import Write
from cellq_core.errors import Conflict


class NotAdopted(Conflict):
    code = "not_adopted"


class Adopt(Write, tag="adopt"):
    """Answers `Done`. It does nothing to a cell that has no need of it."""
