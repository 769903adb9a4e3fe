"""What both APIs need of ids, names, media and text."""

import re
import sys
from zlib import crc32

from cellq_core.transcript.turn import Attachment

PDF = "application/pdf"
IMAGE_TYPES = "image/jpeg", "image/png", "image/gif", "image/webp"

_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")
_BASE64 = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
_STANDARD_ALPHABET = bytes.maketrans(b"-_", b"+/")
# How each kind of file starts, in base64. Audio and video may start as a WebP does.
_IMAGE_STARTS = dict(zip(("/9j/", "iVBORw", "R0lGOD", "UklGR"), IMAGE_TYPES, strict=True))
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


def plain_name(name: str) -> str:
    return _NOT_IN_A_NAME.sub("_", name)


def unique(name: str, used: dict[str, int], most_characters: int = sys.maxsize) -> str:
    """The name, or if it is too long or used already, one like it."""
    made, tries = name, used.get(name, 1)
    while made in used or len(made) > most_characters:
        tries += 1
        made = f"{name}_{tries}"
        if len(made) > most_characters:
            made = f"{name[: most_characters - 9]}_{crc32(made.encode(errors='replace')):08x}"
    used[name] = tries
    used.setdefault(made, 1)
    return made


def inline(part: Attachment) -> tuple[str, str] | None:
    """The media type, and the data in strict base64. An image's first bytes decide its type."""
    raw = (part.data or "").encode(errors="replace").translate(_STANDARD_ALPHABET, b" \r\n").rstrip(b"=")
    if len(raw) % 4 == 1 or raw.translate(None, _BASE64):
        return None
    data = raw.decode() + "=" * (-len(raw) % 4)
    starts = _IMAGE_STARTS.items() if part.kind == "image" else ()
    media_type = next((kind for start, kind in starts if data.startswith(start)), part.media_type)
    return (media_type, data) if media_type and data else None


def whole_characters(source: bytes) -> bytes:
    """JSON with U+FFFD for each lone surrogate, as text that was cut in the middle of an emoji has."""
    if rb"\ud" not in source and rb"\uD" not in source:
        return source
    return _ESCAPES.sub(lambda found: found[1] or rb"\ufffd", source)
