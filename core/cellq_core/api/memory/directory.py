"""Commands on a workspace's memory directory: the names of its branches, and its revoked sessions.

A branch is two things, a row here and a cell, and no command changes both. So the row comes first and goes
last: it is *reserved* before the cell is forked, and *retired* before the cell is deleted. Whatever a sender
leaves half done, a chore clears away.
"""

from cellq_core.api.base import Read, Write
from cellq_core.api.memory.commands import LABEL_BYTES
from cellq_core.api.memory.names import is_uuid
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_label

MOST_BRANCHES = 1000


class Admit(Read, tag="admit_memory_session"):
    """Refuses a session that was revoked. Answers `Done`."""

    session: str


class FindBranch(Read, tag="find_memory_branch"):
    """Answers the `MemoryBranch` with this id or name."""

    reference: str


class ListBranches(Read, tag="list_memory_branches"):
    """Answers a list of `MemoryBranch`, oldest first."""

    # Also those that are still being forked, whose cells may not be there yet.
    with_reserved: bool = False


class RevokeSession(Write, tag="revoke_memory_session"):
    """Remembered until `expires_ms`, when the token has ended anyway. Answers `Done`."""

    session: str
    expires_ms: int


class ReserveBranch(Write, tag="reserve_memory_branch"):
    """Answers `MemoryBranch`. `parent` is an id or a name."""

    id: str
    name: str
    parent: str

    def check(self) -> None:
        if not check_label("branch name", self.name, LABEL_BYTES).strip():
            raise InvalidRequest("The branch name is blank.")
        if is_uuid(self.name):
            raise InvalidRequest("A branch's name cannot be a UUID, which would read as an id.")

    def request(self) -> object:
        return "reserve", self.name, self.parent


class PublishBranch(Write, tag="publish_memory_branch"):
    """Gives a reserved branch its name, unless another has taken it meanwhile. Answers `Done`."""

    id: str


class RetireBranch(Write, tag="retire_memory_branch"):
    """Hides the branch with this id or name, and frees the name. Answers its id, as a JSON string."""

    reference: str


class CollectBranches(Write, tag="collect_memory_branches"):
    """Drops the rows of the branches whose cells are `deleted`, and retires reservations that are too old.

    Answers a list of the ids whose cells are still to be deleted.
    """

    deleted: list[str] = []
