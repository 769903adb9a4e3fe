"""A model behind an OpenAI-compatible `/embeddings` route."""

import numpy as np
from msgspec import Struct

from cellq_core.api.memory.commands import MOST_DIMENSIONS
from cellq_core.embedding.endpoint import Endpoint
from cellq_core.embedding.usage import Usage, name_of
from cellq_core.embedding.vectors import Floats


class _Item(Struct):
    embedding: list[float]
    index: int = 0


class _Answer(Struct):
    data: list[_Item]


class RemoteModel:
    passages_a_call = 32

    def __init__(self, model: str, url: str, api_key: str | None, usage: Usage) -> None:
        self.name = name_of(model, passage_prefix=usage.passage_prefix)
        self._model, self._usage = model, usage
        self._endpoint = Endpoint("embedding", url, "embeddings", api_key, seconds=30)

    def encode(self, passages: list[str], query: bool = False) -> Floats:
        # OpenAI refuses an empty input.
        texts = [self._usage.prefix(query) + passage or " " for passage in passages]
        answer = self._endpoint.post({"model": self._model, "input": texts}, _Answer)
        items = sorted(answer.data, key=lambda item: item.index)
        sizes = {len(item.embedding) for item in items}
        if len(items) != len(passages) or len(sizes) != 1 or not 0 < sizes.pop() <= MOST_DIMENSIONS:
            raise self._endpoint.rejection(f"did not give each text 1 to {MOST_DIMENSIONS} dimensions")
        return np.array([item.embedding for item in items], np.float32)

    def ranks(self, words: list[str]) -> dict[str, int]:
        return {}
