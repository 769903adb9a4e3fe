"""LangChain's messages: those of OpenAI's chat with a few more fields and blocks, often inside a wrapper."""

from cellq_core.json.values import NOTHING, Value
from cellq_core.transcript import content
from cellq_core.transcript.content import Reader, id_in
from cellq_core.transcript.dialects import bedrock
from cellq_core.transcript.turn import Part, Reasoning, Result, Text

TYPES = {"human", "ai", "system", "tool", "function", "chat"}
TYPES |= {f"{name}MessageChunk" for name in ("Human", "AI", "System", "Tool", "Function", "Chat")}


def unwrapped(payload: Value) -> Value:
    """The message inside what `dumpd` or `messages_to_dict` gives."""
    inner = payload["kwargs"] if "lc" in payload else payload["data"] if "type" in payload else NOTHING
    return inner if "content" in inner else payload


def _plain_text(part: Value) -> list[Part] | None:
    return content.media(part) if (text := part["text"].text) is None else [Text(text)]


def _server_result(part: Value) -> list[Part] | None:
    failed = part["status"].text == "error"
    return [Result(id_in(part, "tool_call_id"), None, content.data(part["output"]), failed)]


def _bedrock_reasoning(part: Value) -> list[Part] | None:
    thought = part["reasoning_content"]
    return [bedrock.reasoning(thought, thought["redacted_content"])] if thought.is_object else None


BLOCKS: dict[str, Reader] = {
    **dict.fromkeys(("invalid_tool_call", "tool_call_chunk", "server_tool_call"), content.tool_use),
    "server_tool_result": _server_result,
    "non_standard": lambda part: content.block(part["value"]) or bedrock.block(part["value"]),
    "reasoning_content": _bedrock_reasoning,
    "media": content.media,
    "text-plain": _plain_text,
    # OpenAI ran these tools itself, and the block is all there is of them.
    **dict.fromkeys(
        ("web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"),
        lambda part: [*content.data(part)],
    ),
}


def check_signatures(parts: list[Part], about: Value) -> None:
    """Every provider's signature has the same place, so `response_metadata` must say whose it is."""
    names = [about[name] for name in ("model_provider", "model_name", "model")]
    if content.is_claude(*names):
        for part in parts:
            if isinstance(part, Reasoning) and not part.signature:
                part.signature = (part.source["extras"]["signature"] or part.source["signature"]).text or None
    elif any(names):
        content.unsign(parts)
