"""Commands on one branch of a workspace's memories.

Ids and vectors are made by the sender and travel in the command. Neither is part of its `request`, so a
repeat gets the first result even if the model has changed since.
"""

from typing import ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.base import Read, ShardOp, Write, check_count, check_filter
from cellq_core.api.memory.errors import MemoryNotFound
from cellq_core.api.memory.names import EVERY_CALLER, is_uuid
from cellq_core.api.seeds import Seed, SeededWrite, SeedRead
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import check_label, check_text
from cellq_core.json import jsontext

CONTENT_BYTES = 2**20
METADATA_BYTES = 2**20
QUERY_BYTES = 8 * 2**10
LABEL_BYTES = 256
MOST_TAGS = 256
MOST_HITS = 100
MOST_MEMBERS = 32
MOST_DIMENSIONS = 4096
TRANSACTION_MEMORIES = 10_000
TRANSACTION_BYTES = 64 * 2**20

DEFAULT_TYPE = "context"
# Memories of this type that share a `session_id` are the turns of one conversation.
MESSAGE_TYPE = "message"
# The start of the year 1000 and the end of 9999, between which times sort as their text does.
_TIMES_MS = -30_610_224_000_000, 253_402_300_799_999

Strategy = Literal["theirs", "ours", "union", "manual"]


class Embedding(Struct, array_like=True):
    """A vector for each passage of a text, in the form of `cellq_core.embedding.vectors`."""

    model: str
    dimensions: int
    data: bytes

    @property
    def space(self) -> str:
        """Only vectors of the same space can be compared."""
        return f"{self.model}/{self.dimensions}"

    def check(self) -> None:
        check_count("number of dimensions", self.dimensions, 1, MOST_DIMENSIONS)
        if not self.data or len(self.data) % (4 + self.dimensions):
            raise InvalidRequest("An embedding does not hold whole vectors.")


def check_content(content: str) -> str:
    if not content.strip():
        raise InvalidRequest("A memory's content cannot be blank.")
    if len(content.encode(errors="surrogatepass")) > CONTENT_BYTES:
        raise TooLarge(f"A memory's content is over {CONTENT_BYTES // 2**20} MiB.")
    return check_text("content", content, CONTENT_BYTES)


def check_memory_id(memory_id: str) -> str:
    if not is_uuid(memory_id):
        raise MemoryNotFound("A memory's id is a UUID, and this is not one.")
    return memory_id.lower()


def _check_time(what: str, ms: int | None) -> None:
    if ms is not None and not _TIMES_MS[0] <= ms <= _TIMES_MS[1]:
        raise InvalidRequest(f"The {what} must be between the years 1000 and 9999.")


class NewMemory(Struct, omit_defaults=True):
    id: str
    content: str
    type: str = DEFAULT_TYPE
    tags: list[str] = []
    metadata: bytes = b"{}"
    agent_id: str | None = None
    session_id: str | None = None
    embedding: Embedding | None = None
    caller_id: str | None = None
    occurred_ms: int | None = None
    ttl_seconds: int | None = None

    def check(self) -> None:
        check_memory_id(self.id)
        check_filter("caller_id", self.caller_id)
        if self.caller_id == EVERY_CALLER:
            raise InvalidRequest("A memory's caller_id cannot be '*', which searches every caller's.")
        _check_time("occurred_at", self.occurred_ms)
        check_count("ttl_seconds", self.ttl_seconds, 1, limits.TTL_SECONDS)
        check_content(self.content)
        check_label("type", self.type, LABEL_BYTES)
        check_count("number of tags", len(self.tags), 0, MOST_TAGS)
        for tag in self.tags:
            check_text("tag", tag, LABEL_BYTES)
        check_text("session_id", self.session_id or "", limits.ID_BYTES)
        if len(self.metadata) > METADATA_BYTES:
            raise TooLarge(f"A memory's metadata is over {METADATA_BYTES // 2**20} MiB.")
        if self.embedding:
            self.embedding.check()

    def request(self) -> object:
        return replace(self, id="", metadata=jsontext.canonical(self.metadata), embedding=None)


class Filter(Struct, omit_defaults=True, forbid_unknown_fields=True):
    type: str | None = None
    # Of several, a memory must have all.
    tag: str | list[str] | None = None
    session_id: str | None = None
    agent_id: str | None = None
    # With none, only the memories of nobody; else this caller's, and those of nobody that are not summaries.
    caller_id: str | None = None
    # Members at the top of the metadata.
    metadata: dict[str, str] = {}
    # On `occurred_at`, or without one on `created_at`.
    since_ms: int | None = None
    until_ms: int | None = None

    @property
    def tags(self) -> list[str]:
        return [self.tag] if isinstance(self.tag, str) else self.tag or []

    def check(self) -> None:
        for name in ("type", "session_id", "agent_id", "caller_id"):
            check_filter(name, getattr(self, name))
        check_count("number of metadata filters", len(self.metadata), 0, MOST_MEMBERS)
        for key, value in self.metadata.items():
            check_filter("metadata key", key)
            check_filter("metadata value", value, QUERY_BYTES)
        _check_time("since", self.since_ms)
        _check_time("until", self.until_ms)
        check_count("number of tags", None if self.tag is None else len(self.tags), 1, MOST_TAGS)
        for tag in self.tags:
            check_filter("tag", tag)


class Remember(Write, tag="remember"):
    """Answers `Remembered`."""

    memory: NewMemory

    def check(self) -> None:
        self.memory.check()

    def request(self) -> object:
        return "remember", self.memory.request()


class Correction(Write, kw_only=True):
    """A change to one memory, which has to be at `expected_version` if that is given."""

    expected_version: str | None = None
    # Whether a `caller_id` is kept from changing a shared memory. Commands of 0.2.0 and before lack it.
    own_only: bool = False

    def check(self) -> None:
        check_filter("expected_version", self.expected_version)

    def request(self) -> object:
        return replace(self, own_only=False)


class EditMemory(Correction, tag="edit_memory"):
    """Replaces the content, and erases the old one. Answers `Updated`."""

    id: str
    content: str
    embedding: Embedding | None = None
    caller_id: str | None = None

    def check(self) -> None:
        super().check()
        check_content(self.content)
        if self.embedding:
            self.embedding.check()

    def request(self) -> object:
        return replace(self, embedding=None, own_only=False)


class DeleteMemory(Correction, tag="delete_memory"):
    """Answers `Done`."""

    audit = "delete_memory"
    id: str
    caller_id: str | None = None


class DeleteMemories(Write, tag="delete_memories"):
    """A `caller_id` here means that caller's memories alone. Answers `Deleted`."""

    audit = "delete_memory"
    filter: Filter

    def check(self) -> None:
        self.filter.check()
        if self.filter in (Filter(), Filter(caller_id=EVERY_CALLER)):
            raise InvalidRequest("A deletion needs a filter, and this one would take every memory.")


class ExpireMemories(Write, tag="expire_memories"):
    """Erases some of the memories whose time is up. Answers `Deleted`."""


class ReadUnknown(Read, tag="read_unknown_summaries"):
    """Answers the ids, above `after`, of some cells whose summaries have an unknown owner."""

    after: str = ""


class GiveOwners(Write, tag="give_summary_owners"):
    """Takes the caller of each of those cells that still exists. Answers `Done`."""

    callers: dict[str, str | None]
    is_last: bool


class GetMemory(Read, tag="get_memory"):
    """Answers `Memory`."""

    id: str
    caller_id: str | None = None


class ListMemories(Read, tag="list_memories"):
    """Answers a list of `Memory`, newest first."""

    slow: ClassVar[bool] = True
    filter: Filter
    limit: int | None = None
    offset: int = 0

    def check(self) -> None:
        self.filter.check()
        check_count("limit", self.limit)
        check_count("offset", self.offset)


class CountMemories(Read, tag="count_memories"):
    """Answers a number."""


class SearchMemories(Read, tag="search_memories"):
    """Answers a list of `Hit`, best first: by the words of `text`, and by meaning if given an embedding."""

    slow: ClassVar[bool] = True
    text: str
    top_k: int
    filter: Filter
    embedding: Embedding | None = None
    # The place of the text's words in the model's vocabulary, which starts with the commonest.
    ranks: dict[str, int] = {}

    def check(self) -> None:
        check_text("query", self.text, QUERY_BYTES)
        check_count("top_k", self.top_k, 1, MOST_HITS)
        self.filter.check()
        if self.embedding:
            self.embedding.check()


class ReadBacklog(Read, tag="read_memory_backlog"):
    """Answers `Backlog`: a batch of the memories that have no vectors in `space`.

    With `all_or_none` the batch is empty unless it is the whole backlog. `offset` passes over its first ones.
    """

    space: str
    all_or_none: bool = False
    offset: int = 0

    def check(self) -> None:
        check_count("offset", self.offset)


class StoreVectors(Write, tag="store_vectors"):
    """Makes `space` the one that the branch wants, and gives vectors to (id, stamp). Answers `Done`.

    Those in `refused` get none, and wait no more until their text or the space changes.
    """

    space: str
    vectors: list[tuple[str, int, Embedding]] = []
    refused: list[tuple[str, int]] = []

    def check(self) -> None:
        for _, _, embedding in self.vectors:
            embedding.check()


class ReadTransactionTime(ShardOp, tag="read_transaction_time"):
    """Answers how many ms a transaction may go unused, by the worker's settings."""


class TransactionStep(Write, kw_only=True):
    transaction: str
    agent_id: str


class Begin(TransactionStep, tag="begin_memories"):
    """The transaction ends once it has gone unused for `idle_ms`. Answers `Begun`."""

    idle_ms: int

    def request(self) -> object:
        return "begin", self.agent_id


class Stage(TransactionStep, tag="stage_memory"):
    """Answers `Staged`."""

    memory: NewMemory

    def check(self) -> None:
        self.memory.check()

    def request(self) -> object:
        return "stage", self.transaction, self.memory.request()


class Rollback(TransactionStep, tag="roll_back_memories"):
    """Answers `RolledBack`."""


class CommitStaged(SeededWrite, tag="commit_memories", kw_only=True):
    """Answers `Committed`. It may be large, so it takes an empty seed in order to apply beside the loop."""

    transaction: str
    agent_id: str

    @classmethod
    def of(cls, transaction: str, agent_id: str) -> "CommitStaged":
        return cls(transaction=transaction, agent_id=agent_id, seed=Seed(expires_ms=limits.INTEGER))


class DropAbandoned(Write, tag="drop_abandoned_transactions"):
    """Erases the transactions whose time is up at this position. Answers `Done`."""


class PlantTrunk(Write, tag="plant_memory_trunk"):
    """Creates the trunk if nothing has been written to it yet, so that it can give a seed. Answers `Done`."""


class ReadBranchSeed(SeedRead, tag="read_memory_seed"):
    """What the target needs in order to fork or merge this branch."""

    for_fork: bool = False


class ForkBranch(SeededWrite, tag="fork_memories"):
    """Creates the branch from a seed of the cell `source`. Answers `Done`."""

    source: str

    def request(self) -> object:
        return "fork memories", self.source


class MergeBranch(SeededWrite, tag="merge_memories"):
    """Merges a seed of the cell `source` into this branch. Answers `Merged`."""

    source: str
    strategy: Strategy | None = None

    def request(self) -> object:
        return "merge memories", self.source, self.strategy


class ReadFingerprints(Read, tag="read_memory_fingerprints"):
    """Answers an object from each memory's id to a hash of its content."""

    slow: ClassVar[bool] = True
    caller_id: str | None = None

    def check(self) -> None:
        check_filter("caller_id", self.caller_id)


class ReadPasts(Read, tag="read_memory_pasts"):
    """Answers the `Past` of each of these memories."""

    slow: ClassVar[bool] = True
    ids: list[str]

    def check(self) -> None:
        check_count("number of memories", len(self.ids), 0, limits.BATCH_EVENTS)
