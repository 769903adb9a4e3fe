"""Claude Agent SDK sessions in cellq: stored, listed, forked and read back with the SDK's own functions.

Start `cellq up`, then run `python examples/claude_sessions.py`. It needs the `claude` extra. With
`ClaudeAgentOptions(session_store=store)` the SDK appends the entries itself; here two are made up, so that
no model is called.
"""

import asyncio
from typing import Any
from uuid import uuid4

import claude_agent_sdk as sdk

from cellq.adapters.claude import CellqSessionStore


def entry(role: str, text: str, parent: Any = None) -> Any:
    message = {"role": role, "content": text}
    return {"type": role, "uuid": str(uuid4()), "parentUuid": parent and parent["uuid"], "message": message}


async def main() -> None:
    store, session_id = CellqSessionStore(), str(uuid4())
    key: sdk.SessionKey = {"project_key": sdk.project_key_for_directory(), "session_id": session_id}
    question = entry("user", "Why does the build fail?")
    entries = [question, entry("assistant", "A test imports a module that was renamed.", question)]
    await store.append(key, entries)
    await store.append(key, entries)  # A retry adds nothing.

    fork = await sdk.fork_session_via_store(store, session_id, title="Another try")
    for session in await sdk.list_sessions_from_store(store):
        print(session.session_id, session.summary)
    messages = await sdk.get_session_messages_from_store(store, fork.session_id)
    print(f"The fork has {len(messages)} messages. Try: cellq tail {store.cell_id(key)}")


if __name__ == "__main__":
    asyncio.run(main())
