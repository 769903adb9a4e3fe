"""Fork a session to try two approaches, and carry the better one back.

Start `cellq up`, then run `python examples/two_approaches.py`.
"""

from itertools import combinations_with_replacement, count

from cellq import Cell, Client


def greedy(coins: list[int], amount: int) -> list[int]:
    change = []
    for coin in sorted(coins, reverse=True):
        number, amount = divmod(amount, coin)
        change += [coin] * number
    return change


def exhaustive(coins: list[int], amount: int) -> list[int]:
    handfuls = (handful for size in count() for handful in combinations_with_replacement(coins, size))
    return list(next(handful for handful in handfuls if sum(handful) == amount))


def attempt(session: Cell, checkpoint_id: str, approach: str) -> Cell:
    """The fork starts with the session's messages and KV, and nothing it does reaches the session."""
    fork = session.fork(checkpoint_id=checkpoint_id, name=approach)
    change = {"greedy": greedy, "exhaustive": exhaustive}[approach](**fork.get("problem"))
    fork.append("agent_message", {"content": f"The {approach} way gives {change}."})
    fork.set("coins_used", len(change))
    return fork


def main() -> None:
    with Client() as client:
        session = client.create(name="Making change")
        session.append("user_message", {"content": "Make 6 from the fewest coins of 1, 3 and 4."})
        session.set("problem", {"coins": [1, 3, 4], "amount": 6})
        start = session.checkpoint("before trying")

        forks = [attempt(session, start.id, approach) for approach in ("greedy", "exhaustive")]
        best = min(forks, key=lambda fork: fork.get("coins_used"))
        for fork in forks:
            answer = fork.messages()[-1].content
            fork.close("success" if fork is best else "failure", summary=answer)
            print(answer)

        for event in best.events(since=start.sequence):
            session.append(event.event_type, event.payload)
        print(f"Kept: {session.context()[-1]['content']}")
        print(f"See the attempts with: cellq ls --forked-from {session.id}")


if __name__ == "__main__":
    main()
