"""A model behind an OpenAI-compatible `/embeddings` route."""

import numpy as np
from msgspec import Struct

from cellq_core.commands.memory import MOST_DIMENSIONS
from cellq_core.embedding.endpoint import Endpoint
from cellq_core.embedding.vectors import Floats


class _Item(Struct):
    embedding: list[float]
    index: int = 0


class _Answer(Struct):
    data: list[_Item]


class RemoteModel:
    passages_a_call = 32

    def __init__(self, name: str, url: str, api_key: str | None) -> None:
        self.name = name
        self._endpoint = Endpoint("embedding", url, api_key, seconds=30)

    def encode(self, passages: list[str]) -> Floats:
        # OpenAI refuses an empty input.
        request = {"model": self.name, "input": [passage or " " for passage in passages]}
        items = sorted(self._endpoint.post("embeddings", request, _Answer).data, key=lambda item: item.index)
        sizes = {len(item.embedding) for item in items}
        if len(items) != len(passages) or len(sizes) != 1 or not 0 < sizes.pop() <= MOST_DIMENSIONS:
            raise self._endpoint.failure(f"did not give each text 1 to {MOST_DIMENSIONS} dimensions")
        return np.array([item.embedding for item in items], np.float32)
