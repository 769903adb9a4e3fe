"""Google ADK's session service and memory service."""

from cellq.adapters.adk.memory import CellqMemoryService
from cellq.adapters.adk.sessions import CellqSessionService

__all__ = ["CellqMemoryService", "CellqSessionService"]
