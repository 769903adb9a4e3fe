"""A conversation as it is taken from a file. Each message is kept as the JSON that the file holds.

Whatever is beside the messages becomes the cell's metadata, so nothing in a file is left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Raw

from cellq import NewEvent
from cellq_core import limits, transcript
from cellq_core.api import events as api
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext
from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript.reading import role_in

# The type of an event that is kept although cellq cannot tell what it is.
UNREAD = "unread"
# What a request needs beside its one message.
_MESSAGE_BYTES = limits.REQUEST_BYTES - 1024


class Unreadable(InvalidRequest):
    """The file is sound, and holds something that cellq cannot read. It could be kept as it is."""


@dataclass
class Conversation:
    keeps_unread: bool
    # What has not been taken for messages.
    rest: dict[str, Raw] = field(default_factory=dict)
    id: Value = NOTHING
    name: str | None = None
    events: list[NewEvent] = field(default_factory=list)
    # For each event that does not follow the one before it, by its sequence: the sequence that it follows.
    parents: dict[int, int] = field(default_factory=dict)

    def get(self, name: str) -> Value:
        return Value(bytes(self.rest.get(name, b"")))

    def take(self, *names: str) -> Value:
        """The first of these fields that is set, which then is no metadata."""
        name = next(filter(self.get, names), None)
        return NOTHING if name is None else Value(bytes(self.rest.pop(name)))

    def cannot_read(self, sentence: str) -> None:
        if not self.keeps_unread:
            raise Unreadable(sentence)

    def add(
        self, payload: Value, event_type: str | None = None, *, after: int | None = None, place: str = ""
    ) -> None:
        """A message, which is mostly one event. It follows the sequence `after`, or else the last event."""
        number = len(self.events) + 1
        place = place or f"Message {number}"
        if len(payload.source) > _MESSAGE_BYTES:
            raise InvalidRequest(f"{place} is over {limits.REQUEST_BYTES // 2**20} MiB.")
        jsontext.check_nesting(payload.source)
        if not (events := [(event_type, payload)] if event_type else transcript.events_in(payload)):
            found = f"the role {role[:40]!r}" if (role := role_in(payload)) else "no role"
            self.cannot_read(f"{place} has {found}; a role is system, user, assistant or tool.")
        for kind, each in events or [(UNREAD, payload)]:
            api.NewEvent(kind, b"").check()
            if not self.keeps_unread and (unread := transcript.read(kind, each.source).unreadable):
                raise Unreadable(f"{place} has {unread[0]}, which cellq cannot read.")
            self.events.append(NewEvent(kind, Raw(each.source)))
        if after not in (None, number - 1):
            self.parents[number] = after or 0

    def say(self, role: str, content: Value) -> None:
        """Add a message that the file has only the content of."""
        if content and content.source != b'""':
            self.add(Value(fields(role=role, content=content.source)), place=f"The {role}'s text")

    def add_each(self, messages: Value) -> None:
        for number, message in enumerate(messages.elements, 1):
            self.add(message, place=f"Message {number}")

    def add_answers(self, *answers: Value) -> None:
        """Each is a branch of its own, and the last is the active one."""
        asked = len(self.events)
        for answer in filter(None, answers):
            for index, message in enumerate(answer.elements if answer.is_array else [answer]):
                self.add(message, after=None if index else asked)


def active_branch(events: list[NewEvent], parents: dict[int, int]) -> Iterator[tuple[int, NewEvent]]:
    """The events that lead to the last one, each with its sequence, newest first."""
    sequence = len(events)
    while sequence:
        yield sequence, events[sequence - 1]
        sequence = parents.get(sequence, sequence - 1)
