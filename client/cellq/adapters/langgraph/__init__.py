"""LangGraph's checkpoint saver and store.

`pieces` is how values are stored, `codec` cuts values into pieces, `layout` names a thread's records, and
`thread` and `pruning` work on them. `saver` and `store` are LangGraph's interfaces.
"""

from cellq.adapters.langgraph.embeddings import CellqEmbeddings
from cellq.adapters.langgraph.saver import CellqSaver
from cellq.adapters.langgraph.store import CellqStore

__all__ = ["CellqEmbeddings", "CellqSaver", "CellqStore"]
