"""Cutting a text into passages, each of which gets a vector.

A model reads only the start of a long text, and one vector for many topics is close to none of them. So a
text is cut, between sentences where it can be. Sizes are in bytes, because no token is shorter than one.
"""

import re

PASSAGE_BYTES = 400

# Each finds the last place of its kind in a window.
_BREAKS = re.compile(r".*(?:[.!?]\s|[\n\u3002\uff01\uff1f])", re.DOTALL), re.compile(r".*\s", re.DOTALL)


def split(text: str) -> list[str]:
    """At least one passage. Together they hold all of the text but some white space."""
    passages, start = [], 0
    while start < len(text):
        window = text[start : start + PASSAGE_BYTES].encode()[:PASSAGE_BYTES].decode(errors="ignore")
        if start + len(window) < len(text):
            found = (pattern.match(window) for pattern in _BREAKS)
            window = next((place[0] for place in found if place and place.end() > len(window) // 4), window)
        start += len(window)
        if window.strip():
            passages.append(window.strip())
    return passages or [""]
