"""The nearness of documents' vectors, which are 32-bit floats, to a query's."""

import numpy as np


def cosines(vectors: list[bytes], query: bytes) -> list[float]:
    """A vector with no direction scores 0."""
    with np.errstate(all="ignore"):
        rows = np.frombuffer(b"".join([query, *vectors]), "<f4").reshape(1 + len(vectors), -1).astype(float)
        lengths = np.linalg.norm(rows, axis=1)
        found = (rows[1:] * rows[0]).sum(axis=1) / (lengths[1:] * lengths[0])
    scores: list[float] = np.nan_to_num(found, nan=0, posinf=0, neginf=0).tolist()
    return scores
