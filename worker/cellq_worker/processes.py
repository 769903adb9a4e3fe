"""Child processes: they do not outlive their parent, and tell it when they must not be started again."""

import ctypes
import signal
import sys

# The exit status of a worker whose bucket another cluster has taken over.
SUPERSEDED_STATUS = 3

# A runner's memory is for the command at hand, so it keeps no caches.
is_runner = False

_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    """Call in a child, for example as `preexec_fn`. It dies with the thread that started it. Linux only."""
    if sys.platform == "linux":
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
