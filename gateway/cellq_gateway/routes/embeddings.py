"""The gateway's embedding model, for the memory routes and for clients that have none of their own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import msgspec
from msgspec import Struct

from cellq_core.commands.memory import Embedding
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_gateway.call import Call
from cellq_gateway.gateway import Gateway
from cellq_gateway.routing import route

_MOST_TEXTS = 256
_MOST_BYTES = 256 * 2**10


class EmbeddingsBody(Struct):
    texts: list[str]


class Embeddings(Struct):
    model: str
    vectors: list[list[float]]


@asynccontextmanager
async def lifespan(gateway: Gateway) -> AsyncIterator[Embedder]:
    with closing(Embedder(ModelSettings())) as embedder:
        yield embedder


def _render(embeddings: list[Embedding]) -> bytes:
    from cellq_core.embedding import vectors

    rows = [vectors.mean(each).astype(float).round(6).tolist() for each in embeddings]
    return msgspec.json.encode(Embeddings(embeddings[0].space, rows))


@route("POST", "/api/v1/embeddings", needs="read", answers=Embeddings)
async def embed_texts(call: Call, body: EmbeddingsBody) -> bytes:
    """Give each text one vector of unit length, and name the model. Nothing is stored."""
    if not body.texts:
        raise InvalidRequest("Give at least one text.")
    if len(body.texts) > _MOST_TEXTS or sum(len(text.encode()) for text in body.texts) > _MOST_BYTES:
        raise TooLarge(f"One request embeds up to {_MOST_TEXTS} texts, of {_MOST_BYTES // 2**10} KiB in all.")
    embedder = call.gateway.state(Embedder)
    return await asyncio.to_thread(
        _render, await embedder.embed(body.texts, call.gateway.settings.request_seconds)
    )
