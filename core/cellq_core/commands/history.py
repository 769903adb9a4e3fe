"""Commands on a cell's history: events, KV, checkpoints and branches."""

from msgspec import Struct

from cellq_core import jsontext, limits
from cellq_core.commands.base import Read, Write, check_count
from cellq_core.commands.cells import Point
from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.identity import check_label, check_text

REWOUND = "rewound"


class NewEvent(Struct, array_like=True, gc=False):
    event_type: str
    payload: bytes
    turn_id: str | None = None
    key: str | None = None

    def check(self) -> None:
        if len(self.event_type) > limits.EVENT_TYPE_CHARACTERS:
            raise InvalidRequest(f"An event_type is at most {limits.EVENT_TYPE_CHARACTERS} characters long.")
        if check_label("event_type", self.event_type, 4 * limits.EVENT_TYPE_CHARACTERS) == REWOUND:
            raise InvalidRequest("Only a restore can append a 'rewound' event.")
        if self.turn_id is not None:
            check_text("turn_id", self.turn_id, limits.ID_BYTES)
        if self.key is not None:
            check_text("event key", self.key, limits.ID_BYTES)


class Append(Write, tag="append"):
    """Answers `EventsResult` for a batch, else `EventResult`."""

    events: list[NewEvent]
    batch: bool = False
    expected_sequence: int | None = None
    parent_sequence: int | None = None

    def check(self) -> None:
        if len(self.events) > limits.BATCH_EVENTS:
            raise TooLarge(f"A batch holds at most {limits.BATCH_EVENTS} events.")
        if not self.batch and len(self.events) != 1:
            raise InvalidRequest("An append that is not a batch holds exactly one event.")
        check_count("expected_sequence", self.expected_sequence)
        check_count("parent_sequence", self.parent_sequence)
        for event in self.events:
            event.check()

    def request(self) -> object:
        events = [(e.event_type, jsontext.canonical(e.payload), e.turn_id, e.key) for e in self.events]
        return "append", events, self.batch, self.expected_sequence, self.parent_sequence


class ReadEvents(Read, tag="read_events"):
    """Answers `EventPage`. A negative `limit` means all."""

    since: int = 0
    before: int | None = None
    limit: int = 500
    descending: bool = False
    event_type: str | None = None
    turn_id: str | None = None
    all_branches: bool = False

    def check(self) -> None:
        check_count("since", self.since, -limits.INTEGER)
        check_count("before", self.before)
        check_count("limit", self.limit, -limits.INTEGER, limits.INTEGER - 1)
        check_text("event_type", self.event_type or "", limits.TEXT_BYTES)
        check_text("turn_id", self.turn_id or "", limits.TEXT_BYTES)


class ReadMessages(Read, tag="read_messages"):
    """Answers `MessagesResult`."""


class ReadContext(Read, tag="read_context"):
    """Answers `ContextResult`."""

    max_messages: int | None = None

    def check(self) -> None:
        check_count("max_messages", self.max_messages)


def _check_kv_key(key: str) -> None:
    if not check_text("KV key", key, limits.KV_KEY_BYTES):
        raise InvalidRequest("The KV key is empty.")


class SetKv(Write, tag="set_kv"):
    """Answers `KvWritten`."""

    key: str
    value: bytes
    expected_version: int | None = None

    def check(self) -> None:
        _check_kv_key(self.key)
        check_count("expected_version", self.expected_version)

    def request(self) -> object:
        return "set_kv", self.key, jsontext.canonical(self.value), self.expected_version


class DeleteKv(Write, tag="delete_kv"):
    """Answers `Done`."""

    key: str

    def check(self) -> None:
        _check_kv_key(self.key)


class GetKv(Read, tag="get_kv"):
    """Answers `KvValue`."""

    key: str

    def check(self) -> None:
        _check_kv_key(self.key)


class ReadKv(Read, tag="read_kv"):
    """Answers `KvResult`."""


class MakeCheckpoint(Write, tag="checkpoint"):
    """Answers `CheckpointResult`."""

    label: str = "manual"

    def check(self) -> None:
        check_text("label", self.label, limits.TEXT_BYTES)


class ReadCheckpoints(Read, tag="read_checkpoints"):
    """Answers `CheckpointsResult`."""


class Restore(Write, tag="restore"):
    """Answers `Restored`."""

    point: Point
    expected_sequence: int | None = None

    def check(self) -> None:
        self.point.check()
        if self.point == Point():
            raise InvalidRequest("A restore needs a checkpoint_id or a sequence.")
        check_count("expected_sequence", self.expected_sequence)


class ReadBranches(Read, tag="read_branches"):
    """Answers `BranchesResult`."""


class Redact(Write, tag="redact"):
    """Answers `Done`; `operations.redact` adds the forks."""

    sequences: list[int] = []
    keys: list[str] = []

    def check(self) -> None:
        if len(self.sequences) + len(self.keys) > limits.BATCH_EVENTS:
            raise TooLarge(f"A redaction names at most {limits.BATCH_EVENTS} sequences and keys.")
        for sequence in self.sequences:
            check_count("sequence", sequence)
        for key in self.keys:
            _check_kv_key(key)
