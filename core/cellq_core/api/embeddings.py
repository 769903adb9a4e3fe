"""The gateway's embedding model, for clients that have none of their own."""

from typing import Literal

from msgspec import Struct

from cellq_core.api.base import GatewayRequest, ShardOp, declare
from cellq_core.errors import InvalidRequest, TooLarge

MOST_TEXTS = 256
MOST_BYTES = 256 * 2**10

TextKind = Literal["passage", "query"]


class Embeddings(Struct):
    model: str
    vectors: list[list[float]]
    refused: list[int]


@declare("embed_texts", "POST", "/api/v1/embeddings", Embeddings, needs="read", slow=True)
class EmbedTexts(GatewayRequest):
    """Give each text one vector of unit length, and name the model. Nothing is stored."""

    texts: list[str]
    kind: TextKind = "passage"
    # A text that the model refuses then gets a vector of zeros, and does not fail the request.
    skip_refused: bool = False

    def check(self) -> None:
        if not self.texts:
            raise InvalidRequest("Give at least one text.")
        if len(self.texts) > MOST_TEXTS or sum(len(text.encode()) for text in self.texts) > MOST_BYTES:
            raise TooLarge(
                f"One request embeds up to {MOST_TEXTS} texts, of {MOST_BYTES // 2**10} KiB in all."
            )


class Embed(ShardOp, tag="embed"):
    """See `embedding.by_worker`."""

    texts: list[str]
    purpose: Literal["write", "query", "backlog"]
