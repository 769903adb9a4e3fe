"""A direct client has no model and no gateway, so a worker embeds for it: one for each workspace."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from cellq_core.api.base import Asked, Sends
from cellq_core.api.embeddings import Embed
from cellq_core.api.memory.commands import Embedding
from cellq_core.api.memory.names import TRUNK
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.failures import Rejected
from cellq_core.errors import Unavailable


class _Rejection(Struct):
    message: str
    for_good: bool


class _Embedded(Struct):
    results: list[Embedding | None]
    # By the place of a result that is missing.
    rejections: dict[int, _Rejection] = {}
    ranks: dict[str, int] = {}


async def answer(embedder: Embedder, op: Embed, seconds: float) -> bytes:
    if op.purpose == "write":
        embedding = await embedder.embed_if_prompt(op.texts[0])
        return msgspec.json.encode(_Embedded([embedding]))
    if op.purpose == "query":
        embedding, ranks = await embedder.embed_query(op.texts[0], seconds)
        return msgspec.json.encode(_Embedded([embedding], ranks=ranks))
    results = await embedder.embed_each(op.texts, seconds)
    rejections = {
        at: _Rejection(str(r), r.for_good) for at, r in enumerate(results) if isinstance(r, Rejected)
    }
    return msgspec.json.encode(
        _Embedded([None if isinstance(r, Rejected) else r for r in results], rejections)
    )


class ByWorker:
    def __init__(self, sender: Sends, workspace: str) -> None:
        self._asked = Asked(sender, workspace, TRUNK, None)

    async def _ask(self, op: Embed) -> _Embedded:
        return msgspec.json.decode(await self._asked.ask_owner(op), type=_Embedded)

    async def embed_if_prompt(self, text: str) -> Embedding | None:
        with suppress(Unavailable):
            return (await self._ask(Embed([text], "write"))).results[0]
        return None

    async def embed_query(self, text: str, seconds: float) -> tuple[Embedding, dict[str, int]]:
        embedded = await self._ask(Embed([text], "query"))
        [embedding] = embedded.results
        assert embedding is not None
        return embedding, embedded.ranks

    async def embed_each(self, texts: Sequence[str], seconds: float) -> list[Embedding | Rejected]:
        embedded = await self._ask(Embed(list(texts), "backlog")) if texts else _Embedded([])
        rejected = {at: Rejected(r.message, for_good=r.for_good) for at, r in embedded.rejections.items()}
        return [result or rejected[at] for at, result in enumerate(embedded.results)]
