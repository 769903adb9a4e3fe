"""The events of Google's ADK, whose content is Gemini's. Its web server spells the names in camel case."""

from base64 import urlsafe_b64decode
from contextlib import suppress

from cellq_core.json.values import Value
from cellq_core.transcript import content
from cellq_core.transcript.dialects import gemini
from cellq_core.transcript.turn import AdkEvent, Call, Part, Reasoning, Result, Role, Text, Turn, Unread

# ADK calls these to ask its own client, and hides the events from the model.
_OWN_TOOLS = "adk_request_confirmation", "adk_request_credential", "adk_framework"


def is_event(payload: Value) -> bool:
    has_id = "invocation_id" in payload or "invocationId" in payload
    if not (has_id and "author" in payload):
        return False
    given = payload["content"]
    return not given or (given.is_object and given.members.keys() <= {"role", "parts"})


def role_of(event: Value) -> Role | None:
    """None for an event with no content."""
    if not (parts := event["content"]["parts"].elements):
        return None
    if any(part.first("functionResponse", "function_response") for part in parts):
        return "tool"
    return "user" if (event["content"]["role"].text or event["author"].text) == "user" else "assistant"


def _seconds(value: Value, *names: str) -> float | None:
    with suppress(ValueError):
        return float(value.first(*names).source)
    return None


def _sign(parts: list[Part]) -> None:
    """ADK keeps Claude's signature where Gemini has its own. With no text it is redacted thinking."""
    for part in parts:
        if isinstance(part, Reasoning) and (encoded := gemini.signature_in(part.source)):
            with suppress(ValueError):
                signature = urlsafe_b64decode(encoded).decode("ascii")
                part.signature, part.redacted = (signature, None) if part.text else (None, signature)


def _said(event: Value, role: Role | None) -> Turn:
    if role and event["content"]:
        parts = gemini.parts(event["content"])
        if content.is_claude(event.first("model_version", "modelVersion")):
            _sign(parts)
        is_own = any(isinstance(part, Call | Result) and part.name in _OWN_TOOLS for part in parts)
        return Turn("other" if is_own else role, parts)
    # Speech is transcribed in pieces, each an event.
    if heard := event.first("input_transcription", "inputTranscription")["text"].text:
        return Turn("user", [Text(heard)], reply="ADK's input transcription")
    if spoken := event.first("output_transcription", "outputTranscription")["text"].text:
        return Turn("assistant", [Text(spoken)], reply="ADK's output transcription")
    return Turn("other", [Unread(event)])


def read(event: Value, role: Role | None) -> Turn:
    about = AdkEvent(event.first("invocation_id", "invocationId").text, _seconds(event, "timestamp"))
    actions = event["actions"]
    about.rewinds_to = actions.first("rewind_before_invocation_id", "rewindBeforeInvocationId").text
    compaction = actions["compaction"]
    start = _seconds(compaction, "start_timestamp", "startTimestamp") if compaction else None
    end = _seconds(compaction, "end_timestamp", "endTimestamp") if compaction else None
    if about.rewinds_to:
        turn = Turn("note", [Text(f"Went back to before the invocation {about.rewinds_to}.")])
    elif start is not None and end is not None:
        parts = gemini.parts(compaction.first("compacted_content", "compactedContent"))
        about.compacts = (start, end) if parts else None
        # ADK gives its model the summary as the model's own words.
        turn = Turn("summary", parts, steps=(Turn("assistant", parts),))
    else:
        turn = _said(event, role)
    turn.adk = about
    return turn
