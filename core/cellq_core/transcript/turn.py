"""What an event says, whichever way it is spelled. A part's `source` is the JSON that it was read from."""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct

from cellq_core.json.values import NOTHING, Value, array, fields

# A `summary` stands for what came before it, and a `note` tells of a change to the history. An event that
# means nothing to cellq is `other`.
Role = Literal["system", "user", "assistant", "tool", "summary", "note", "redacted", "other"]

P = TypeVar("P")


class Text(Struct):
    text: str
    source: Value = NOTHING


class Reasoning(Struct):
    text: str
    source: Value = NOTHING
    # Only where Anthropic signed it: the signature of exactly this text, or the data of redacted thinking.
    signature: str | None = None
    redacted: str | None = None


class Unread(Struct):
    """JSON that is shown as it is: a tool's own data, or else something that the reader does not know."""

    source: Value
    # What the reader does not know, such as "a part of the type 'chart'". None for data.
    what: str | None = None

    @property
    def text(self) -> str:
        return self.source.as_text()


class Native(Unread):
    """One of Anthropic's blocks that no other API has, and that goes back to Anthropic as it is."""


class Attachment(Struct):
    kind: str
    media_type: str | None = None
    # In base64.
    data: str | None = None
    url: str | None = None
    name: str | None = None
    source: Value = NOTHING

    @property
    def text(self) -> str:
        """What stands for it where it cannot be shown."""
        about = self.name or self.url or self.media_type
        return f"[{self.kind}: {about}]" if about else f"[{self.kind}]"


Content = Text | Attachment | Unread


class Call(Struct):
    id: str | None
    name: str
    # Mostly JSON, though a model can write anything.
    arguments: str
    source: Value = NOTHING


class Result(Struct):
    id: str | None
    name: str | None
    parts: list[Content]
    failed: bool = False
    source: Value = NOTHING

    @property
    def text(self) -> str:
        return text_of(self.parts)


Part = Content | Reasoning | Call | Result


class Link(Struct, frozen=True):
    """Where one of Claude's entries hangs in the tree that they form."""

    id: str | None
    parent_id: str | None
    is_side_chain: bool
    # It names no parent, and follows the entry before it.
    is_linear: bool = False
    is_summary: bool = False
    # The id of the prompt that a queued one may also be stored under.
    repeats: str | None = None
    # A boundary's `compactMetadata`.
    compaction: Value = NOTHING


class AdkEvent(Struct):
    """What decides whether ADK shows an event to its model."""

    invocation_id: str | None
    seconds: float | None
    # The invocation that this event takes back, with all after it.
    rewinds_to: str | None = None
    # The times of the first and the last event that this one summarizes.
    compacts: tuple[float, float] | None = None


class Turn(Struct):
    role: Role
    parts: list[Part] = []
    name: str | None = None
    # The payload, if it is one of OpenAI's chat messages.
    source: Value = NOTHING
    # Some frameworks store one reply as several events, which then have the same.
    reply: str | None = None
    link: Link | None = None
    adk: AdkEvent | None = None
    # The system prompt from here on, for a framework that sends only its newest. Empty for none.
    instructions: str | None = None
    # If the event holds several messages, each of them. `parts` then has the parts of all, in that order.
    steps: tuple["Turn", ...] = ()

    @property
    def unreadable(self) -> list[str]:
        """What the reader does not know in this event, each with its name and its place."""
        found = []
        for number, part in enumerate(self.parts, 1):
            if isinstance(part, Unread) and part.what:
                found.append(part.what if len(self.parts) == 1 else f"{part.what} (part {number})")
            elif isinstance(part, Result):
                inner = (each.what for each in part.parts if isinstance(each, Unread) and each.what)
                found += (f"{what} (in the result of {part.name or part.id or 'a tool'})" for what in inner)
        return found

    def of(self, kind: type[P]) -> list[P]:
        return [part for part in self.parts if isinstance(part, kind)]

    @property
    def content(self) -> list[Content]:
        return [part for part in self.parts if isinstance(part, Content) and part.text]

    @property
    def text(self) -> str:
        return text_of(part for part in self.content if not isinstance(part, Attachment))

    @property
    def reasoning(self) -> str:
        return text_of(self.of(Reasoning))

    def as_json(self, sequence: int, event_id: str) -> bytes:
        """A `shapes.Turn`."""
        calls = (fields(id=c.id or b"null", name=c.name, arguments=c.arguments) for c in self.of(Call))
        results = (
            fields(id=r.id or b"null", name=r.name or b"null", text=r.text, failed=_BOOLEANS[r.failed])
            for r in self.of(Result)
        )
        attachments = (
            fields(kind=a.kind, media_type=a.media_type or b"null", name=a.name or a.url or b"null")
            for a in self.of(Attachment)
        )
        return fields(
            sequence=b"%d" % sequence,
            event_id=event_id,
            role=self.role,
            name=self.name or b"null",
            text=self.text,
            reasoning=self.reasoning,
            calls=array(calls),
            results=array(results),
            attachments=array(attachments),
        )


_BOOLEANS = b"false", b"true"


def text_of(parts: Iterable[Content | Reasoning]) -> str:
    return "\n".join(filter(None, (part.text for part in parts)))
