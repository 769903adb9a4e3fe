"""`CellqEmbeddings`: the gateway's embedding model, as an `embed` for a store's `index`."""

import logging
from typing import Literal

from langchain_core.embeddings import Embeddings
from msgspec import Struct

from cellq import portal
from cellq.adapters.base import Server, batches, connect
from cellq.calls import Call, Request, body
from cellq.models import reader
from cellq_core.errors import Conflict

log = logging.getLogger("cellq")

# What the gateway takes in one request.
_MOST_TEXTS, _MOST_BYTES = 256, 256 * 2**10

_Kind = Literal["passage", "query"]


class _Answer(Struct):
    model: str
    vectors: list[list[float]]
    refused: list[int] = []


_ANSWER = reader(_Answer)


class CellqEmbeddings(Embeddings):
    """Needs a gateway's URL, even beside a store that uses Redis's. It embeds a text's first 256 KiB.

    A document that the model refuses gets a vector of zeros, so that it is stored, and scores 0. `model` is
    the only model whose vectors are accepted; without it, that is the first that answers.
    """

    def __init__(self, url: Server = None, *, api_key: str | None = None, model: str | None = None) -> None:
        self._connection = connect(url, api_key)._connection
        self.model = model

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return await self._embed(texts, "passage")

    async def aembed_query(self, text: str) -> list[float]:
        return (await self._embed([text], "query"))[0]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return portal.run(self.aembed_documents(texts))

    def embed_query(self, text: str) -> list[float]:
        return portal.run(self.aembed_query(text))

    async def _embed(self, texts: list[str], kind: _Kind) -> list[list[float]]:
        cut = (text.encode(errors="replace")[:_MOST_BYTES] for text in texts)
        vectors = []
        for batch in batches(cut, len, _MOST_TEXTS, _MOST_BYTES):
            answer = await self._connection.run(_embedding_call(batch, kind))
            self.model = self.model or answer.model
            if answer.model != self.model:
                raise Conflict(
                    f"The gateway's embedding model is {answer.model}, whose vectors cannot be compared with"
                    f" those of {self.model}. Put the store's items again with the new one."
                )
            if answer.refused:
                log.warning(
                    "The embedding model refused %d of the texts, which will score 0.", len(answer.refused)
                )
            vectors += answer.vectors
        return vectors


def _embedding_call(texts: list[bytes], kind: _Kind) -> Call[_Answer]:
    asked = body(texts=[t.decode(errors="ignore") for t in texts], kind=kind, skip_refused=kind == "passage")
    request = Request("POST", "/api/v1/embeddings", asked)
    return Call("", None, lambda: request, _ANSWER, slow=True)
