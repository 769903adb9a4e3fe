"""`CellqEmbeddings`: the gateway's embedding model, as an `embed` for a store's `index`."""

import logging

from langchain_core.embeddings import Embeddings

from cellq import background
from cellq.adapters.base import Server, batches, connect
from cellq.models import reader
from cellq.transports.call import Call
from cellq_core.api import embeddings as api
from cellq_core.errors import Conflict

log = logging.getLogger("cellq")

_ANSWER = reader(api.Embeddings)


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
        return background.run(self.aembed_documents(texts))

    def embed_query(self, text: str) -> list[float]:
        return background.run(self.aembed_query(text))

    async def _embed(self, texts: list[str], kind: api.TextKind) -> list[list[float]]:
        cut = (text.encode(errors="replace")[: api.MOST_BYTES] for text in texts)
        vectors = []
        for batch in batches(cut, len, api.MOST_TEXTS, api.MOST_BYTES):
            request = api.EmbedTexts(
                [text.decode(errors="ignore") for text in batch], kind, kind == "passage"
            )
            answer = await self._connection.run(Call("", request, _ANSWER))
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
