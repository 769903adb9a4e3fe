"""The conversation among Claude's entries, found as Claude finds it.

One transcript holds a tree: each entry names its parent, and the conversation is the chain from the newest
message up to an entry with none. That leaves out subagents, what a user went back on, and what a compaction
summarised. Three things are not on that chain, and belong to the conversation:

- Parallel calls and their results, since each result hangs on its own call.
- Messages that a compaction preserved. Its boundary lists them, and they are linked in after its anchor.
- Whatever precedes an entry that has been erased or is hidden. The chain goes on at the next older entry.

Entries are read only as far as the walk has come, so a caller that stops early does not pay for the rest.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain, count

from cellq_core.json.values import Value
from cellq_core.transcript.turn import Call, Link, Result, Turn

Numbered = tuple[int, Turn]


def on_its_branch(newest_first: Iterable[Numbered]) -> Iterator[Numbered]:
    """The conversation backwards. Turns that are no entries of Claude's keep their places."""
    turns = iter(newest_first)
    for numbered in turns:
        if numbered[1].link:
            yield from _Tree(chain([numbered], turns)).walk()
            return
        yield numbered


class _Tree:
    """The entries that have been read. An entry's *place* counts from the newest, which has 0."""

    def __init__(self, newest_first: Iterator[Numbered]) -> None:
        self._unread = newest_first
        self._links: list[Link] = []
        self._places: dict[str, int] = {}
        # The turns that the walk has not given yet: entries by their places, and others with the next place.
        self._left: dict[int, Numbered] = {}
        self._others: deque[tuple[int, Numbered]] = deque()
        # Places by the id of their reply, and by that of the call that they answer.
        self._replies: defaultdict[str | None, list[int]] = defaultdict(list)
        self._results: dict[str | None, int] = {}
        self._answered: set[str | None] = set()
        # Compactions still to be applied, and what the others changed: the parents that preserved entries
        # got, and for each anchor the last of those, which takes over the anchor's children.
        self._compactions: deque[Value] = deque()
        self._parents: dict[str | None, str | None] = {}
        self._tails: dict[str | None, str | None] = {}

    def walk(self) -> Iterator[Numbered]:
        place, seen = self._leaf(), set[str | None]()
        is_side_chain = place is not None and self._links[place].is_side_chain
        while place is not None and place in self._left:
            link, numbered = self._links[place], self._left.pop(place)
            while self._others and self._others[0][0] <= place:
                yield self._others.popleft()[1]
            if link.is_side_chain == is_side_chain and not (link.repeats and link.repeats in seen):
                yield from self._parallel_to(numbered[1], place)
                self._answered.update(result.id for result in numbered[1].of(Result))
                yield numbered
            seen.add(link.id)
            place = self._parent(place)
            if (link.compaction and link.parent_id is None) or (link.is_summary and not self._parents):
                return
        yield from (numbered for _, numbered in self._others)
        yield from (numbered for numbered in self._unread if not numbered[1].link)

    def _read(self) -> bool:
        """Read one more entry, if there is one. Of those with one id, the newest counts."""
        for numbered in self._unread:
            place, turn = len(self._links), numbered[1]
            if not (link := turn.link):
                self._others.append((place, numbered))
            elif link.id is None or self._places.setdefault(link.id, place) == place:
                self._links.append(link)
                self._left[place] = numbered
                if turn.reply:
                    self._replies[turn.reply].append(place)
                for result in turn.of(Result):
                    self._results.setdefault(result.id, place)
                if link.compaction:
                    self._compactions.append(link.compaction)
                return True
        return False

    def _from(self, first: int) -> Iterator[int]:
        for place in count(first):
            if place == len(self._links) and not self._read():
                return
            if place in self._left:
                yield place

    def _find(self, entry_id: str | None) -> int | None:
        while entry_id is not None and entry_id not in self._places and self._read():
            pass
        return None if entry_id is None else self._places.get(entry_id)

    def _leaf(self) -> int | None:
        """The newest message. It is a subagent's only in a transcript that has no others."""
        subagents = None
        for place in self._from(0):
            if self._left[place][1].role != "other":
                if not self._links[place].is_side_chain:
                    return self._after_preserved(place)
                subagents = place if subagents is None else subagents
        return None if subagents is None else self._after_preserved(subagents)

    def _after_preserved(self, place: int) -> int | None:
        """The entry, or if it is an anchor the last one that is linked in after it."""
        link = self._links[place]
        if link.is_summary:
            self._find(link.parent_id)
        self._apply_compactions()
        return self._find(self._tails[link.id]) if link.id in self._tails else place

    def _parent(self, place: int) -> int | None:
        link = self._links[place]
        self._apply_compactions()
        if link.id in self._parents:
            return self._find(self._parents[link.id])
        if (parent := self._find(link.parent_id)) is not None:
            return self._after_preserved(parent)
        if link.parent_id is None and not link.is_linear:
            return None
        older = (
            each for each in self._from(place + 1) if self._links[each].is_side_chain == link.is_side_chain
        )
        return next(older, None)

    def _apply_compactions(self) -> None:
        """The newest comes first, and its word stands. One whose entries are not there preserves nothing."""
        while self._compactions:
            about = self._compactions.popleft()
            kept = about.first("preservedMessages", "preservedSegment")
            # A list links each of its entries to the one before. A segment is a chain already.
            linked = [each.text for each in kept["uuids"].elements or [kept["headUuid"]]]
            linked = [each for each in linked if self._find(each) is not None]
            anchor = kept["anchorUuid"].text
            if anchor and linked and self._find(tail := kept["tailUuid"].text or linked[-1]) is not None:
                self._tails.setdefault(anchor, tail)
                for parent, child in zip([anchor, *linked], linked, strict=False):
                    self._parents.setdefault(child, parent)

    def _parallel_to(self, turn: Turn, place: int) -> Iterator[Numbered]:
        """The newer entries of this one's reply that are off the chain, and the results of all its calls."""
        newer = (each for each in self._replies.get(turn.reply, ()) if each < place and each in self._left)
        siblings = [self._left.pop(each) for each in newer]
        calls = [call.id for each in (turn, *(sibling for _, sibling in siblings)) for call in each.of(Call)]
        found = {
            self._results[each] for each in calls if each in self._results and each not in self._answered
        }
        yield from (self._left.pop(each) for each in sorted(found) if each in self._left)
        yield from siblings
