"""Gives each session that has ended to an eval, and goes on from where it stopped when it is run again."""

from pathlib import Path

from cellq import Client

CURSOR = Path("eval.cursor")


def score(context: list[dict[str, str]]) -> float:
    """Your eval goes here. A session can come twice, so store its score under its id."""
    return float(bool(context) and context[-1]["role"] == "assistant")


with Client() as client:
    for outcome, last in (("success", "agent_message"), ("failure", "user_message")):
        cell = client.create(kind="support")
        cell.append(last, {"content": "Goodbye"})
        cell.close(outcome)

    # A service would leave out `follow=False`, and wait for more.
    feed = client.feed(CURSOR.read_text() if CURSOR.exists() else None, follow=False, kind="support")
    for change in feed:
        if change.cell and change.cell.outcome != "open":
            scored = score(client.cell(change.cell_id).context())
            print(f"{change.cell_id} ended in {change.cell.outcome} and scores {scored}")
        CURSOR.write_text(feed.cursor)
