"""Semantic search over 100,000 memories: its latency over HTTP, and how much of the exact top 10 it finds.
Then the branch has 300 memories of each of 1,000 users instead, and each search is for one of them.

Embedding that many texts would take most of the run. So the model embeds a few thousand generated sentences,
and a memory is two of them, with a weighted sum of their vectors. Queries are embedded by the gateway, as any
are. The exact ranking is computed here from 32-bit vectors and the BM25 of every memory.
"""

import asyncio
import re
import sys
from collections import Counter, defaultdict
from random import Random
from time import perf_counter

import msgspec
import numpy as np

from cellq import AsyncClient, AsyncMemory
from cellq_core.api.memory.commands import DEFAULT_TYPE, Filter, NewMemory, Remember, SearchMemories
from cellq_core.api.memory.names import TRUNK, derived_id
from cellq_core.embedding import vectors
from cellq_core.embedding.files import find_files
from cellq_core.embedding.local import LocalModel
from cellq_core.embedding.settings import DEFAULT_MODEL
from cellq_core.embedding.vectors import Floats
from cellq_core.identity import DEFAULT_WORKSPACE
from cellq_core.redis.sender import Sender
from cellq_worker.cell.handlers.memory import words
from cellq_worker.search import ranking

_TOP = 10
_LOADERS = 128
_MEMORIES_A_USER = 300

# No two of these share a stem. One word is in most memories, which is the hard case for keyword search.
_WHO = "user user user user user customer manager nurse pilot student farmer lawyer chef tenant coach"
_DID = "bought lost repaired ordered cancelled painted borrowed sold praised returned cleaned hid wants fears"
_KIND = "red old cheap broken heavy tiny wooden foreign digital noisy rare spare wet elegant frozen stolen"
_THING = """laptop bicycle guitar passport invoice ticket camera sofa kettle jacket tractor ladder novel
printer wallet tent piano router helmet carpet telescope umbrella battery mirror suitcase oven canoe drone
lamp necklace blanket keyboard trophy hammer scooter violin fridge map clock backpack saddle microscope
candle"""
_WHERE = "Lisbon Oslo Nairobi Kyoto Lima Denver Dublin Cairo Mumbai Perth Quebec Seoul Vienna Zurich Hanoi"
# Of every memory.
_WORDS = 16


class _Corpus:
    def __init__(self, model: LocalModel, memories: int, sentences: int) -> None:
        self._random = Random(0)
        real = [self._fill("The {0} {1} a {2} {3} in {4}.") for _ in range(sentences)]
        real_vectors = vectors.unit(model.encode(real))
        choose = np.random.default_rng(0)
        first, second = choose.integers(sentences, size=(2, memories))
        shares = choose.uniform(0.4, 1, (memories, 1)).astype(np.float32)
        self.texts = [f"{real[a]} {real[b]}" for a, b in zip(first, second, strict=True)]
        self.vectors = vectors.unit(real_vectors[first] + shares * real_vectors[second])
        self.numbers = {derived_id(str(number)): number for number in range(memories)}
        counts: dict[str, list[tuple[int, int]]] = defaultdict(list)
        for number, text in enumerate(self.texts):
            for word, count in Counter(re.findall(r"\w+", text.lower())).items():
                counts[word].append((number, count))
        self._counts = {word: np.array(pairs).T for word, pairs in counts.items()}

    def _fill(self, form: str) -> str:
        return form.format(
            *(self._random.choice(pool.split()) for pool in (_WHO, _DID, _KIND, _THING, _WHERE))
        )

    def query(self) -> str:
        forms = (
            "which {3} has the {0} {1}",
            "who {1} the {2} {3} in {4}",
            "what do we know of the {0} and {4}",
        )
        return self._fill(self._random.choice(forms))

    def fused(self, query: str, cosines: Floats, model: LocalModel) -> Floats:
        ranks = model.ranks([word for word in query.split() if word.islower()])
        terms = []
        for word in words.of_query(query).values():
            numbers, counts = self._counts.get(word, np.zeros((2, 0), int))
            terms.append(ranking.Term(numbers, counts, np.full(len(numbers), _WORDS), ranks.get(word)))
        return ranking.fuse(terms, len(cosines), _WORDS, len(cosines), cosines)

    def recall(self, exact: Floats, found: list[str]) -> float:
        """A memory that ties with the tenth counts as one of the top 10."""
        least = np.partition(exact, -_TOP)[-_TOP] - 1e-6
        return sum(bool(exact[self.numbers[memory_id]] >= least) for memory_id in found) / _TOP


async def _load(sender: Sender, corpus: _Corpus, model: str, users: int = 0, each: int = 0) -> None:
    """The whole corpus as nobody's; or so many of it for each of some users, who take turns."""
    left = iter(range(users * each or len(corpus.texts)))

    async def load_some() -> None:
        for turn in left:
            number = turn % len(corpus.texts)
            embedding = vectors.pack(model, corpus.vectors[number : number + 1])
            caller_id = f"user-{turn % users}" if users else None
            memory_id = derived_id(f"{caller_id or ''}{turn}")
            memory = NewMemory(memory_id, corpus.texts[number], embedding=embedding, caller_id=caller_id)
            await sender.send(DEFAULT_WORKSPACE, TRUNK, Remember(memory), seconds=120)

    await asyncio.gather(*(load_some() for _ in range(_LOADERS)))


async def _one_of_many(
    sender: Sender, client: AsyncClient, corpus: _Corpus, model: str, users: int, searches: int
) -> dict[str, float]:
    """Each search is for a user who has not searched before, so none finds its vectors in memory."""
    print(f"memory: storing {_MEMORIES_A_USER} memories for each of {users} users", file=sys.stderr)
    await _load(sender, corpus, model, users, _MEMORIES_A_USER)
    await (memory := client.memory("bench")).sync()
    times = [(await _timed_search(memory, corpus.query(), f"user-{n % users}"))[0] for n in range(searches)]
    p50, p95 = map(float, np.percentile(times, [50, 95]))
    return {"users": users, "one_of_many_p50_ms": p50, "one_of_many_p95_ms": p95}


async def _timed_search(
    memory: AsyncMemory, query: str, caller_id: str | None = None
) -> tuple[float, list[str]]:
    began = perf_counter()
    hits = await memory.search(query, top_k=_TOP, caller_id=caller_id)
    return 1000 * (perf_counter() - began), [hit.id for hit in hits]


async def _append_ms(client: AsyncClient, appends: int) -> float:
    """The 95th percentile of appends, made one at a time, to cells on every shard."""
    times = []
    for number in range(appends):
        began = perf_counter()
        await client.cell(f"beside-search-{number % 32}").append("note", number)
        times.append(1000 * (perf_counter() - began))
    return float(np.percentile(times[32:], 95))


async def _append_ms_while_searching(client: AsyncClient, corpus: _Corpus, appends: int) -> float:
    appending, memory = asyncio.create_task(_append_ms(client, appends)), client.memory("bench")
    while not appending.done():
        await memory.search(corpus.query())
    return appending.result()


async def _measure(url: str, redis_url: str, small: bool) -> dict[str, float]:
    memories, sentences, searches, users = (1000, 100, 20, 3) if small else (100_000, 4000, 300, 1000)
    print(f"memory: embedding {sentences} sentences", file=sys.stderr)
    model = LocalModel(find_files(DEFAULT_MODEL))
    corpus = _Corpus(model, memories, sentences)
    queries = [corpus.query() for _ in range(searches)]
    async with Sender(redis_url) as sender, AsyncClient(url, api_key="", timeout_seconds=120) as client:
        print(f"memory: storing {memories} memories", file=sys.stderr)
        await _load(sender, corpus, model.name)
        memory = client.memory("bench")
        await memory.sync()
        first_ms, _ = await _timed_search(memory, corpus.query())
        print(f"memory: {searches} searches", file=sys.stderr)
        timed = [await _timed_search(memory, query) for query in queries]
        fused_recalls, vector_recalls = [], []
        for query, (_, found) in zip(queries, timed, strict=True):
            direction = vectors.unit(model.encode([query]))
            cosines = np.einsum("ij,j->i", corpus.vectors, direction[0])
            fused_recalls.append(corpus.recall(corpus.fused(query, cosines, model), found))
            by_meaning = SearchMemories("", _TOP, Filter(), vectors.pack(model.name, direction))
            hits = msgspec.json.decode(await sender.send(DEFAULT_WORKSPACE, TRUNK, by_meaning))
            vector_recalls.append(corpus.recall(cosines, [hit["id"] for hit in hits]))
        figures: dict[str, float] = {
            "memories": memories,
            "first_search_ms": first_ms,
            "search_p50_ms": float(np.percentile([ms for ms, _ in timed], 50)),
            "search_p95_ms": float(np.percentile([ms for ms, _ in timed], 95)),
            "top_10_found_percent": 100 * float(np.mean(fused_recalls)),
            "nearest_10_found_percent": 100 * float(np.mean(vector_recalls)),
            "append_alone_p95_ms": await _append_ms(client, 32 + 3 * searches),
            "append_during_search_p95_ms": await _append_ms_while_searching(
                client, corpus, 32 + 3 * searches
            ),
        }
        # Every user's search would take in the memories of nobody.
        await memory.forget_all(type=DEFAULT_TYPE)
        return figures | await _one_of_many(sender, client, corpus, model.name, users, searches)


def measure(url: str, small: bool, redis_url: str) -> dict[str, float]:
    """Needs a stack with no keys, no memories and the default model."""
    return asyncio.run(_measure(url, redis_url, small))
