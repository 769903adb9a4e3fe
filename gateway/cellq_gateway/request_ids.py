"""The id that each answer carries in `X-Request-Id`, and each log line of its request too."""

import os
import re
from itertools import count

HEADER = b"x-request-id"

_FIT = re.compile(rb"[\w.:=+/-]{1,128}")
_PROCESS = os.urandom(6).hex().encode()
_serials = count(1)


def request_id(given: bytes | None = None) -> bytes:
    """The caller's or a proxy's, unless it could pass for anything but an id."""
    return given if given and _FIT.fullmatch(given) else b"%b-%x" % (_PROCESS, next(_serials))
