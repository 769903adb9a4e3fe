"""Random sessions as Claude Code writes them, and what Claude's SDK finds in them.

The SDK for Python walks the tree. It leaves two steps to the CLI, which `_as_loaded` takes by the rules in
the declarations of the SDK for TypeScript: it links in what a compaction kept, and reads a queued prompt.
"""

import random
import uuid

from claude_agent_sdk import InMemorySessionStore, get_session_messages_from_store, project_key_for_directory

SESSION = str(uuid.UUID(int=1))


class _Writer:
    def __init__(self, seed):
        self.random, self.entries, self.head = random.Random(seed), [], None
        # The messages that the CLI has in memory.
        self.live = []

    def word(self):
        return f"w{len(self.entries)}"

    def write(self, kind, **fields):
        number = len(self.entries)
        entry = {
            "parentUuid": self.head,
            "isSidechain": False,
            "type": kind,
            "uuid": str(uuid.UUID(int=1000 + number)),
            "sessionId": SESSION,
            "timestamp": f"2026-01-01T10:{number // 60:02}:{number % 60:02}.000Z",
        } | fields
        self.entries.append(entry)
        self.live.append(entry)
        self.head = entry["uuid"]
        return entry

    def say(self, role, content, reply=None, **fields):
        message = {"role": role, "content": content} | ({"id": reply} if reply else {})
        return self.write(role, message=message, **fields)

    def answer(self, use):
        block = {"type": "tool_result", "tool_use_id": use["message"]["content"][0]["id"]}
        self.say("user", [block | {"content": self.word()}], parentUuid=use["uuid"])

    def reply(self, calls):
        reply, waiting, at_once = f"msg_{self.word()}", [], self.random.random() < 0.7
        self.say("assistant", [{"type": "text", "text": self.word()}], reply)
        for _ in range(calls):
            use = {"type": "tool_use", "id": f"toolu_{self.word()}", "name": "Read", "input": {}}
            waiting.append(self.say("assistant", [use], reply))
            if not at_once:
                self.answer(waiting.pop())
        for use in self.random.sample(waiting, len(waiting)):
            self.answer(use)

    def turn(self):
        self.say("user", self.word())
        for _ in range(self.random.randrange(3)):
            self.reply(self.random.randint(1, 3))
            if self.random.random() < 0.3:
                prompt = self.random.choice([self.word(), [{"type": "text", "text": self.word()}]])
                self.write("attachment", attachment={"type": "queued_command", "prompt": prompt})
            if self.random.random() < 0.3:
                self.write("attachment", attachment={"type": "todo_reminder", "content": []})
        self.reply(0)
        if self.random.random() < 0.3:
            self.write("system", subtype="turn_duration")
            self.entries.append({"type": "last-prompt", "lastPrompt": "?", "sessionId": SESSION})

    def prompts(self):
        return [
            index
            for index, entry in enumerate(self.live)
            if entry["type"] == "user"
            and isinstance(entry["message"]["content"], str)
            and "isCompactSummary" not in entry
        ]

    def rewind(self):
        del self.live[self.random.choice(self.prompts()) :]
        self.head = self.live[-1]["uuid"] if self.live else None
        self.turn()

    def subagent(self):
        head, live, self.head = self.head, list(self.live), None
        self.say("user", self.word(), isSidechain=True)
        self.say("assistant", [{"type": "text", "text": self.word()}], self.word(), isSidechain=True)
        self.head, self.live = head, live

    def compact(self):
        prompts, keeps = self.prompts(), self.random.choice(["nothing", "the end", "the start"])
        cut = self.random.choice(prompts)
        kept = {"nothing": [], "the end": self.live[cut:], "the start": self.live[prompts[0] : cut]}[keeps]
        about = {"trigger": "auto"}
        boundary = self.write(
            "system",
            subtype="compact_boundary",
            parentUuid=None,
            logicalParentUuid=self.head,
            compactMetadata=about,
        )
        summary = self.say("user", self.word(), isCompactSummary=True)
        if kept:
            anchor, ids = (summary if keeps == "the end" else boundary)["uuid"], [e["uuid"] for e in kept]
            about["preservedSegment"] = {"headUuid": ids[0], "anchorUuid": anchor, "tailUuid": ids[-1]}
            if self.random.random() < 0.5:
                about["preservedMessages"] = {"anchorUuid": anchor, "uuids": ids}
        self.live = [boundary, summary, *kept] if keeps == "the end" else [boundary, *kept, summary]
        self.turn()


def session(seed):
    writer = _Writer(seed)
    writer.turn()
    steps = [writer.turn, writer.turn, writer.rewind, writer.subagent, writer.compact]
    for step in writer.random.choices(steps, k=writer.random.randint(1, 6)):
        step()
    return writer.entries


def _as_loaded(entries):
    by_id = {entry["uuid"]: dict(entry) for entry in entries if "uuid" in entry}
    for entry in by_id.values():
        about = entry.get("compactMetadata", {})
        if segment := about.get("preservedSegment"):
            for other in by_id.values():
                if other["parentUuid"] == segment["anchorUuid"]:
                    other["parentUuid"] = segment["tailUuid"]
            ids = about.get("preservedMessages", {"uuids": [segment["headUuid"]]})["uuids"]
            for parent, child in zip([segment["anchorUuid"], *ids], ids, strict=False):
                by_id[child]["parentUuid"] = parent
        if prompt := entry.get("attachment", {}).get("prompt"):
            entry.update(type="user", message={"role": "user", "content": prompt})
    return list(by_id.values())


def _blocks(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def facts(messages):
    """Of Anthropic's messages: each text with its speaker, and each answered call with its result."""
    blocks = [(message["role"], block) for message in messages for block in _blocks(message["content"])]
    results = {block["tool_use_id"]: block["content"] for _, block in blocks if "tool_use_id" in block}
    return [
        (role, block["text"]) if block["type"] == "text" else (block["id"], results[block["id"]])
        for role, block in blocks
        if block["type"] == "text" or block.get("id") in results
    ]


async def read_by_the_sdk(entries):
    store = InMemorySessionStore()
    await store.append(
        {"project_key": project_key_for_directory(), "session_id": SESSION}, _as_loaded(entries)
    )
    return facts(each.message for each in await get_session_messages_from_store(store, SESSION))
