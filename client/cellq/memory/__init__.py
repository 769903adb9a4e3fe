"""Long-term memory: `client.memory(agent)`."""

from cellq.memory.handles import AsyncMemory, AsyncTransaction, Memory, Transaction
from cellq.memory.models import MemoryHit, MemoryRecord
from cellq_core.api.memory.errors import (
    BranchExists,
    BranchNotFound,
    MemoryChanged,
    MemoryNotFound,
    TextRefused,
    TransactionNotFound,
)
from cellq_core.api.memory.names import agent_id
from cellq_core.api.memory.shapes import Diff, MemoryBranch, MergeConflict, Merged, Synced

__all__ = [
    "AsyncMemory",
    "AsyncTransaction",
    "BranchExists",
    "BranchNotFound",
    "Diff",
    "Memory",
    "MemoryBranch",
    "MemoryChanged",
    "MemoryHit",
    "MemoryNotFound",
    "MemoryRecord",
    "MergeConflict",
    "Merged",
    "Synced",
    "TextRefused",
    "Transaction",
    "TransactionNotFound",
    "agent_id",
]
