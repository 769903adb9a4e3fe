"""The items of OpenAI's Responses API that are no messages, as its Agents SDKs and Codex store them."""

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.json.jsonstream import minify
from cellq_core.json.values import NOTHING, Value, fields
from cellq_core.transcript import content
from cellq_core.transcript.content import call, id_in
from cellq_core.transcript.turn import Part, Reasoning, Result, Text, Turn, Unread

# The items of one reply have no id in common.
RESPONSE = "Responses items"
# The types of the items that no other API has a place for.
WITHOUT_CONTENT = {
    *("compaction", "compaction_summary", "compaction_trigger", "context_compaction", "ghost_snapshot"),
    *("mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "additional_tools"),
}

_ITEM_OWN_FIELDS = {"type": None, "id": None, "call_id": None, "callId": None, "status": None}


def _arguments(item: Value) -> Value:
    if "arguments" in item:
        text = item["arguments"].as_text().encode(errors="backslashreplace")
        try:
            jsontext.canonical(text)
        except Refused:
            return item["arguments"]
        return Value(minify(text)) if text.lstrip().startswith(b"{") else item["arguments"]
    if "input" in item:
        return Value(fields(input=item["input"].source))
    return Value(item.patched(**_ITEM_OWN_FIELDS))


def _reasoning(item: Value) -> list[Part]:
    """The Agents SDK keeps Claude's thinking whole, or in earlier versions as texts and their signatures."""
    about = item["provider_data"]
    if content.is_claude(about["model"]) or not about["model"]:
        if blocks := about["thinking_blocks"].elements:
            return content.each(blocks, content.block)
        thoughts, signatures = item["content"].elements, item["encrypted_content"].as_text().split("\n")
        is_converted = about["model"] or item["id"].text == "__fake_id__"
        if is_converted and all(signatures) and len(signatures) == len(thoughts):
            return [
                Reasoning(thought["text"].as_text(), signature=signature)
                for thought, signature in zip(thoughts, signatures, strict=True)
            ]
    return content.block(item) or []


def read(kind: str, item: Value) -> Turn:
    if "__enc__" in item:
        return Turn("note", [Text("This item is encrypted, so cellq cannot read it.")])
    if kind == "reasoning":
        return Turn("assistant", _reasoning(item), reply=RESPONSE)
    # The Agents SDK for JavaScript has its own spelling.
    if kind.endswith("_output") or (kind.endswith("_result") and "callId" in item):
        given = item.first("output", "tools")
        is_part = given["type"].text in content.BLOCKS
        parts = content.output(Value(b"[%b]" % given.source) if is_part else given)
        failed = item["status"].text in ("failed", "errored")
        return Turn("tool", [Result(id_in(item, "call_id", "callId", "id"), None, parts, failed)])
    if "call_id" in item or "callId" in item:
        name = item["name"] or Value(jsontext.dumps(kind.removesuffix("_call")))
        return Turn(
            "assistant",
            [call(NOTHING, id_in(item, "call_id", "callId"), name, _arguments(item))],
            reply=RESPONSE,
        )
    if kind == "image_generation_call" and item["result"].text:
        return Turn("assistant", [content.attachment("image", data=item["result"])], reply=RESPONSE)
    # In Codex, one agent writes to another.
    if kind == "agent_message" and item["content"]:
        return Turn("user", content.parts(item["content"]), item["author"].text)
    # The provider ran this tool itself, so the item is all there is of it.
    if kind.endswith("_call"):
        return Turn("assistant", [Unread(item)])
    return Turn("other", [Unread(item) if kind in WITHOUT_CONTENT else content.unknown(item, "an item")])
