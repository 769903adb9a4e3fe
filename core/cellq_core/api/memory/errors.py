"""Refusals of memory commands."""

from cellq_core.errors import Conflict, InvalidRequest, NotFound


class MemoryNotFound(NotFound):
    code = "memory_not_found"


class BranchNotFound(NotFound):
    code = "branch_not_found"


class TransactionNotFound(NotFound):
    code = "transaction_not_found"


class BranchExists(Conflict):
    code = "branch_exists"


class MemoryChanged(Conflict):
    code = "memory_changed"


class TextRefused(InvalidRequest):
    """The embedding model works, but will not take this text."""

    code = "text_refused"
