"""Checks a context against the SDKs' own types, and against the rules that their APIs add."""

import re
from collections.abc import Iterable
from functools import cache
from types import UnionType
from typing import Annotated, Literal, NotRequired, Required, Union, get_args, get_origin

from anthropic.types import MessageParam, TextBlockParam
from openai.types.chat import ChatCompletionMessageParam
from typing_extensions import get_type_hints, is_typeddict

_NAME = re.compile(r"[a-zA-Z0-9_-]+")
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


def assert_openai_accepts(messages, own_fields=False):
    owed = []
    for message in messages:
        # The API takes null for any field that may be left out.
        given = {name: value for name, value in message.items() if value is not None}
        assert conforms(given, ChatCompletionMessageParam, own_fields), message
        if message["role"] == "tool":
            owed.remove(message["tool_call_id"])
            continue
        assert not owed
        assert message["role"] == "assistant" or "tool_calls" not in given
        assert given.get("tool_calls") != []
        calls = given.get("tool_calls", [])
        assert all(_NAME.fullmatch(call[call["type"]]["name"]) for call in calls)
        owed = [call["id"] for call in calls]
        assert len(set(owed)) == len(owed)
        assert owed or message["content"]
    assert not owed


def assert_anthropic_accepts(request):
    assert request.keys() == {"system", "messages"}
    assert conforms(request["system"], str | Iterable[TextBlockParam])
    owed, used = [], set()
    for message in request["messages"]:
        assert conforms(message, MessageParam), message
        assert message["role"] in ("user", "assistant")
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        assert blocks
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        assert (
            sorted(results)
            == sorted(owed)
            == sorted(block.get("tool_use_id") for block in blocks[: len(owed)])
        )
        calls = [block for block in blocks if block["type"] == "tool_use"]
        owed = [call["id"] for call in calls]
        assert all(_NAME.fullmatch(call["id"]) and _NAME.fullmatch(call["name"]) for call in calls)
        assert len(used | set(owed)) == len(used) + len(owed)
        used |= set(owed)
    assert not owed
