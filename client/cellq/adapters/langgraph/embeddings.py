"""`CellqEmbeddings`: the gateway's embedding model, as an `embed` for a store's `index`."""

from langchain_core.embeddings import Embeddings

from cellq import portal
from cellq.adapters.base import Server, batches, connect
from cellq.calls import Call, Request, body
from cellq.models import field_reader

_VECTORS = field_reader("vectors", list[list[float]])
# What the gateway takes in one request.
_MOST_TEXTS, _MOST_BYTES = 256, 256 * 2**10


class CellqEmbeddings(Embeddings):
    """Needs a gateway's URL, even beside a store that uses Redis's. It embeds a text's first 256 KiB."""

    def __init__(self, url: Server = None, *, api_key: str | None = None) -> None:
        self._connection = connect(url, api_key)._connection

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        cut = (text.encode(errors="replace")[:_MOST_BYTES] for text in texts)
        vectors = []
        for batch in batches(cut, len, _MOST_TEXTS, _MOST_BYTES):
            vectors += await self._connection.run(_embedding_call(batch))
        return vectors

    async def aembed_query(self, text: str) -> list[float]:
        return (await self.aembed_documents([text]))[0]

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return portal.run(self.aembed_documents(texts))

    def embed_query(self, text: str) -> list[float]:
        return portal.run(self.aembed_query(text))


def _embedding_call(texts: list[bytes]) -> Call[list[list[float]]]:
    request = Request("POST", "/api/v1/embeddings", body(texts=[t.decode(errors="ignore") for t in texts]))
    return Call("", None, lambda: request, _VECTORS, slow=True)
