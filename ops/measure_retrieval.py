"""`measure_retrieval.py [FILE...]` measures the ranking of memories, on short facts and on conversations.

The facts are those in `memory_facts.txt`, and the figure is how many come first for their question.

Each file is one conversation of the LoCoMo benchmark: `session_N` lists turns as `{speaker, dia_id, text}`,
`session_N_date_time` is its date, and `qa` lists questions as `{question, evidence}`, where evidence names
turns. All go into one branch, twice: as plain memories with a tag for each conversation, and as each caller's
messages with their sessions and dates. The figure is the share of a question's evidence in its top 10.

It runs the worker's own code on a temporary file, so it needs no server.
"""

import asyncio
import json
import re
import sys
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msgspec.structs import replace

from cellq_core.api.memory.commands import MESSAGE_TYPE, Filter, NewMemory, Remember, SearchMemories
from cellq_core.api.memory.names import TRUNK, derived_id
from cellq_core.embedding.embedder import Embedder
from cellq_core.embedding.settings import ModelSettings
from cellq_core.positions import ms_from
from cellq_worker.cell import CellFile

FACTS = Path(__file__).with_name("memory_facts.txt")


class Question(NamedTuple):
    # What it counts towards.
    group: str
    search: SearchMemories
    evidence: set[str]


def facts() -> Iterator[NewMemory | Question]:
    for heading, lines in re.findall(r"^\[(.+)\]\n((?:.+\n)+)", FACTS.read_text(), re.MULTILINE):
        for fact, question in (line.split(" | ") for line in lines.splitlines()):
            yield NewMemory(memory_id := derived_id(fact), fact, caller_id=heading)
            group = f"facts, {heading.partition(':')[0]}"
            yield Question(group, SearchMemories(question, 1, Filter(caller_id=heading)), {memory_id})


def conversation(path: Path) -> Iterator[NewMemory | Question]:
    data, name, turns = json.loads(path.read_bytes()), path.stem, set()
    for session in (key for key in data if re.fullmatch(r"session_\d+", key)):
        date = datetime.strptime(data[f"{session}_date_time"], "%I:%M %p on %d %B, %Y").replace(tzinfo=UTC)
        for turn in data[session]:
            turns.add(turn["dia_id"])
            plain, message = (derived_id(f"{way} {name} {turn['dia_id']}") for way in ("plain", "messages"))
            yield NewMemory(plain, text := f"{turn['speaker']}: {turn['text']}", tags=[name])
            about = {"session_id": session, "caller_id": name, "occurred_ms": ms_from(date, False)}
            yield NewMemory(message, text, MESSAGE_TYPE, **about)
    for each in data["qa"]:
        if (evidence := set(each.get("evidence", ()))) and evidence <= turns:
            for way, wanted in (
                ("plain", Filter(tag=name)),
                ("messages", Filter(MESSAGE_TYPE, caller_id=name)),
            ):
                ids = {derived_id(f"{way} {name} {turn}") for turn in evidence}
                yield Question(f"conversations, {way}", SearchMemories(each["question"], 10, wanted), ids)


async def prepare(file: CellFile, items: list[NewMemory | Question]) -> list[Question]:
    """Store the memories, and embed the questions."""
    memories = [each for each in items if isinstance(each, NewMemory)]
    questions = [each for each in items if isinstance(each, Question)]
    with closing(Embedder(ModelSettings())) as embedder:
        texts = list({memory.content for memory in memories})
        embeddings = dict(zip(texts, await embedder.embed(texts, 600), strict=True))
        queries = {text: await embedder.embed_query(text, 600) for text in {q.search.text for q in questions}}
    for position, memory in enumerate(memories, 1):
        file.apply(position, memory.id, b"", Remember(replace(memory, embedding=embeddings[memory.content])))
    for _, search, _ in questions:
        search.embedding, search.ranks = queries[search.text]
    return questions


def shares(file: CellFile, questions: list[Question], **without: object) -> dict[str, list[float]]:
    """By group, the share of each question's evidence that is found."""
    found: dict[str, list[float]] = {}
    for group, search, evidence in questions:
        answer = file.read(replace(search, **without), 0)
        hits = json.loads(answer if isinstance(answer, bytes) else b"".join(answer))
        found.setdefault(group, []).append(len(evidence & {hit["id"] for hit in hits}) / len(evidence))
    return found


def measure(items: list[NewMemory | Question]) -> Iterator[str]:
    with TemporaryDirectory() as scratch, closing(CellFile(Path(scratch, "db"), "default", TRUNK)) as file:
        questions = asyncio.run(prepare(file, items))
        ways = (
            shares(file, questions, embedding=None, ranks={}),
            shares(file, questions, text=""),
            shares(file, questions),
        )
    for group, fused in ways[-1].items():
        yield f"{group:26}{len(fused):9}" + "".join(f"{mean(way[group]):10.1%}" for way in ways)


def main(paths: list[str]) -> None:
    print(f"{'':26}questions  keywords   meaning     fused")
    # Each has a branch of its own, since plain memories have no owner, and so are every user's.
    for items in facts(), (item for path in paths for item in conversation(Path(path))):
        for line in measure(list(items)):
            print(line)


if __name__ == "__main__":
    main(sys.argv[1:])
