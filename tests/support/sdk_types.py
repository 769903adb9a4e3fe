"""What Anthropic's and OpenAI's APIs refuse in a context: their SDKs' types, and the rules that they add.

The rules come from the SDKs' docstrings, the providers' docs, and public reports of their errors. Each has
a name, and a case in `test_provider_rules.py` that breaks it.
"""

import base64
import json
import re
from collections.abc import Iterable
from functools import cache
from hashlib import sha256
from itertools import pairwise, takewhile
from types import UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from anthropic.types.beta import BetaMessageParam, BetaTextBlockParam
from openai.types.chat import ChatCompletionMessageParam
from typing_extensions import get_type_hints, is_typeddict

THINKING = "thinking", "redacted_thinking"
_SERVER_USES = "server_tool_use", "mcp_tool_use"
_IMAGE_STARTS = {
    "image/png": b"\x89PNG",
    "image/jpeg": b"\xff\xd8\xff",
    "image/gif": b"GIF8",
    "image/webp": b"RIFF",
}
_hints = cache(lambda kind: get_type_hints(kind, include_extras=True))


def conforms(value, hint, own_fields=False):
    """The SDKs send their params unchecked, and pydantic would check their iterables only lazily."""
    origin, args = get_origin(hint), get_args(hint)
    if is_typeddict(hint):
        hints = _hints(hint)
        required = {name for name, each in hints.items() if get_origin(each) is Required}
        known = (
            isinstance(value, dict)
            and required <= value.keys()
            and (own_fields or value.keys() <= hints.keys())
        )
        return known and all(
            conforms(value[name], hints[name], own_fields) for name in value.keys() & hints.keys()
        )
    if origin in (Required, NotRequired, Annotated):
        return conforms(value, args[0], own_fields)
    if origin in (Union, UnionType):
        return any(conforms(value, each, own_fields) for each in args)
    if origin is Literal:
        return value in args
    if origin in (list, Iterable):
        return isinstance(value, list) and all(conforms(each, args[0], own_fields) for each in value)
    return isinstance(value, origin or hint)


def _is_name(text, most):
    return bool(re.fullmatch(f"[a-zA-Z0-9_-]{{1,{most}}}", text))


def _is_unicode(value):
    return not re.search("[\ud800-\udfff]", json.dumps(value, ensure_ascii=False))


def _decoded(data):
    try:
        return base64.b64decode(data, validate=True)
    except ValueError:
        return b""


def _in_data_url(url):
    """The media type and the bytes."""
    found = re.fullmatch("data:([^;,]*)[^,]*;base64,(.*)", url, re.DOTALL)
    return (found[1], _decoded(found[2])) if found else (None, b"")


def _openai_part(part):
    about = part.get(part["type"])
    if part["type"] == "image_url" and not about["url"].startswith(("http://", "https://")):
        media_type, data = _in_data_url(about["url"])
        yield "an image is on the web, or is a PNG, JPEG, GIF or WebP", media_type in _IMAGE_STARTS
        yield "data is base64", data
    if part["type"] == "input_audio":
        yield "data is base64", _decoded(about["data"])
    if part["type"] == "file" and not about.get("file_id"):
        media_type, data = _in_data_url(about.get("file_data", ""))
        yield "a file is a PDF with a name", media_type == "application/pdf" and about.get("filename")
        yield "data is base64", data


def _openai_rules(messages, own_fields):
    yield "no lone surrogate", _is_unicode(messages)
    # The API takes null for any field that may be left out.
    messages = [{name: value for name, value in each.items() if value is not None} for each in messages]
    if not all(conforms(each, ChatCompletionMessageParam, own_fields) for each in messages):
        yield "the SDK's types", False
        return
    owed = []
    for message in messages:
        if message["role"] == "tool":
            yield "a result answers a call of the message before it", message["tool_call_id"] in owed
            yield "content is not an empty list", message["content"] != []
            owed = [each for each in owed if each != message["tool_call_id"]]
            continue
        yield "a call's result follows it directly", not owed
        calls, content = message.get("tool_calls", []), message.get("content")
        owed = [call["id"] for call in calls]
        yield "only the assistant calls", message["role"] == "assistant" or "tool_calls" not in message
        yield "a message has 1 to 128 calls, if any", "tool_calls" not in message or 1 <= len(calls) <= 128
        yield "a tool's name", all(_is_name(call[call["type"]]["name"], 64) for call in calls)
        yield "an id has 1 to 40 characters", all(1 <= len(each) <= 40 for each in owed)
        yield "an id comes once in a message", len(set(owed)) == len(owed)
        yield "a speaker's name", re.fullmatch(r"[^\s<|\\/>]{1,64}", message.get("name", "none"))
        yield "a message has content or calls", content or calls
        yield "content is not an empty list", content != []
        for part in content if isinstance(content, list) else ():
            yield from _openai_part(part)
    yield "a call's result follows it directly", not owed


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _turns(request):
    """The API joins messages of one role that follow each other."""
    turns = []
    for message in request["messages"]:
        if not turns or turns[-1][0] != message["role"]:
            turns.append((message["role"], []))
        turns[-1][1].extend(blocks_of(message["content"]))
    return turns


def _nested(blocks):
    """Each block after those in it."""
    for block in blocks:
        inner = block["source"] if block["type"] == "document" else block
        if isinstance(inner.get("content"), list):
            yield from _nested(inner["content"])
        yield block


def _of(blocks, *kinds):
    return [block for block in blocks if block["type"] in kinds]


def _unmarked(value):
    if isinstance(value, dict):
        return {name: _unmarked(each) for name, each in value.items() if name != "cache_control"}
    return list(map(_unmarked, value)) if isinstance(value, list) else value


def _digest(value):
    return sha256(json.dumps(_unmarked(value), sort_keys=True).encode()).hexdigest()[:16]


def _said(request):
    return [(role, block) for role, blocks in _turns(request) for block in blocks]


def _binding(system, said):
    """A digest of what thinking is bound to, and one of the thinking before it, if any."""
    starts = [
        n for n, (_, block) in enumerate(said) if block["type"] == "compaction" and block.get("content")
    ]
    said = said[max(starts, default=0) :]
    thoughts = [block for _, block in said if block["type"] in THINKING]
    prefix = [blocks_of(system), [[role, block] for role, block in said if block["type"] not in THINKING]]
    return _digest(prefix), _digest(thoughts[-1]) if thoughts else ""


def signature(request, reply_so_far=()):
    """What Anthropic would sign the next thinking with. Any other signature is taken on trust."""
    said = _said(request) + [("assistant", block) for block in reply_so_far]
    return "bound:{}:{}".format(*_binding(request["system"], said))


def _thinking_rules(request):
    said = _said(request)
    for index, (_, block) in enumerate(said):
        if block["type"] not in THINKING:
            continue
        signed = block.get("signature", block.get("data"))
        yield "thinking is signed", signed
        if signed.startswith("bound:"):
            prefix, earlier = _binding(request["system"], said[:index])
            yield "what came before thinking is unchanged", signed.split(":")[1] == prefix
            yield "no thinking is missing between other thinking", earlier in ("", signed.split(":")[2])
    for message in request["messages"]:
        blocks = blocks_of(message["content"])
        yield "no message ends in thinking", not _of(blocks[-1:], *THINKING)
        fallbacks = [index for index, block in enumerate(blocks) if block["type"] == "fallback"]
        declined = blocks[: max(fallbacks, default=0)]
        yield "no thinking or call before a fallback", not _of(declined, "tool_use", *THINKING)


def _tool_rules(turns):
    owed, ids, running = [], [], set()
    for role, blocks in turns:
        results = [block["tool_use_id"] for block in _of(blocks, "tool_result")]
        leading = list(takewhile(lambda block: block["type"] == "tool_result", blocks))
        yield "each call has one result, in the next message", sorted(results) == sorted(owed)
        yield "results come first", len(leading) == len(results)
        if role == "user":
            yield "a server tool's use has its result", not running or leading == blocks
        for block in blocks:
            if caller := block.get("caller", {}).get("tool_id"):
                yield "a call's caller is there", caller in ids
            if block["type"] in ("tool_use", *_SERVER_USES):
                ids.append(block["id"])
                yield "an id's characters", _is_name(block["id"], 64)
                yield "a tool's name", block["type"] != "tool_use" or _is_name(block["name"], 128)
            if block["type"] in _SERVER_USES:
                running.add(block["id"])
                is_own = block["type"] != "server_tool_use" or block["id"].startswith("srvtoolu_")
                yield "a server tool's id is Anthropic's", is_own
            if block["type"].endswith("_tool_result"):
                yield "a server tool's result has its use", block["tool_use_id"] in running
                running.discard(block["tool_use_id"])
        owed = [block["id"] for block in _of(blocks, "tool_use")]
    yield "each call has one result, in the next message", not owed
    yield "an id comes once in a request", len(set(ids)) == len(ids)


def _block_rules(block):
    if block["type"] == "text":
        yield "no text is blank", block["text"].strip()
    if block["type"] == "tool_result":
        inner = blocks_of(block.get("content") or [])
        kinds = {each["type"] for each in inner}
        if block.get("is_error"):
            yield "a failed result says something", any(each.get("text", "?").strip() for each in inner)
            yield "a failed result is only text", kinds <= {"text"}
        alone = kinds & {"tool_reference", "search_result"}
        yield "tool references and search results stand alone", not alone or len(kinds) == 1
    source = block["source"] if block["type"] in ("image", "document") else {"type": None}
    if source["type"] == "url":
        yield "a URL is https", source["url"].startswith("https://")
    if source["type"] == "base64":
        yield "data is base64", (data := _decoded(source["data"]))
        seen = [media_type for media_type, start in _IMAGE_STARTS.items() if data.startswith(start)]
        yield "an image is of its media type", seen in ([], [source["media_type"]])
        yield "an image has at most 10 MiB", block["type"] != "image" or len(source["data"]) <= 10 * 2**20


def _anthropic_rules(request):
    yield "no lone surrogate", _is_unicode(request)
    is_typed = (
        request.keys() == {"system", "messages"}
        and conforms(request["system"], str | Iterable[BetaTextBlockParam])
        and all(conforms(message, BetaMessageParam) for message in request["messages"])
    )
    if not is_typed:
        yield "the SDK's types", False
        return
    # Only some models take a system message among the others. The first may be either's.
    yield "the roles are user and assistant", all(each["role"] != "system" for each in request["messages"])
    yield "no message is empty", all(each["content"] for each in request["messages"])
    turns, said = _turns(request), _said(request)
    for role, block in said:
        kind = block["type"]
        if kind in ("tool_use", "fallback", *THINKING, *_SERVER_USES) or kind.endswith("_tool_result"):
            yield "a block is in its role's message", role == "assistant"
        if kind in ("tool_result", "image", "document", "search_result", "container_upload"):
            yield "a block is in its role's message", role == "user"
    top = [block for _, block in said]
    # A last message of the assistant's is continued. With thinking that is refused, so the caller adds one.
    if said and said[-1][0] == "assistant" and not _of(top, *THINKING):
        text = top[-1].get("text", "")
        yield "the assistant's last words do not end in a space", text == text.rstrip()
    everything = list(_nested([*blocks_of(request["system"] or []), *top]))
    seen = []
    for block in everything:
        yield from _block_rules(block)
        for citation in (block.get("citations") or []) if block["type"] == "text" else ():
            for kind in ("document", "search_result"):
                yield "what is cited is there", citation.get(f"{kind}_index", -1) < seen.count(kind)
        seen.append(block["type"])
    marks = [block["cache_control"].get("ttl", "5m") for block in everything if block.get("cache_control")]
    yield "at most four cache marks", len(marks) <= 4
    yield "an hour's cache mark is before any shorter", ("5m", "1h") not in pairwise(marks)
    compactions = _of(top, "compaction")
    yield "a compaction is not empty", all(each.get("content") != "" for each in compactions)
    yield "one compaction at most", sum(bool(each.get("content")) for each in compactions) <= 1
    yield "a signed compaction is first", all(each is top[0] for each in compactions if each.get("signature"))
    yield from _tool_rules(turns)
    yield from _thinking_rules(request)


def openai_faults(messages, own_fields=False):
    """The rules that are broken. `own_fields` allows those of another provider with the same API."""
    return {rule for rule, holds in _openai_rules(messages, own_fields) if not holds}


def anthropic_faults(request):
    return {rule for rule, holds in _anthropic_rules(request) if not holds}


def assert_openai_accepts(messages, own_fields=False):
    assert not (faults := openai_faults(messages, own_fields)), (faults, messages)


def assert_anthropic_accepts(request):
    assert not (faults := anthropic_faults(request)), (faults, request)
