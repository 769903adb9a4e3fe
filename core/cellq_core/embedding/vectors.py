"""The stored form of vectors: a byte for each dimension, and the factor that gives the vector unit length.

That is a quarter of the size of floats, and moves a cosine by about a thousandth.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cellq_core.api.memory.commands import Embedding

Floats = NDArray[np.float32]


def record(dimensions: int) -> np.dtype[Any]:
    return np.dtype([("scale", "<f4"), ("values", "i1", (dimensions,))])


def unit(rows: NDArray[Any]) -> Floats:
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)


def pack(model: str, rows: Floats) -> Embedding:
    records = np.empty(len(rows), record(rows.shape[1]))
    values = np.rint(rows * (127 / np.maximum(np.abs(rows).max(axis=1, keepdims=True), 1e-12)))
    records["values"] = values
    records["scale"] = 1 / np.maximum(np.linalg.norm(values, axis=1), 1)
    return Embedding(model, rows.shape[1], records.tobytes())


def unpack(embedding: Embedding) -> Floats:
    records = np.frombuffer(embedding.data, record(embedding.dimensions))
    return np.asarray(records["values"] * records["scale"][:, None], np.float32)


def mean(embedding: Embedding) -> Floats:
    """One vector for the whole text."""
    return unit(unpack(embedding).sum(axis=0))
