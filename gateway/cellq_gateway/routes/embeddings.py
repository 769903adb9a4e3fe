"""The gateway's embedding model, for the memory routes and for clients that have none of their own."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing

import msgspec

from cellq_core.api.embeddings import Embeddings, EmbedTexts
from cellq_core.api.memory.commands import Embedding
from cellq_core.embedding.embedder import Embedder, required
from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.settings import ModelSettings
from cellq_gateway.call import Call
from cellq_gateway.gateway import Gateway
from cellq_gateway.routing import serves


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


@serves(EmbedTexts)
async def embed_texts(call: Call, body: EmbedTexts) -> bytes:
    body.check()
    embedder, seconds = call.gateway.state(Embedder), call.gateway.settings.request_seconds
    embeddings: list[Embedding | None] = []
    for number, result in enumerate(await embedder.embed_each(body.texts, seconds, body.kind == "query")):
        skipped = body.skip_refused and isinstance(result, Rejected) and result.for_good
        embeddings.append(None if skipped else required(result, f"texts[{number}]"))
    sample = next(filter(None, embeddings), None) or await embedder.sample(seconds)
    return await asyncio.to_thread(_render, embeddings, sample)
