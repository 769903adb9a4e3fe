"""Refusals of memory commands."""

from cellq_core.errors import Conflict, NotFound


class MemoryNotFound(NotFound):
    code = "memory_not_found"


class BranchNotFound(NotFound):
    code = "branch_not_found"


class TransactionNotFound(NotFound):
    code = "transaction_not_found"


class BranchExists(Conflict):
    code = "branch_exists"
