"""`measure_retrieval.py FILE...` compares cellq's three rankings on conversations that you supply.

Each file is one conversation in the form of the LoCoMo benchmark: `session_N` lists turns as `{speaker,
dia_id, text}`, and `qa` lists questions as `{question, evidence}`, where evidence names turns. Every turn
becomes a memory. The figure is the share of a question's evidence in its top 10, averaged over the questions.
It runs the worker's own code on a temporary file, so it needs no server.
"""

import asyncio
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import mean, stdev
from tempfile import TemporaryDirectory

from cellq_core.api.memory.commands import Filter, NewMemory, Remember, SearchMemories
from cellq_core.api.memory.names import TRUNK, derived_id
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_worker.cell import CellFile, read_snapshot

RANKINGS = "keywords", "vectors", "fused"


def recalls(conversation: Path, embedder: Embedder, scratch: Path) -> Iterator[tuple[float, ...]]:
    """For each question, the share of its evidence that each ranking finds."""
    data = json.loads(conversation.read_bytes())
    sessions = (turns for name, turns in data.items() if re.fullmatch(r"session_\d+", name))
    texts = {derived_id(t["dia_id"]): f"{t['speaker']}: {t['text']}" for turns in sessions for t in turns}
    asked = [(each["question"], set(map(derived_id, each.get("evidence", ())))) for each in data["qa"]]
    asked = [(question, evidence) for question, evidence in asked if evidence and evidence <= texts.keys()]
    embeddings = asyncio.run(embedder.embed(list(texts.values()), 600))
    queries = asyncio.run(embedder.embed([question for question, _ in asked], 600, query=True))
    with closing(CellFile(scratch, "default", TRUNK)) as file:
        for number, (memory_id, text) in enumerate(texts.items()):
            memory = NewMemory(memory_id, text, embedding=embeddings[number])
            file.apply(number + 1, memory_id, b"", Remember(memory))
        file.commit()
        for (question, evidence), embedding in zip(asked, queries, strict=True):
            shares = []
            for text, vector in (question, None), ("", embedding), (question, embedding):
                search = SearchMemories(text, 10, Filter(), vector)
                hits = json.loads(b"".join(read_snapshot(scratch, "default", TRUNK, search, 0)))
                shares.append(len(evidence & {hit["id"] for hit in hits}) / len(evidence))
            yield tuple(shares)


def main(files: list[str]) -> None:
    with closing(Embedder(ModelSettings())) as embedder, TemporaryDirectory() as scratch:
        rows = [
            row
            for n, file in enumerate(files)
            for row in recalls(Path(file), embedder, Path(scratch, str(n)))
        ]
    print(f"{len(rows)} questions; evidence recall in the top 10")
    for column, name in enumerate(RANKINGS):
        gains = [row[-1] - row[column] for row in rows]
        margin = 1.96 * stdev(gains) / len(gains) ** 0.5
        lead = f"  fused leads by {100 * mean(gains):.1f} +/- {100 * margin:.1f} points" * (name != "fused")
        print(f"{name:9}{mean(row[column] for row in rows):.1%}{lead}")


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
