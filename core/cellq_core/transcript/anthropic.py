"""Exchanges as the `system` and `messages` of a request to Anthropic.

That API refuses a field that it does not know, so a block is made anew, with those of its own that it had.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.json.values import Value, array, fields, string
from cellq_core.transcript.openai import is_on_the_web, tool_name
from cellq_core.transcript.pairing import Exchange, unique
from cellq_core.transcript.turn import Attachment, Call, Content, Part, Reasoning, Result, Text, Turn, Unread

_NOT_IN_AN_ID = re.compile(r"[^a-zA-Z0-9_-]")
_IMAGE_TYPES = "image/jpeg", "image/png", "image/gif", "image/webp"
_MEDIA_TYPES = {"image": _IMAGE_TYPES, "document": ("application/pdf", "text/plain")}


def _cached(part: Part) -> bytes | None:
    found = part.source["cache_control"]
    return found.source if found else None


def _is_native(part: Content, role: str) -> bool:
    kind = part.source["type"].text or ""
    if role == "assistant":
        # What Anthropic's own tools did.
        return kind in ("server_tool_use", "mcp_tool_use") or kind.endswith("_tool_result")
    if isinstance(part, Unread):
        return kind == "search_result" and "source" in part.source
    source = part.source["source"]
    fits = source["media_type"].text in (None, *_MEDIA_TYPES.get(kind, ()))
    return kind in _MEDIA_TYPES and source.is_object and fits and role != "system"


def _attachment(part: Attachment) -> bytes | None:
    is_pdf = part.media_type == "application/pdf"
    if part.data and (is_pdf or part.media_type in _IMAGE_TYPES):
        source = fields(type="base64", media_type=part.media_type, data=part.data)
    elif is_on_the_web(part.url) and (is_pdf or part.kind == "image"):
        source = fields(type="url", url=part.url)
    else:
        return None
    return fields(type="document" if is_pdf else "image", source=source)


def _block(part: Content, role: str) -> bytes:
    if _is_native(part, role):
        return part.source.source
    if role == "user" and isinstance(part, Attachment) and (made := _attachment(part)):
        return made
    citations = part.source["citations"]
    cited = citations.source if role == "assistant" and citations.elements else None
    return fields(type="text", text=part.text, citations=cited, cache_control=_cached(part))


def _thinking(part: Reasoning) -> bytes | None:
    """Only Anthropic's own can go back, which it has signed."""
    kind, stored = part.source["type"].text, part.source
    if kind == "thinking" and (signature := stored["signature"].text):
        return fields(type=kind, thinking=part.text, signature=signature)
    return (
        fields(type=kind, data=stored["data"].text)
        if kind == "redacted_thinking" and stored["data"].text
        else None
    )


def _input(arguments: str) -> bytes:
    source = arguments.strip().encode(errors="backslashreplace")
    try:
        jsontext.canonical(source or b"{}")
    except Refused:
        return fields(input=arguments)
    return source or b"{}" if source[:1] in b"{" else fields(input=source)


def _content(parts: Sequence[Content], role: str) -> bytes:
    """A lone plain text is a string. The API refuses a block of blank text."""
    if len(parts) == 1 and isinstance(parts[0], Text | Unread) and not _is_native(parts[0], role):
        block = Value(_block(parts[0], role))
        if len(block.members) == 2:
            return block["text"].source
    blocks = [_block(part, role) for part in parts if part.text.strip()]
    return array(blocks) if blocks else b'""'


class Request:
    """`system` is complete once `messages` has ended."""

    def __init__(self) -> None:
        self._system: list[Content] = []
        self._used_ids: dict[str, int] = {}

    def system(self) -> bytes:
        if any(map(_cached, self._system)):
            return _content(self._system, "system")
        return string("\n\n".join(part.text for part in self._system))

    def messages(self, exchanges: Iterable[Exchange]) -> Iterator[bytes]:
        # Results open the user's next message.
        answers: list[bytes] = []
        for turn, results in exchanges:
            said = [part for part in turn.content if part.text.strip()]
            if turn.role in ("system", "summary"):
                self._system += said
                continue
            if answers:
                more = [_block(part, "user") for part in said] if turn.role == "user" else []
                yield fields(role="user", content=array(answers + more))
                answers, said = [], [] if more else said
            # An id may come only once in a whole request.
            ids = {r.id: unique(_NOT_IN_AN_ID.sub("_", r.id or ""), self._used_ids) for r in results}
            if results or (said and turn.role == "assistant" and any(map(_thinking, turn.of(Reasoning)))):
                yield fields(role="assistant", content=array(filter(None, _reply(turn, ids))))
            elif said:
                yield fields(role=turn.role, content=_content(said, turn.role))
            answers = [_result(result, ids[result.id]) for result in results]
        if answers:
            yield fields(role="user", content=array(answers))


def _reply(turn: Turn, ids: dict[str | None, str]) -> Iterator[bytes | None]:
    for part in turn.parts:
        if isinstance(part, Call):
            name, given = tool_name(part.name), _input(part.arguments)
            yield fields(
                type="tool_use", id=ids[part.id], name=name, input=given, cache_control=_cached(part)
            )
        elif isinstance(part, Reasoning):
            yield _thinking(part)
        elif not isinstance(part, Result) and part.text.strip():
            yield _block(part, "assistant")


def _result(result: Result, call_id: str) -> bytes:
    return fields(
        type="tool_result",
        tool_use_id=call_id,
        content=_content(result.parts, "user"),
        is_error=b"true" if result.failed else None,
        cache_control=_cached(result),
    )
