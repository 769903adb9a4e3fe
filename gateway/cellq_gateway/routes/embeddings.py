"""The gateway's embedding model, for the memory routes and for clients that have none of their own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Literal

import msgspec
from msgspec import Struct

from cellq_core.commands.memory import Embedding
from cellq_core.embedding.embedder import Embedder, required
from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_gateway.call import Call
from cellq_gateway.gateway import Gateway
from cellq_gateway.routing import route

_MOST_TEXTS = 256
_MOST_BYTES = 256 * 2**10


class EmbeddingsBody(Struct):
    texts: list[str]
    kind: Literal["passage", "query"] = "passage"
    # A text that the model refuses then gets a vector of zeros, and does not fail the request.
    skip_refused: bool = False


class Embeddings(Struct):
    model: str
    vectors: list[list[float]]
    refused: list[int]


@asynccontextmanager
async def lifespan(gateway: Gateway) -> AsyncIterator[Embedder]:
    with closing(Embedder(ModelSettings())) as embedder:
        yield embedder


def _render(embeddings: list[Embedding | None], sample: Embedding) -> bytes:
    from cellq_core.embedding import vectors

    zeros = [0.0] * sample.dimensions
    rows = [vectors.mean(each).astype(float).round(6).tolist() if each else zeros for each in embeddings]
    refused = [number for number, each in enumerate(embeddings) if each is None]
    return msgspec.json.encode(Embeddings(sample.space, rows, refused))


@route("POST", "/api/v1/embeddings", needs="read", answers=Embeddings)
async def embed_texts(call: Call, body: EmbeddingsBody) -> bytes:
    """Give each text one vector of unit length, and name the model. Nothing is stored."""
    if not body.texts:
        raise InvalidRequest("Give at least one text.")
    if len(body.texts) > _MOST_TEXTS or sum(len(text.encode()) for text in body.texts) > _MOST_BYTES:
        raise TooLarge(f"One request embeds up to {_MOST_TEXTS} texts, of {_MOST_BYTES // 2**10} KiB in all.")
    embedder, seconds = call.gateway.state(Embedder), call.gateway.settings.request_seconds
    embeddings: list[Embedding | None] = []
    for number, result in enumerate(await embedder.embed_each(body.texts, seconds, body.kind == "query")):
        skipped = body.skip_refused and isinstance(result, Rejected) and result.for_good
        embeddings.append(None if skipped else required(result, f"texts[{number}]"))
    sample = next(filter(None, embeddings), None) or await embedder.sample(seconds)
    return await asyncio.to_thread(_render, embeddings, sample)
