"""What a memory adds to the tables that find it: its owner's counts, its words and its tags."""

from collections import Counter

import msgspec

from cellq_worker.cell.handlers.memory import words
from cellq_worker.cell.handlers.memory.layout import COLUMNS, COUNT_BITS, LENGTH_BITS, MemoryRow
from cellq_worker.cell.state import CellState


def owner_of(cell: CellState, caller_id: str | None) -> int | None:
    owner: int | None = cell.run("SELECT owner FROM main.owners WHERE caller_id IS ?", (caller_id,)).get
    return owner


def _entries(number: int, row: MemoryRow) -> tuple[str, int]:
    """The entry of each word, as JSON, and the memory's length."""
    found = words.of_memory(row.content, row.occurred_at)
    length = min(len(found), 2**LENGTH_BITS - 1)
    entries = {
        word: (number << COUNT_BITS | min(count, 2**COUNT_BITS - 1)) << LENGTH_BITS | length
        for word, count in (dict.fromkeys(words.hidden_in(row.content), 1) | Counter(found)).items()
    }
    return msgspec.json.encode(entries).decode(), length


def add(cell: CellState, number: int, row: MemoryRow) -> int:
    """Returns the memory's owner."""
    entries, length = _entries(number, row)
    if (owner := owner_of(cell, row.caller_id)) is None:
        owner = cell.run(
            "INSERT INTO main.owners VALUES (NULL, ?, 0, 0) RETURNING owner", (row.caller_id,)
        ).get
    cell.run(
        "UPDATE main.owners SET memories = memories + 1, words = words + ? WHERE owner = ?", (length, owner)
    )
    cell.run("INSERT INTO main.words SELECT ?, key, value FROM json_each(?)", (owner, entries))
    for tag in msgspec.json.decode(row.tags):
        cell.run("INSERT OR IGNORE INTO main.tags VALUES (?, ?, ?)", (owner, tag, number))
    return int(owner)


def add_hidden_words(cell: CellState) -> None:
    """For a table of words that was made before colours and escapes were undone. Its other entries hold."""
    for number, owner, *fields in cell.db.execute(f"SELECT number, owner, {COLUMNS} FROM main.memories"):
        if words.hidden_in((row := MemoryRow(*fields)).content):
            entries, _ = _entries(number, row)
            cell.run(
                "INSERT OR IGNORE INTO main.words SELECT ?, key, value FROM json_each(?)", (owner, entries)
            )


def remove(cell: CellState, number: int, row: MemoryRow) -> None:
    (entries, length), owner = _entries(number, row), owner_of(cell, row.caller_id)
    cell.run(
        "DELETE FROM main.words WHERE (owner, word, entry) IN (SELECT ?, key, value FROM json_each(?))",
        (owner, entries),
    )
    if cell.db.changes() < entries.count(":"):
        # A later Unicode folds some letter differently, and no word of an erased text may stay.
        shift = COUNT_BITS + LENGTH_BITS
        cell.run(f"DELETE FROM main.words WHERE owner = ? AND entry >> {shift} = ?", (owner, number))
    for tag in msgspec.json.decode(row.tags):
        cell.run("DELETE FROM main.tags WHERE owner = ? AND tag = ? AND number = ?", (owner, tag, number))
    cell.run(
        "UPDATE main.owners SET memories = memories - 1, words = words - ? WHERE owner = ?", (length, owner)
    )
    cell.run("DELETE FROM main.owners WHERE owner = ? AND owner AND NOT memories", (owner,))
