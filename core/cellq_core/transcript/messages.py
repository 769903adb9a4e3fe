"""One message, in any dialect. Each is recognised by the fields that it has. The caller knows the role."""

from itertools import groupby

from cellq_core.json.values import Value
from cellq_core.transcript.dialects import adk, chat, chatgpt, gemini, pydantic_ai, sharegpt, vercel
from cellq_core.transcript.turn import Result, Role, Turn

# A message with none of these can only be in the dialect `chat`.
_TELLING_FIELDS = frozenset(("parts", "author", "from"))


def _in_its_dialect(message: Value, role: Role) -> Turn:
    if _TELLING_FIELDS.isdisjoint(message.members):
        return chat.read(message, role)
    if adk.is_event(message):
        return adk.read(message, role)
    if pydantic_ai.is_message(message):
        return pydantic_ai.read(message, role)
    if vercel.is_ui_message(message) and not message["tool_calls"]:
        return vercel.read_ui_message(message, role)
    if "parts" in message and not message["content"] and not message["tool_calls"]:
        return Turn(role, gemini.parts(message))
    if "author" in message and "content_type" in message["content"]:
        return chatgpt.read(message, role)
    if "from" in message and "value" in message:
        return sharegpt.read(message, role)
    return chat.read(message, role)


def _steps(reply: Turn) -> tuple[Turn, ...]:
    """A reply that holds the results of its own calls is several messages."""
    groups = groupby(reply.parts, key=lambda part: isinstance(part, Result))
    return tuple(
        Turn("tool", list(parts)) if are_results else Turn("assistant", list(parts), reply.name)
        for are_results, parts in groups
    )


def read_message(message: Value, role: Role) -> Turn:
    turn = _in_its_dialect(message, role)
    if turn.of(Result):
        if turn.role == "assistant":
            turn.steps = _steps(turn)
        elif turn.role in ("user", "tool"):
            # Anthropic, Bedrock and Gemini put results in the user's mouth.
            turn.role = "user" if turn.content else "tool"
    elif turn.role == "tool" and turn.parts:
        turn.parts = [Result(None, None, turn.content)]
    return turn
