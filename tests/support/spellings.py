"""One made-up conversation with parallel calls, as each product spells it."""

import json

RULES, QUESTION, THOUGHT = "Be brief.", "Is the lamp in stock, and what does it cost?", "Two lookups."
AHEAD, PRICE, STOCK, ANSWER = "Let me check.", "12 EUR", "3 left", "Three are left, at 12 EUR."
ARGS = {"item": "lamp"}
WRITTEN = json.dumps(ARGS, separators=(",", ":"))
TOOLS = {"c1": ("price", PRICE), "c2": ("stock", STOCK)}


def chat_call(call_id, name, arguments=WRITTEN):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


CHAT = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": AHEAD, "tool_calls": [chat_call(id, t[0]) for id, t in TOOLS.items()]},
    *({"role": "tool", "tool_call_id": id, "content": t[1]} for id, t in TOOLS.items()),
    {"role": "assistant", "content": ANSWER},
]

USES = [{"type": "tool_use", "id": id, "name": t[0], "input": ARGS} for id, t in TOOLS.items()]
RESULTS = [{"type": "tool_result", "tool_use_id": id, "content": t[1]} for id, t in TOOLS.items()]
ANTHROPIC = [
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": [{"type": "text", "text": AHEAD}, *USES]},
    {"role": "user", "content": RESULTS},
    {"role": "assistant", "content": ANSWER},
]


def _output(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": QUESTION}]},
    {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": THOUGHT}]},
    _output(AHEAD),
    *(
        {"type": "function_call", "call_id": id, "name": t[0], "arguments": json.dumps(ARGS)}
        for id, t in TOOLS.items()
    ),
    *({"type": "function_call_output", "call_id": id, "output": t[1]} for id, t in TOOLS.items()),
    _output(ANSWER),
]

CODEX = [
    {"timestamp": "t", "type": "session_meta", "payload": {"id": "codex-1", "cwd": "/shop"}},
    *({"timestamp": "t", "type": "response_item", "payload": item} for item in RESPONSES),
    {"timestamp": "t", "type": "event_msg", "payload": {"type": "agent_message", "message": ANSWER}},
]

GEMINI = [
    {"role": "user", "parts": [{"text": QUESTION}]},
    {
        "role": "model",
        "parts": [
            {"text": THOUGHT, "thought": True},
            {"text": AHEAD},
            *({"functionCall": {"name": name, "args": ARGS}} for name, _ in TOOLS.values()),
        ],
    },
    {
        "role": "user",
        "parts": [{"function_response": {"name": n, "response": out}} for n, out in TOOLS.values()],
    },
    {"role": "model", "parts": [{"text": ANSWER}]},
]

SHAREGPT = [
    {"from": "human", "value": QUESTION},
    {
        "from": "function_call",
        "value": json.dumps([{"name": n, "arguments": ARGS} for n, _ in TOOLS.values()]),
    },
    *({"from": "observation", "value": output} for _, output in TOOLS.values()),
    {"from": "gpt", "value": ANSWER},
]

LANGCHAIN = [
    {"type": "human", "data": {"content": QUESTION, "type": "human"}},
    {
        "type": "ai",
        "content": [{"type": "text", "text": AHEAD}, *USES],
        "tool_calls": [
            {"name": t[0], "args": ARGS, "id": id, "type": "tool_call"} for id, t in TOOLS.items()
        ],
    },
    *({"type": "tool", "content": t[1], "tool_call_id": id, "name": t[0]} for id, t in TOOLS.items()),
    {
        "lc": 1,
        "type": "constructor",
        "id": ["langchain", "schema", "AIMessage"],
        "kwargs": {"content": ANSWER},
    },
]


def claude_entries(*steps, session="claude-1"):
    """Each step is a role, the content, and for the agent the id of the reply that it is part of."""
    return [
        {
            "type": role,
            "uuid": f"u{n}",
            "parentUuid": f"u{n - 1}" if n else None,
            "sessionId": session,
            "message": {
                "role": role,
                "content": content,
                **({"id": reply[0], "type": "message"} if reply else {}),
            },
        }
        for n, (role, content, *reply) in enumerate(steps)
    ]


CLAUDE = claude_entries(
    ("user", QUESTION),
    ("assistant", [{"type": "text", "text": AHEAD}], "m1"),
    ("assistant", USES[:1], "m1"),
    ("user", RESULTS[:1]),
    ("assistant", USES[1:], "m1"),
    ("user", RESULTS[1:]),
    ("assistant", [{"type": "text", "text": ANSWER}], "m2"),
)


def _node(parent, children, role, content, **more):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    message = {
        "author": {"role": role, "name": more.pop("name", None)},
        "content": content,
        "recipient": "all",
    }
    return {"parent": parent, "children": children, "message": message | more}


CHATGPT = {
    "title": "Sums",
    "conversation_id": "gpt-1",
    "current_node": "answer",
    "mapping": {
        "root": {"parent": None, "children": ["hidden"], "message": None},
        "hidden": _node("root", ["asked"], "system", ""),
        "asked": _node("hidden", ["code", "again"], "user", "2 + 2?"),
        "again": _node("asked", [], "assistant", "Five."),
        "code": _node(
            "asked", ["out"], "assistant", {"content_type": "code", "text": "2+2"}, recipient="python"
        ),
        "out": _node(
            "code", ["answer"], "tool", {"content_type": "execution_output", "text": "4"}, name="python"
        ),
        "answer": _node("out", [], "assistant", "Four."),
    },
}


def said(messages):
    """A context without its ids: who said what, and each call with its arguments and its result."""
    results = {message.get("tool_call_id"): message["content"] for message in messages}
    return [
        (
            message["role"],
            message["content"],
            [
                (call["function"]["name"], json.loads(call["function"]["arguments"]), results[call["id"]])
                for call in message.get("tool_calls", [])
            ],
        )
        for message in messages
        if message["role"] != "tool"
    ]
