"""LangGraph's checkpoint saver and store.

`pieces` is how values are stored, `codec` cuts values into pieces, and `layout` makes records of checkpoints.
`thread` reads those, `putting` and `transcripts` write them, and `pruning` removes them. `saver` and `store`
are LangGraph's interfaces, and `copying` moves data between any two of those.
"""

from cellq.adapters.langgraph.embeddings import CellqEmbeddings
from cellq.adapters.langgraph.saver import CellqSaver
from cellq.adapters.langgraph.store import CellqStore

__all__ = ["CellqEmbeddings", "CellqSaver", "CellqStore"]
