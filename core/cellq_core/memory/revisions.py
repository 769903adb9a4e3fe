"""What a three-way merge makes of one memory.

Its base is the latest revision that both sides have in their past. A side has changed the memory if its
fingerprint differs from the base's, and it is a conflict only if both have, and differently.
"""

from typing import Literal, NamedTuple

# The fingerprint of a deletion. One that has been forgotten is None.
DELETED = b""


class Revision(NamedTuple):
    parent: int | None
    other_parent: int | None
    fingerprint: bytes | None


class Past(NamedTuple):
    """A memory on one branch, by its revisions' stamps. It has no head if the branch has never had it."""

    head: int | None
    revisions: dict[int, Revision]

    @property
    def fingerprint(self) -> bytes:
        return DELETED if self.head is None else self.revisions[self.head].fingerprint or DELETED


class Verdict(NamedTuple):
    theirs: bytes
    ours: bytes
    # Whether the source has seen all that the target did to it.
    follows: bool
    winner: Literal["source", "target"] | None


def _base(source: dict[int, Revision], target: dict[int, Revision]) -> bytes | None:
    """The base's fingerprint. None if it is forgotten, or if merges that crossed left bases that disagree."""
    common = source.keys() & target.keys()
    latest = common - {parent for stamp in common for parent in source[stamp][:2]}
    marks = {
        target[stamp].fingerprint if source[stamp].fingerprint is None else source[stamp].fingerprint
        for stamp in latest
    }
    return marks.pop() if len(marks) == 1 else None


def judge(source: Past, target: Past) -> Verdict:
    theirs, ours = source.fingerprint, target.fingerprint
    follows = target.head is None or target.head in source.revisions
    base = ours if follows else _base(source.revisions, target.revisions)
    if source.head is None or source.head in target.revisions or theirs in (ours, base):
        return Verdict(theirs, ours, follows, "target")
    return Verdict(theirs, ours, follows, "source" if ours == base else None)
