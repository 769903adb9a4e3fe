"""The ids of agents, memories and branches, and the cells that hold them."""

import re
from hashlib import blake2b, sha256
from uuid import UUID

from cellq_core import limits
from cellq_core.identity import INTERNAL_PREFIX, check_label

TRUNK_NAME = "trunk"
TRUNK_ID = "00000000-0000-4000-8000-000000000000"

BRANCH_PREFIX = f"{INTERNAL_PREFIX}memory/"
TRUNK = BRANCH_PREFIX + TRUNK_ID
DIRECTORY = f"{INTERNAL_PREFIX}memory-directory"

# In a filter.
EVERY_CALLER = "*"
# The owner of a summary that format 1 stored, until its cell has said whose it is.
UNKNOWN_CALLER = "(unknown)"

_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[1-5][0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}", re.IGNORECASE)


def is_uuid(text: str) -> bool:
    """True for versions 1 to 5, which are all that Axonio's clients accept."""
    return _UUID.fullmatch(text) is not None


def agent_id(name: str) -> str:
    """The id that Axonio's clients make of an agent's name."""
    if is_uuid(check_label("agent", name, limits.ID_BYTES)):
        return name.lower()
    return str(UUID(bytes=sha256(name.encode()).digest()[:16], version=5))


def derived_id(source: str) -> str:
    """An id in the form of a random one, for where the same id must come out again."""
    return str(UUID(bytes=blake2b(source.encode(), digest_size=16).digest(), version=4))


def summary_id(cell_id: str) -> str:
    return derived_id(f"summary of {cell_id}")


def branch_cell(branch_id: str) -> str:
    return BRANCH_PREFIX + branch_id
