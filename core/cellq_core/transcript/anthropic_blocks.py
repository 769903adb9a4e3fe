"""A part of a turn as one of Anthropic's content blocks.

That API refuses a field that it does not know, so a block keeps only those that the API has for its type.
"""

import re
from base64 import b64decode
from typing import NamedTuple

from msgspec import Struct

from cellq_core.errors import Refused
from cellq_core.json import jsontext
from cellq_core.json.values import NOTHING, Value, array, fields, string
from cellq_core.transcript import repairs
from cellq_core.transcript.cache_marks import mark_of
from cellq_core.transcript.turn import Attachment, Call, Content, Native, Reasoning, Result, Text, Turn

THINKING, SERVER_USES = "thinking", ("server_tool_use", "mcp_tool_use")

_TOOL_NAME_CHARACTERS = 128
_IMAGE_BYTES = 10 * 2**20
_SERVER_TOOLS = (
    *("advisor", "web_search", "web_fetch", "tool_search_tool_regex", "tool_search_tool_bm25"),
    *("code_execution", "bash_code_execution", "text_editor_code_execution"),
)
_SERVER_ID = re.compile(r"srvtoolu_\w{1,55}", re.ASCII)
_MCP_ID = re.compile(r"[\w-]{1,64}", re.ASCII)
# The bytes that a JSON value of each kind can start with.
_STRING, _OBJECT, _LIST, _BOOLEAN, _NULL, _COUNT = b'"', b"{", b"[", b"tf", b"n", b"0123456789"
_ANY = _STRING + _OBJECT + _LIST + _BOOLEAN + _NULL + _COUNT


class Block(Struct, gc=False):
    kind: str
    source: bytes
    # For a text and no more: its JSON string, which can stand for a list of this block alone.
    plain: bytes | None = None
    is_left_out: bool = False


class _Shape(NamedTuple):
    # Where it may stand: in a message of the `user` or the `assistant`, or in a `result`.
    places: tuple[str, ...]
    required: dict[str, bytes]
    optional: dict[str, bytes] = {}
    takes_a_mark: bool = True


_GIVEN, _ANSWERED = ("user", "result"), ("assistant",)
_USE = {"id": _STRING, "name": _STRING, "input": _OBJECT}
_RESULT = {"tool_use_id": _STRING, "content": _OBJECT}
_SHAPES = {
    "image": _Shape(_GIVEN, {"source": _OBJECT}, {"transformations": _OBJECT + _NULL}),
    "document": _Shape(
        _GIVEN,
        {"source": _OBJECT},
        {"citations": _OBJECT + _NULL, "context": _STRING + _NULL, "title": _STRING + _NULL},
    ),
    "search_result": _Shape(
        _GIVEN, {"source": _STRING, "title": _STRING, "content": _LIST}, {"citations": _OBJECT}
    ),
    "container_upload": _Shape(("user",), {"file_id": _STRING}),
    "tool_reference": _Shape(("result",), {"tool_name": _STRING}),
    "browser_state": _Shape(("result",), {"tabs": _LIST}, {"state_changes": _LIST + _NULL}),
    "compaction": _Shape(
        ("user", "assistant"),
        {},
        dict.fromkeys(("content", "encrypted_content", "signature"), _STRING + _NULL)
        | {"tool_changes": _LIST + _NULL},
    ),
    "fallback": _Shape(_ANSWERED, {"from": _OBJECT, "to": _OBJECT}, {"trigger": _OBJECT + _NULL}, False),
    "mcp_tool_listing": _Shape(_ANSWERED, {"mcp_server_name": _STRING, "tools": _LIST}, {}, False),
    "server_tool_use": _Shape(_ANSWERED, _USE, {"caller": _OBJECT}),
    "mcp_tool_use": _Shape(_ANSWERED, _USE | {"server_name": _STRING}),
    "mcp_tool_result": _Shape(
        _ANSWERED, {"tool_use_id": _STRING}, {"content": _STRING + _LIST, "is_error": _BOOLEAN}
    ),
    "web_search_tool_result": _Shape(_ANSWERED, _RESULT | {"content": _OBJECT + _LIST}, {"caller": _OBJECT}),
    "web_fetch_tool_result": _Shape(_ANSWERED, _RESULT, {"caller": _OBJECT}),
    **{
        f"{tool}_tool_result": _Shape(_ANSWERED, _RESULT)
        for tool in (
            "advisor",
            "tool_search",
            "code_execution",
            "bash_code_execution",
            "text_editor_code_execution",
        )
    },
}
_TITLE = {"cited_text": _STRING, "title": _STRING + _NULL}
_IN_A_DOCUMENT = {"cited_text": _STRING, "document_index": _COUNT, "document_title": _STRING + _NULL}
_BLOCKS = {"start_block_index": _COUNT, "end_block_index": _COUNT}
_CITATIONS = {
    "char_location": _IN_A_DOCUMENT | {"start_char_index": _COUNT, "end_char_index": _COUNT},
    "page_location": _IN_A_DOCUMENT | {"start_page_number": _COUNT, "end_page_number": _COUNT},
    "content_block_location": _IN_A_DOCUMENT | _BLOCKS,
    "search_result_location": _TITLE | _BLOCKS | {"search_result_index": _COUNT, "source": _STRING},
    "web_search_result_location": _TITLE | {"encrypted_index": _STRING, "url": _STRING},
}


def _shaped(
    value: Value, required: dict[str, bytes], optional: dict[str, bytes] | None = None
) -> bytes | None:
    """The object with only its `type` and these fields. None if it lacks one that is required."""
    known = {"type": _STRING} | required | (optional or {})
    members = {name: value[name].source for name in value.members if name in known}
    kept = {name: source for name, source in members.items() if source[:1] in known[name]}
    if required.keys() - kept.keys():
        return None
    return value.source if len(kept) == len(value.members) else fields(**kept)


def _as_stored(stored: Value, place: str) -> bytes | None:
    shape = _SHAPES.get(kind := stored["type"].text or "")
    if shape is None or place not in shape.places:
        return None
    if kind == "server_tool_use" and stored["name"].text not in _SERVER_TOOLS:
        return None
    pattern = _SERVER_ID if kind == "server_tool_use" else _MCP_ID
    if kind in SERVER_USES and not pattern.fullmatch(stored["id"].as_text()):
        return None
    has_mark = shape.takes_a_mark and (mark_of(stored) or not stored["cache_control"])
    return _shaped(stored, shape.required, shape.optional | ({"cache_control": _ANY} if has_mark else {}))


def _source(part: Content, stored: Value) -> tuple[str, bytes] | None:
    """The type of block for an image or a document, and its `source`."""
    kind, given = stored["type"].as_text(), stored["source"]
    spelled = given["type"].text
    if spelled == "file" and (file_id := given["file_id"].text):
        return kind, fields(type=spelled, file_id=file_id)
    if (kind, spelled) == ("document", "content") and (made := _shaped(given, {"content": _STRING + _LIST})):
        return kind, made
    if (kind, spelled) == ("document", "text") and isinstance(part, Text):
        return kind, fields(type="text", media_type="text/plain", data=part.text)
    if not isinstance(part, Attachment):
        return None
    media_type, data = repairs.inline(part) or (part.media_type, None)
    if data and media_type == "text/plain" and (text := b64decode(data).decode(errors="replace")).strip():
        return "document", fields(type="text", media_type=media_type, data=text)
    if data and media_type == repairs.PDF:
        return "document", fields(type="base64", media_type=media_type, data=data)
    if data and media_type in repairs.IMAGE_TYPES and len(data) <= _IMAGE_BYTES:
        return "image", fields(type="base64", media_type=media_type, data=data)
    kind = "document" if media_type == repairs.PDF or (kind, spelled) == ("document", "url") else part.kind
    if kind in ("image", "document") and part.url and part.url.startswith("https://"):
        return kind, fields(type="url", url=part.url)
    return None


def _media(part: Content, place: str) -> Block | None:
    as_stored = _as_stored(part.source, place) if part.source["type"].text in ("image", "document") else None
    stored = Value(as_stored) if as_stored else NOTHING
    if not (found := _source(part, stored)):
        return None
    kind, source = found
    if kind == stored["type"].text:
        return Block(kind, stored.patched(source=source))
    return Block(kind, fields(type=kind, source=source, cache_control=mark_of(part.source)))


def text(words: str, stored: Value = NOTHING, citations: bytes | None = None) -> Block:
    said = string(words)
    if (mark := mark_of(stored) if "cache_control" in stored else None) or citations:
        return Block("text", fields(type="text", text=said, citations=citations, cache_control=mark))
    return Block("text", b'{"type":"text","text":%b}' % said, said)


def content(part: Content, place: str, citable: dict[str, int]) -> Block:
    """`citable` says how many blocks of the types `document` and `search_result` a citation can mean."""
    stored = part.source
    if isinstance(part, Text) and not stored:
        return text(part.text)
    if isinstance(part, Native) and (source := _as_stored(stored, place)):
        kind = stored["type"].as_text()
        return Block(kind, source, is_left_out=kind == "compaction" and stored["content"].text == "")
    if (
        place in _GIVEN
        and (isinstance(part, Attachment) or "source" in stored)
        and (made := _media(part, place))
    ):
        return made
    listed = stored["citations"].elements if place == "assistant" else ()
    citations = list(filter(None, (_citation(each, citable) for each in listed)))
    return text(part.text, stored, array(citations) if citations else None)


def _citation(stored: Value, citable: dict[str, int]) -> bytes | None:
    for kind in ("document", "search_result"):
        index = stored[f"{kind}_index"].source
        if index and not (index.isdigit() and len(index) < 10 and int(index) < citable.get(kind, 0)):
            return None
    required = _CITATIONS.get(stored["type"].text or "")
    return _shaped(stored, required) if required else None


def thinking(part: Reasoning) -> Block | None:
    """Only Anthropic's own can go back, which it has signed."""
    if part.signature:
        return Block(THINKING, fields(type="thinking", thinking=part.text, signature=part.signature))
    return Block(THINKING, fields(type="redacted_thinking", data=part.redacted)) if part.redacted else None


def _input(arguments: str) -> bytes:
    source = arguments.strip().encode(errors="backslashreplace")
    try:
        jsontext.canonical(source or b"{}")
    except Refused:
        return fields(input=arguments)
    return source or b"{}" if source[:1] in b"{" else fields(input=source)


def _caller(stored: Value) -> bytes | None:
    if stored["type"].text == "direct":
        return _shaped(stored, {})
    return (
        _shaped(stored, {"tool_id": _STRING})
        if stored["type"].as_text().startswith("code_execution_")
        else None
    )


def call(part: Call, call_id: str) -> Block:
    stored = part.source
    source = fields(
        type="tool_use",
        id=call_id,
        name=repairs.plain_name(part.name)[:_TOOL_NAME_CHARACTERS],
        input=_input(part.arguments),
        caller=_caller(stored["caller"]) if "caller" in stored else None,
        toolset_name=stored["toolset_name"].text,
        cache_control=mark_of(stored) if "cache_control" in stored else None,
    )
    return Block("tool_use", source)


def listed(blocks: list[Block]) -> bytes:
    """A lone plain text is a string."""
    if len(blocks) == 1 and blocks[0].plain:
        return blocks[0].plain
    return array(block.source for block in blocks) if blocks else b'""'


def result(part: Result, call_id: str) -> tuple[Block, list[Block], list[Block]]:
    """The block, those in it, and those that the API refuses there, which can follow the results."""
    stored = part.source
    blocks = [content(each, "result", {}) for each in part.parts if each.text.strip()]
    kinds = {block.kind for block in blocks}
    alone = (
        "text" if part.failed else next((k for k in ("tool_reference", "search_result") if k in kinds), None)
    )
    inside = [block for block in blocks if alone in (None, block.kind)]
    outside = [
        block if block.kind == "text" or "user" in _SHAPES[block.kind].places else text(block.source.decode())
        for block in blocks
        if alone not in (None, block.kind)
    ]
    source = fields(
        type="tool_result",
        tool_use_id=call_id,
        content=listed(inside) if inside or not part.failed else "The tool failed.",
        is_error=b"true" if part.failed else None,
        toolset_name=stored["toolset_name"].text,
        cache_control=mark_of(stored) if "cache_control" in stored else None,
    )
    return Block("tool_result", source), inside, outside


def own(turn: Turn, kind: str) -> list[int]:
    """The indexes of the turn's parts that go back as blocks of this type."""
    return [
        index
        for index, part in enumerate(turn.parts)
        if isinstance(part, Native)
        and part.source["type"].text == kind
        and _as_stored(part.source, turn.role)
    ]


def compactions(turn: Turn) -> list[tuple[int, bool]]:
    """The index of each compaction block that has not failed, and whether it is signed."""
    found = ((index, turn.parts[index].source) for index in own(turn, "compaction"))
    return [(index, bool(block["signature"].text)) for index, block in found if block["content"].text]
