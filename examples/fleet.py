"""A fleet of agents that stream their tokens into cellq without waiting for it.

Start `cellq up`, then run `python examples/fleet.py`. Set CELLQ_URL to use another gateway, or a Redis.
"""

import asyncio
from collections.abc import AsyncIterator
from uuid import uuid4

from cellq import AsyncCell, AsyncClient

AGENTS = 20


async def generate(question: str) -> AsyncIterator[str]:
    """Stands in for a model's stream of tokens."""
    for word in f"I looked into {question!r} and found nothing to worry about.".split():
        await asyncio.sleep(0.005)
        yield f"{word} "


async def work(cell: AsyncCell, question: str) -> None:
    await cell.append("user_message", {"content": question})
    answer = ""
    async for token in generate(question):
        await cell.enqueue("token", {"text": token})
        answer += token
    # Only a flush says that enqueued events are durable.
    await cell.flush()
    await cell.append("agent_message", {"content": answer.strip()})
    await cell.close("success", summary=answer.strip())


async def watch(cell: AsyncCell) -> None:
    async with cell.stream(since=0) as events:
        async for event in events:
            if event.event_type == "token":
                print(event.payload["text"], end="", flush=True)
            elif event.event_type == "agent_message":
                print()
                return


async def main() -> None:
    fleet = f"fleet-{uuid4().hex[:8]}"
    async with AsyncClient() as client:
        cells = await asyncio.gather(*(client.create(f"{fleet}-{n}", caller_id=fleet) for n in range(AGENTS)))
        await asyncio.gather(watch(cells[0]), *(work(cell, f"ticket {n}") for n, cell in enumerate(cells)))
        done = await client.list_cells(caller_id=fleet, outcome="success")
    print(f"{len(done)} of {AGENTS} agents stored {sum(cell.event_sequence for cell in done)} events.")
    print(f"See them with: cellq ls --caller-id {fleet}")


if __name__ == "__main__":
    asyncio.run(main())
