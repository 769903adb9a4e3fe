"""Anthropic's messages and blocks, and OpenAI's calls, in few words."""

PNG, JPEG, PDF = "iVBORw0KGgo=", "/9j/4AAQ", "JVBERi0x"
MARK, HOUR_MARK = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
FALLBACK = {"type": "fallback", "from": {"model": "first"}, "to": {"model": "second"}}
REFERENCE = {"type": "tool_reference", "tool_name": "weather"}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Tea is hot."}}
CITATION = {
    "type": "char_location",
    "cited_text": "Tea",
    "document_index": 0,
    "document_title": None,
    "start_char_index": 0,
    "end_char_index": 3,
}


def _message(role, content):
    if len(content) == 1 and isinstance(content[0], str):
        return {"role": role, "content": content[0]}
    return {"role": role, "content": [text(each) if isinstance(each, str) else each for each in content]}


def system(*content):
    return _message("system", content)


def user(*content):
    return _message("user", content)


def assistant(*content):
    return _message("assistant", content)


def text(words, **more):
    return {"type": "text", "text": words, **more}


def thinking(signature="signed"):
    return {"type": "thinking", "thinking": "Hm.", "signature": signature}


def use(call_id="c1", name="f", **more):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {}, **more}


def result(call_id="c1", content="ok", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def server_use(call_id="srvtoolu_1"):
    return {"type": "server_tool_use", "id": call_id, "name": "web_search", "input": {"query": "tea"}}


def server_result(call_id="srvtoolu_1"):
    return {"type": "web_search_tool_result", "tool_use_id": call_id, "content": []}


def image(data=PNG, media_type="image/png"):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def compaction(content="So far.", **more):
    return {"type": "compaction", "content": content, **more}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def calling(*call_ids, name="f"):
    calls = [
        {"id": each, "type": "function", "function": {"name": name, "arguments": "{}"}} for each in call_ids
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def tool(call_id, content="ok"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def answered(*call_ids, name="f"):
    return [calling(*call_ids, name=name), *map(tool, call_ids)]
