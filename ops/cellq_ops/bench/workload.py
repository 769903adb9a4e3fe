"""The events that a run sends, and its record of them.

A cell's events are consecutive samples of one corpus, from a start that follows from the cell's number. So
two counts a cell say exactly what it must hold, however many events a run sends.
"""

import random
from dataclasses import dataclass
from itertools import accumulate, cycle, takewhile
from pathlib import Path
from typing import Any

from cellq_core.errors import InvalidRequest, SetupError
from cellq_core.json import jsontext
from cellq_ops.importing.transcripts import read_transcripts

_PAYLOAD_BYTES = 630
_SAMPLES = 4096
# The lengths of generated sessions, in turn.
_SESSION_EVENTS = (26, 14, 38, 20, 32, 10, 42)
# In rough order of frequency.
_WORDS = """
the to and a of I you your for is in that it with on this have be can will not are as please we from at if
or was would has need order account help change could there which one been check let me know any an but
request details payment first number after before file test error return status date time new find should
customer booking update cancel refund confirm address available total value result function call service
policy ticket flight message issue because however already still another option price card balance credit
delivery tomorrow morning evening week line build failed passed branch commit query table index column
timeout retry server response missing expected found instead approach summary search document page section
invoice shipment warehouse supplier quantity discount upgrade economy baggage passenger insurance schedule
permission configuration dependency migration deployment threshold analysis estimate quarterly revenue
unfortunately alternatively successfully additional original previous following remaining eligible pending
compare explain verify proceed apologize understand suggest include remove replace review attach measure
London Denver Osaka Lagos Lima Tuesday Friday March October Python gateway network memory window library
""".split()  # noqa: SIM905
_WEIGHTS = list(accumulate(1 / (rank + 8) for rank in range(len(_WORDS))))


def make_text(chance: random.Random, characters: int) -> str:
    """Sentences of common words, with the ids and amounts that keep real sessions from compressing well."""
    text = ""
    while len(text) < characters:
        words = chance.choices(_WORDS, cum_weights=_WEIGHTS, k=chance.randint(5, 16))
        detail = chance.choice([f"{chance.getrandbits(48):012x}", f"${chance.uniform(1, 5000):.2f}"])
        words.insert(chance.randrange(1, len(words)), detail)
        text += " ".join(words).capitalize() + chance.choice([". ", ". ", "? ", ".\n"])
    return text[:characters]


class Sample:
    """One event: as Python objects for the direct clients, and as the body that both HTTP servers get."""

    def __init__(self, event_type: str, payload: Any) -> None:
        self.event_type, self.payload = event_type, payload
        self.body = jsontext.dumps({"event_type": event_type, "payload": payload})


@dataclass(frozen=True)
class Corpus:
    samples: list[Sample]
    # Where each session begins.
    starts: list[int]

    def mean_payload_bytes(self) -> float:
        return sum(len(jsontext.dumps(sample.payload)) for sample in self.samples) / len(self.samples)

    def session_events(self, cell: int) -> int:
        """The length of the session that a cell of this number begins with."""
        session = cell % len(self.starts)
        end = self.starts[session + 1] if session + 1 < len(self.starts) else len(self.samples)
        return end - self.starts[session]


def make_corpus() -> Corpus:
    chance, samples = random.Random(0), []
    for number in range(_SAMPLES):
        event_type, role = ("agent_message", "assistant") if number % 2 else ("user_message", "user")
        characters = _PAYLOAD_BYTES - len(jsontext.dumps({"role": role, "content": ""}))
        content = make_text(chance, characters + chance.randint(-200, 200))
        samples.append(Sample(event_type, {"role": role, "content": content}))
    starts = accumulate(cycle(_SESSION_EVENTS), initial=0)
    return Corpus(samples, list(takewhile(lambda start: start < _SAMPLES, starts)))


def read_corpus(path: Path) -> Corpus:
    corpus = Corpus([], [])
    try:
        with path.open("rb") as file:
            for transcript in read_transcripts(file):
                corpus.starts.append(len(corpus.samples))
                for event in transcript.events:
                    corpus.samples.append(Sample(event.event_type, jsontext.loads(bytes(event.payload))))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror or error}.") from None
    if not corpus.samples:
        raise InvalidRequest(f"{path} holds no messages.")
    return corpus


class Cells:
    """Some cells that take events in turn, and how many each was sent and has acknowledged."""

    def __init__(self, corpus: Corpus, prefix: str, count: int) -> None:
        self.ids = [f"{prefix}-{number}" for number in range(count)]
        self.sent = [0] * count
        self.acknowledged = [0] * count
        self._corpus = corpus
        self._turn = -1
        self._planted: dict[tuple[int, int], Sample] = {}

    def next_cell(self) -> int:
        self._turn = (self._turn + 1) % len(self.ids)
        return self._turn

    def sample(self, cell: int, number: int) -> Sample:
        if self._planted and (cell, number) in self._planted:
            return self._planted[cell, number]
        samples, starts = self._corpus.samples, self._corpus.starts
        return samples[(starts[cell % len(starts)] + number) % len(samples)]

    def take(self, cell: int) -> Sample:
        self.sent[cell] += 1
        return self.sample(cell, self.sent[cell] - 1)

    def plant(self, cell: int, sample: Sample) -> Sample:
        """Take an event that is not in the corpus."""
        self._planted[cell, self.sent[cell]] = sample
        return self.take(cell)
