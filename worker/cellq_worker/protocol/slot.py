"""The states of a cell on its worker, and what each allows.

A cell's commands are *answered* in order, each once: by its file if that is open and level, or else by its
outline. The file may therefore lag. When it is next needed it is given the same commands, and their results
are dropped. Recovering from any failure is the same thing: close the file, which drops what was not
committed, and catch up again. A command that keeps failing *parks* the cell, and is never skipped.

Two small machines say where the file is and how the work stands. The positions say the rest:

    covered <= committed <= stored <= answered <= the last command in the ledger
"""

from enum import Enum, auto


class File(Enum):
    AWAY = auto()  # There is no local file.
    CLOSED = auto()
    PRIVATE = auto()  # Open, and no other connection may be.
    SHARED = auto()  # Open, and Litestream, runners and readers may open it too.


class Work(Enum):
    LEVEL = auto()  # Every command is answered, and the next may be at once.
    BEHIND = auto()  # The slot's own task is catching up.
    RETRYING = auto()  # It has failed once. Reads still wait.
    PARKED = auto()  # It keeps failing. Reads are refused.


class Event(Enum):
    FETCHED = auto()
    OPENED = auto()
    OPENED_SHARED = auto()
    CLOSED = auto()
    DISCARDED = auto()
    WOKEN = auto()
    CAUGHT_UP = auto()
    FAILED = auto()
    RETRIED = auto()


class Step(Enum):
    """What to do next for a cell."""

    NOTHING = auto()
    WAIT = auto()
    OPEN = auto()
    USE_FILE = auto()
    USE_OUTLINE = auto()


# An event that a state does not list is a bug.
FILE_CHANGES = {
    File.AWAY: {Event.FETCHED: File.CLOSED, Event.DISCARDED: File.AWAY},
    File.CLOSED: {Event.OPENED: File.PRIVATE, Event.OPENED_SHARED: File.SHARED, Event.DISCARDED: File.AWAY},
    File.PRIVATE: {Event.CLOSED: File.CLOSED},
    File.SHARED: {Event.CLOSED: File.CLOSED},
}
WORK_CHANGES = {
    Work.LEVEL: {Event.WOKEN: Work.BEHIND, Event.FAILED: Work.RETRYING},
    Work.BEHIND: {Event.WOKEN: Work.BEHIND, Event.CAUGHT_UP: Work.LEVEL, Event.FAILED: Work.RETRYING},
    Work.RETRYING: {Event.WOKEN: Work.RETRYING, Event.CAUGHT_UP: Work.LEVEL, Event.FAILED: Work.PARKED},
    Work.PARKED: {
        Event.WOKEN: Work.PARKED,
        Event.CAUGHT_UP: Work.LEVEL,
        Event.FAILED: Work.PARKED,
        Event.RETRIED: Work.RETRYING,
    },
}

_NO_OUTLINE = -1


class SlotState:
    __slots__ = (
        *("file", "work", "is_open", "borrowers", "failures", "failed_at"),
        *("covered", "committed", "stored", "answered", "outlined", "noted", "_too_much", "_floor"),
    )

    def __init__(self, covered: int, answered: int, has_outline: bool) -> None:
        """The catalog says how far the cell's replica goes, and how far the last owner answered."""
        self.file, self.work, self.is_open = File.AWAY, Work.LEVEL, False
        # How many others have the file, or are about to.
        self.borrowers = 0
        # The failures in a row, and the command that the last was about, if any.
        self.failures = self.failed_at = 0
        self.covered = self.committed = self.stored = covered
        self.answered = max(covered, answered)
        self.outlined = self.answered if has_outline else _NO_OUTLINE
        # The last outline that the catalog was given.
        self.noted = self.answered
        # The last command that the outline could not answer.
        self._too_much = 0
        self._floor = 0

    @property
    def file_is_level(self) -> bool:
        return self.is_open and self.stored == self.answered

    def on_command(self, position: int) -> Step:
        """What to do at once with a command that has just been read."""
        if position <= self.answered:
            return Step.NOTHING
        if self.work is not Work.LEVEL:
            return Step.WAIT
        if self.is_open and self.stored == self.answered:
            return Step.USE_FILE
        return Step.USE_OUTLINE if self.outlined == self.answered else Step.WAIT

    def next_step(self, last: int, wants_file: bool) -> Step:
        """The next step in catching up with `last`. After a failure, only the file shows that all is well."""
        if self.work is Work.BEHIND and not wants_file:
            if last <= self.answered:
                return Step.NOTHING
            if not self.file_is_level and self._too_much <= self.outlined == self.answered:
                return Step.USE_OUTLINE
        if not self.is_open:
            return Step.OPEN
        return Step.USE_FILE if self.stored < max(last, self.answered) else Step.NOTHING

    def file_took(self, position: int) -> bool:
        """Returns whether the result is news, and not that of a command which was answered before."""
        self.stored = position
        if is_news := position > self.answered:
            self.answered = position
        return is_news

    def outline_took(self, position: int) -> None:
        self.answered = self.outlined = position

    def outline_refused(self, position: int) -> None:
        self._too_much = position

    def outline_read(self) -> None:
        """The outline has been taken from the level file."""
        self.outlined = self.stored

    def commit(self) -> None:
        self.committed = self.stored

    def replicated(self, position: int, last: int) -> int:
        """A sync that began at `position` has ended. Returns the lowest outline that may stand beside it.

        Commits went on meanwhile, so the replica may hold any command up to `last`. If Redis loses those, an
        earlier outline would give their sequences out again, and the file would then disagree.
        """
        self.covered, self._floor = position, max(position, last)
        return self._floor

    @property
    def may_store_outline(self) -> bool:
        return self.outlined >= self._floor and self.outlined > min(self.covered, self.noted)

    def note(self, position: int) -> bool:
        """The catalog is offered an outline. Returns whether it has had no later one."""
        self.noted = max(self.noted, position)
        return self.noted == position

    def unnote(self) -> None:
        """The catalog could not store the outline."""
        self.noted = _NO_OUTLINE

    def fetched(self, position: int) -> None:
        self._move_file(Event.FETCHED)
        self.committed = self.stored = position

    def opened(self, position: int, shared: bool) -> None:
        self._move_file(Event.OPENED_SHARED if shared else Event.OPENED)
        self.committed = self.stored = position
        self.answered = max(self.answered, position)

    def closed(self) -> None:
        self._move_file(Event.CLOSED)
        self.stored = self.committed

    def discarded(self) -> None:
        self._move_file(Event.DISCARDED)
        self.committed = self.stored = self.covered

    def start_over(self, covered: int) -> None:
        """An operator has given something up, so all that the file lacks must be answered afresh."""
        self.covered, self._floor = covered, 0
        if self.file is File.AWAY:
            self.committed = self.stored = covered
        self.answered, self.outlined, self.noted = self.stored, _NO_OUTLINE, _NO_OUTLINE

    def lend(self) -> None:
        self.borrowers += 1

    def take_back(self) -> None:
        self.borrowers -= 1

    def woken(self) -> None:
        self._move_work(Event.WOKEN)

    def caught_up(self) -> None:
        self._move_work(Event.CAUGHT_UP)
        self.failures = self.failed_at = 0

    def blame(self, position: int) -> None:
        self.failed_at = position

    def failed(self) -> None:
        self._move_work(Event.FAILED)
        self.failures += 1

    def retried(self) -> None:
        if self.work is Work.PARKED:
            self._move_work(Event.RETRIED)
            self.failures = 0

    def _move_file(self, event: Event) -> None:
        self.file = FILE_CHANGES[self.file][event]
        self.is_open = self.file in (File.PRIVATE, File.SHARED)

    def _move_work(self, event: Event) -> None:
        self.work = WORK_CHANGES[self.work][event]
