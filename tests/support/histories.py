"""One conversation in every dialect: how each spells a prompt, a reply and its calls' results."""

import json
from base64 import urlsafe_b64encode
from itertools import count
from typing import NamedTuple

from tests.support import blocks
from tests.support.blocks import PNG

_URL = f"data:image/png;base64,{PNG}"
_numbers = count()


class Use(NamedTuple):
    id: str
    name: str
    args: dict
    output: str
    failed: bool


class Thought(NamedTuple):
    text: str
    signature: str

    @property
    def block(self):
        return blocks.thinking(self.signature) | {"thinking": self.text}


class Dialect:
    """Each method gives events, as types and payloads. `thoughts` and `texts` have one member or none."""

    keeps_signatures = True
    # Whether the results are stored inside the reply.
    holds_results = False

    def prompt(self, text):
        return [("user_message", blocks.user(text, self.image))]


class Own(Dialect):
    image = blocks.image()

    def reply(self, thoughts, texts, uses):
        said = [("agent_message", {"content": [*(t.block for t in thoughts), *map(blocks.text, texts)]})]
        return said + [("tool_call", {"call_id": u.id, "tool": u.name, "args": u.args}) for u in uses]

    def results(self, uses):
        return [("tool_result", {"call_id": u.id, "ok": not u.failed, "output": u.output}) for u in uses]


class LiteLLM(Dialect):
    image = blocks.image_url(_URL)

    def reply(self, thoughts, texts, uses):
        functions = ({"name": u.name, "arguments": json.dumps(u.args)} for u in uses)
        calls = [
            {"id": u.id, "type": "function", "function": f} for u, f in zip(uses, functions, strict=True)
        ]
        message = {"role": "assistant", "content": "".join(texts) or None, "tool_calls": calls or None}
        return [("agent_message", message | {"thinking_blocks": [each.block for each in thoughts]})]

    def results(self, uses):
        return [("tool_result", blocks.tool(u.id, u.output)) for u in uses]


def _blocks(thoughts, texts, uses):
    calls = (blocks.use(u.id, u.name, input=u.args) for u in uses)
    return [*(each.block for each in thoughts), *map(blocks.text, texts), *calls]


class Anthropic(Dialect):
    image = blocks.image() | {"cache_control": blocks.MARK}

    def reply(self, thoughts, texts, uses):
        searched = f"srvtoolu_{next(_numbers)}"
        said = _blocks(thoughts, texts, uses)
        said[len(thoughts) : len(thoughts)] = blocks.server_use(searched), blocks.server_result(searched)
        return [("agent_message", blocks.assistant(*said))]

    def results(self, uses):
        return [
            ("user_message", blocks.user(*(blocks.result(u.id, u.output, is_error=u.failed) for u in uses)))
        ]


class Claude(Anthropic):
    """The caller links the entries."""

    def _entries(self, events):
        return [(f"entry.{each['role']}", {"type": each["role"], "message": each}) for _, each in events]

    def prompt(self, text):
        return self._entries(super().prompt(text))

    def reply(self, *said):
        about = {"id": f"msg_{next(_numbers)}", "type": "message"}
        return self._entries((None, blocks.assistant(block) | about) for block in _blocks(*said))

    def results(self, uses):
        return [entry for use in uses for entry in self._entries(Anthropic.results(self, [use]))]


class LangChain(Dialect):
    def prompt(self, text):
        image = {"type": "image", "base64": PNG, "mime_type": "image/png"}
        return [("user_message", {"type": "human", "content": [blocks.text(text), image]})]

    def reply(self, thoughts, texts, uses):
        content = [block | {"index": index} for index, block in enumerate(_blocks(thoughts, texts, uses))]
        calls = [{"type": "tool_call", "id": u.id, "name": u.name, "args": u.args} for u in uses]
        about = {"model_provider": "anthropic"}
        return [
            (
                "agent_message",
                {"type": "ai", "content": content, "tool_calls": calls, "response_metadata": about},
            )
        ]

    def results(self, uses):
        said = (
            {"tool_call_id": u.id, "content": u.output, "status": "error" if u.failed else "success"}
            for u in uses
        )
        return [("tool_result", {"type": "tool"} | each) for each in said]


class OpenAIAgents(Dialect):
    image = {"type": "input_image", "image_url": _URL}

    def reply(self, thoughts, texts, uses):
        about = ({"model": "anthropic/claude", "thinking_blocks": [each.block]} for each in thoughts)
        said = ({"role": "assistant", "content": [{"type": "output_text", "text": text}]} for text in texts)
        calls = ({"call_id": u.id, "name": u.name, "arguments": json.dumps(u.args)} for u in uses)
        return [
            *(
                ("item.reasoning", {"type": "reasoning", "summary": [], "provider_data": each})
                for each in about
            ),
            *(("agent_message", {"type": "message"} | each) for each in said),
            *(("item.function_call", {"type": "function_call"} | each) for each in calls),
        ]

    def results(self, uses):
        kind = "function_call_output"
        return [(f"item.{kind}", {"type": kind, "call_id": u.id, "output": u.output}) for u in uses]


class PydanticAI(Dialect):
    def prompt(self, text):
        content = [text, {"kind": "binary", "media_type": "image/png", "data": PNG}]
        return [
            ("user_message", {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": content}]})
        ]

    def reply(self, thoughts, texts, uses):
        parts = [
            *({"part_kind": "thinking", "content": t.text, "signature": t.signature} for t in thoughts),
            *({"part_kind": "text", "content": text} for text in texts),
            *(
                {"part_kind": "tool-call", "tool_call_id": u.id, "tool_name": u.name, "args": u.args}
                for u in uses
            ),
        ]
        return [("agent_message", {"kind": "response", "provider_name": "anthropic", "parts": parts})]

    def results(self, uses):
        kinds = "tool-return", "retry-prompt"
        parts = [
            {"part_kind": kinds[u.failed], "tool_call_id": u.id, "tool_name": u.name, "content": u.output}
            for u in uses
        ]
        return [("tool_result", {"kind": "request", "parts": parts})]


class Gemini(Dialect):
    keeps_signatures = False

    def _event(self, event_type, role, parts):
        return [(event_type, {"role": role, "parts": parts})]

    def prompt(self, text):
        return self._event(
            "user_message", "user", [{"text": text}, {"inlineData": {"mimeType": "image/png", "data": PNG}}]
        )

    def reply(self, thoughts, texts, uses):
        signed = [(t.text, urlsafe_b64encode(t.signature.encode()).decode()) for t in thoughts]
        parts = [
            *({"text": text, "thought": True, "thought_signature": signature} for text, signature in signed),
            *({"text": text} for text in texts),
            *({"function_call": {"id": u.id, "name": u.name, "args": u.args}} for u in uses),
        ]
        return self._event("agent_message", "model", parts)

    def results(self, uses):
        given = (
            {"id": u.id, "name": u.name, "response": {"error" if u.failed else "result": u.output}}
            for u in uses
        )
        return self._event("tool_result", "user", [{"function_response": each} for each in given])


class Adk(Gemini):
    keeps_signatures = True

    def _event(self, event_type, role, parts):
        about = {
            "invocation_id": "run",
            "author": role,
            "timestamp": next(_numbers),
            "model_version": "claude",
        }
        return [(event_type, about | {"content": {"role": role, "parts": parts}})]


class Bedrock(Dialect):
    def prompt(self, text):
        return [
            (
                "user_message",
                blocks.user({"text": text}, {"image": {"format": "png", "source": {"bytes": PNG}}}),
            )
        ]

    def reply(self, thoughts, texts, uses):
        content = [
            *({"reasoningContent": {"reasoningText": each._asdict()}} for each in thoughts),
            *({"text": text} for text in texts),
            *({"toolUse": {"toolUseId": u.id, "name": u.name, "input": u.args}} for u in uses),
        ]
        return [("agent_message", blocks.assistant(*content))]

    def results(self, uses):
        given = (
            {"toolUseId": u.id, "content": [{"text": u.output}], "status": "error" if u.failed else "success"}
            for u in uses
        )
        return [("user_message", blocks.user(*({"toolResult": each} for each in given)))]


def _reasoning(thoughts, field):
    return [
        {"type": "reasoning", "text": t.text, field: {"anthropic": {"signature": t.signature}}}
        for t in thoughts
    ]


class AiSdk(Dialect):
    image = {"type": "file", "mediaType": "image/png", "data": PNG}

    def reply(self, thoughts, texts, uses):
        calls = ({"type": "tool-call", "toolCallId": u.id, "toolName": u.name, "input": u.args} for u in uses)
        content = *_reasoning(thoughts, "providerOptions"), *map(blocks.text, texts), *calls
        return [("agent_message", blocks.assistant(*content))]

    def results(self, uses):
        content = [
            {"type": "tool-result", "toolCallId": u.id, "toolName": u.name}
            | {"output": {"type": "error-text" if u.failed else "text", "value": u.output}}
            for u in uses
        ]
        return [("tool_result", {"role": "tool", "content": content})]


class AiSdkUi(Dialect):
    holds_results = True

    def prompt(self, text):
        parts = [blocks.text(text), {"type": "file", "mediaType": "image/png", "url": _URL}]
        return [("user_message", {"role": "user", "parts": parts})]

    def reply(self, thoughts, texts, uses):
        tools = (
            {"type": f"tool-{u.name}", "toolCallId": u.id, "input": u.args}
            | (
                {"state": "output-error", "errorText": u.output}
                if u.failed
                else {"state": "output-available", "output": u.output}
            )
            for u in uses
        )
        parts = [
            {"type": "step-start"},
            *_reasoning(thoughts, "providerMetadata"),
            *map(blocks.text, texts),
            *tools,
        ]
        return [("agent_message", {"role": "assistant", "parts": parts})]


DIALECTS = {
    each.__name__: each()
    for each in (
        Own,
        LiteLLM,
        Anthropic,
        Claude,
        LangChain,
        OpenAIAgents,
        PydanticAI,
        Gemini,
        Adk,
        Bedrock,
        AiSdk,
        AiSdkUi,
    )
}
