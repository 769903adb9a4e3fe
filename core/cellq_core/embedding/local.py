"""A model that runs in this process, on ONNX Runtime. It lets go of the GIL while it computes."""

import hashlib
import logging
import os
from collections.abc import Callable
from pathlib import Path

# The runtime reads this as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import tokenizers

from cellq_core.embedding.files import ModelFiles
from cellq_core.embedding.settings import ModelSettings
from cellq_core.embedding.usage import declared_in, name_of
from cellq_core.embedding.vectors import Floats
from cellq_core.errors import Unavailable

log = logging.getLogger(__name__)

_MOST_TOKENS = 512
# The default model's hashes. Its vectors are stored under the first alone, so its tokenizer is no choice.
_DEFAULT_WEIGHTS, _DEFAULT_TOKENIZER = "afdb6f1a0e45b715", "da0e79933b9ed517"
# The output of a model that was exported together with its pooling, and any layers after that.
_WHOLE_TEXT = "sentence_embedding"
_POOLINGS: dict[str, Callable[[Floats], Floats]] = {
    "mean": lambda states: states.mean(axis=0),
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "lasttoken": lambda states: states[-1],
}


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


class LocalModel:
    passages_a_call = 4

    def __init__(self, files: ModelFiles, settings: ModelSettings | None = None) -> None:
        onnxruntime.disable_telemetry_events()
        tokenizers.set_max_threads(1)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(files.tokenizer)).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(files.weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        declared = declared_in(files.folder)
        self._usage = usage = declared.overruled_by(settings) if settings else declared
        outputs = {each.name: each for each in self._session.get_outputs()}
        pools_itself = _WHOLE_TEXT in outputs and not (settings and settings.embedding_pooling)
        self._output = _WHOLE_TEXT if pools_itself else next(iter(outputs))
        weights, tokenizer = _hash(files.weights), _hash(files.tokenizer)
        self._has_ranks = tokenizer == _DEFAULT_TOKENIZER
        if len(outputs[self._output].shape) == 2:
            pooling = self._output
        elif (pooling := usage.pooling or "mean") not in _POOLINGS:
            raise Unavailable(
                f"The embedding model asks for {pooling} pooling, which its ONNX file does not do."
                f" Export it with a {_WHOLE_TEXT} output, or set CELLQ_EMBEDDING_POOLING to one of"
                f" {', '.join(_POOLINGS)}."
            )
        elif not usage.pooling and weights != _DEFAULT_WEIGHTS:
            log.warning("the embedding model declares no pooling: CELLQ_EMBEDDING_POOLING is taken as mean")
        self._pool = _POOLINGS.get(pooling, _POOLINGS["mean"])
        # Named by what makes its vectors, so that moving it changes nothing and changing it re-embeds.
        self.name = name_of(
            f"onnx-{weights}",
            data=[_hash(path) for path in files.data],
            tokenizer=tokenizer != _DEFAULT_TOKENIZER and tokenizer,
            pooling=pooling != "mean" and pooling,
            passage_prefix=usage.passage_prefix,
            skips_prefix=usage.passage_prefix and not usage.pools_prefix,
        )

    def encode(self, passages: list[str], query: bool = False) -> Floats:
        # One at a time: a quantized model scales by the whole batch, so a vector would depend on its company.
        return np.stack([self._encode(self._usage.prefix(query), passage) for passage in passages])

    def ranks(self, words: list[str]) -> dict[str, int]:
        """Only the default vocabulary is known to be in order of frequency."""
        if not self._has_ranks:
            return {}
        return {word: ids[1] for word in words if len(ids := self._tokens(word)) == 3}

    def _encode(self, prefix: str, passage: str) -> Floats:
        tokens = self._tokens(prefix + passage)
        ids = np.array([tokens], np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.arange(len(tokens), dtype=np.int64)[None],
        }
        states = self._session.run([self._output], {name: inputs[name] for name in self._inputs})[0][0]
        if states.ndim == 2:
            skipped = self._tokens(prefix) if prefix and not self._usage.pools_prefix else []
            first = next((at for at, token in enumerate(tokens) if skipped[at : at + 1] != [token]), 0)
            states = self._pool(states[first:])
        return np.asarray(states, np.float32)

    def _tokens(self, text: str) -> list[int]:
        truncation = tokenizers.Truncation(_MOST_TOKENS)
        return list(self._tokenizer.encode(text, padding=None, truncation=truncation).ids)
