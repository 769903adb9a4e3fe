"""The values that steps write: ordinary ones, and the extremes of each type.

Each text holds a *word* that no other has. Whatever answer shows that word has given that text away.
"""

import re
from datetime import UTC, datetime
from itertools import count

from cellq_core import limits

# Both workspaces use the same names, so that any mix-up of the two shows.
CALLERS = "ada", "bob", "c/y %2F é😀", "d" * limits.ID_BYTES
SESSION_IDS = "s1", "s2", "s3", "S3", "s/../4", "s %FF?#é😀", "s" * limits.ID_BYTES
QUEUES = "work", "0_.:-", "q" * 128
KV_KEYS = "plan", "step", "a/b", "..", "\0", "é😀 %2F", "k" * limits.KV_KEY_BYTES
EVENT_TYPES = "user_message", "agent_message", "user_message", "agent_message", "note", "é😀" * 64
LABELS = "one", "two", "a/b?c=d&é😀", "l" * limits.ID_BYTES
RECORD_KEYS = b"r/1", b"r/2", b"r/\0", b"\0", b"s\xff", b"k" * 4096

# No run lasts so long, so none of these ever comes.
FAR_SECONDS = 10**6, 10**8, limits.TTL_SECONDS
FAR_TIMES = datetime(2100, 1, 1, tzinfo=UTC), datetime(9899, 12, 31, 23, 59, 59, 999_000, UTC)
PAST_TIMES = datetime(1970, 1, 1, tzinfo=UTC), datetime(2001, 2, 3, tzinfo=UTC)
LAST_TIME = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)

_ODD_TEXTS = "\0", "😀\U0010ffff", '\\u0041 "\\" \\n', "\r\n\t\u2028\x1b[0m", "<b>'; --%2F", "ﷺ 東京 \ufeff"
_NUMBERS = 0, -1, 1.0, -0.0, 2**63 - 1, -(2**63), 10**40, 5e-324, 1.7976931348623157e308
_EMPTIES = None, "", [], {}, False, {"": None}
_WORD = re.compile(rb"zq\d{7}")


def words_in(data):
    """The words in some bytes, or in the `repr` of anything else."""
    return {
        word.decode() for word in _WORD.findall(data if isinstance(data, bytes) else ascii(data).encode())
    }


def _nested(value, levels):
    for _ in range(levels):
        value = [value]
    return value


class Values:
    def __init__(self, random):
        self._random, self._numbers = random, count()

    def word(self):
        return f"zq{next(self._numbers):07}"

    def text(self, most_bytes=limits.TEXT_BYTES):
        word, draw = self.word(), self._random.random()
        if draw < 0.01:
            return f"{word} ".ljust(most_bytes, "~")
        if draw < 0.05:
            # Long enough for what stores long texts apart.
            return f"{word} {'and so on ' * (min(most_bytes, 3000) // 10 - 1)}"
        odd = self._random.choice(_ODD_TEXTS)
        return word if draw < 0.5 else f"{word} {odd}" if draw < 0.75 else f"{odd} {word}"

    def json(self):
        draw = self._random.random()
        if draw < 0.15:
            return self._random.choice(_EMPTIES + _NUMBERS)
        if draw < 0.17:
            return _nested(self.text(), 100)
        return self.text() if draw < 0.4 else self.object()

    def object(self):
        odd = self._random.choice((*_EMPTIES, *_NUMBERS, *_ODD_TEXTS, "\ud800 \udfff"))
        return {"z": self.text(), "a\0😀": odd}

    def binary(self):
        return self._random.choice([b"", b"\0\xff" + self.word().encode(), self.text().encode()])
