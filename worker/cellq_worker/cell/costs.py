"""What a command may cost on the worker's loop, which also beats the heartbeat and serves every other cell.

A *quick* try has an allowance. Handlers pay from it as they go, before the work where they know its size, and
the one that overdraws it raises `Costly`. The try is then undone, and the command is run again in a runner,
with no allowance. So these prices decide only where a command runs, and never what it does.

The unit is one byte read or written, about 5 ns.
"""

ALLOWANCE = 4 * 2**20
# A longer command is not even decoded on the loop.
QUICK_MESSAGE_BYTES = 2**20

ROW_READ = 512
# A statement or two, from Python.
ROW_WRITTEN = 2048
# A byte that is split into words, or a byte of the file under a handler that does not pay as it goes.
BYTE_EXAMINED = 16
# A byte of a memory, whose words become rows.
BYTE_INDEXED = 256
# Compiling a query's pattern, for each of its chunks.
QUERY_CHUNK = 2**18
_JSON_VALUE = 64
_TURN, _TURN_PART = 2048, 2048


class Costly(Exception):
    """The command is too much for a quick try. Nothing has changed."""


def of_json(text: bytes) -> int:
    """The price of taking JSON apart."""
    return len(text) + _JSON_VALUE * text.count(b",")


def of_turn(payload: bytes) -> int:
    """The price of reading an event as a turn, and of writing that for a model."""
    return _TURN + 4 * len(payload) + _TURN_PART * payload.count(b"{") + of_json(payload)
