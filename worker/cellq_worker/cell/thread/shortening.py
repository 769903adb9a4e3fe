"""A message that is too large for an event, without its files' bytes and with only the start of a long text.

The thread's own piece keeps the whole message. Logged commands replay through this, so it never changes.
"""

import re
from typing import Any

from cellq_core.transcript.content import OMITTED_BYTES

# The longest text or file to keep, in characters. Each is tried in turn until the message fits.
LENGTHS = 2**20, 2**16, 2**10

_FILE_FIELDS = "base64", "file_data", "bytes"
_DATA_URL = re.compile(r"data:([^;,]{0,200})[^,]{0,200};base64,")


def shortened(value: Any, length: int) -> Any:
    if isinstance(value, list):
        return [shortened(each, length) for each in value]
    if isinstance(value, str) and len(value) > length:
        return f"{value[:length]}[{len(value) - length:,} more characters are not shown]"
    if not isinstance(value, dict):
        return value
    kept: dict[Any, Any] = {}
    for name, member in value.items():
        is_long = isinstance(member, str | bytes) and len(member) > length
        url = _DATA_URL.match(member) if is_long and isinstance(member, str) else None
        is_file = name in _FILE_FIELDS or (name == "data" and value.get("type") != "text")
        if is_long and name not in ("content", "text") and (is_file or url or isinstance(member, bytes)):
            kept[OMITTED_BYTES] = len(member)
            kept |= {"mime_type": url[1]} if url else {}
        else:
            kept[name] = shortened(member, length)
    return kept
