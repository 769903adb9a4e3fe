"""A model that runs in this process, on ONNX Runtime. It lets go of the GIL while it computes."""

import hashlib
import os

# The runtime reads this as it is imported.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import tokenizers

from cellq_core.embedding.files import ModelFiles
from cellq_core.embedding.vectors import Floats

_MOST_TOKENS = 512


class LocalModel:
    passages_a_call = 4

    def __init__(self, files: ModelFiles) -> None:
        onnxruntime.disable_telemetry_events()
        # Named by its weights, so that moving them changes nothing and replacing them re-embeds.
        with files.weights.open("rb") as weights:
            self.name = f"onnx-{hashlib.file_digest(weights, 'sha256').hexdigest()[:16]}"
        tokenizers.set_max_threads(1)
        self._tokenizer = tokenizers.Tokenizer.from_file(str(files.tokenizer)).compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(files.weights, options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._output = self._session.get_outputs()[0].name

    def encode(self, passages: list[str]) -> Floats:
        # One at a time: a quantized model scales by the whole batch, so a vector would depend on its company.
        return np.stack([self._encode(passage) for passage in passages])

    def _encode(self, passage: str) -> Floats:
        tokens = self._tokenizer.encode(passage, padding=None, truncation=tokenizers.Truncation(_MOST_TOKENS))
        ids = np.array([tokens.ids], np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states = self._session.run([self._output], {name: inputs[name] for name in self._inputs})[0][0]
        return np.asarray(states.mean(axis=0) if states.ndim == 2 else states, np.float32)
