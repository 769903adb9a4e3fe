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
_JSON_VALUE = 64


class Costly(Exception):
    """The command is too much for a quick try. Nothing has changed."""


def of_json(text: bytes) -> int:
    """The price of taking JSON apart."""
    return len(text) + _JSON_VALUE * text.count(b",")
