"""Gives a worker, and its children, the faults that no real command has: crashes, and work without end."""

import ctypes
import os
import resource
import time
from pathlib import Path

from cellq_worker.cell import CellFile, changes, records, trash

FOLDER = Path(os.environ["TRAPS"])


def crash():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hold(name):
    """Take for as long as the test keeps a file of this name."""
    if (FOLDER / name).exists():
        (FOLDER / f"{name}.reached").write_text(str(os.getpid()))
        deadline = time.monotonic() + 90
        while (FOLDER / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)


def before(owner, name, trap):
    real = getattr(owner, name)

    def trapped(*arguments):
        trap(*arguments)
        return real(*arguments)

    setattr(owner, name, trapped)


before(changes, "put", lambda cell, kind, key, value: key == "crash" and crash())
before(changes, "get", lambda cell, kind, key: key == "crash" and crash())
before(trash, "put", lambda cell, deleted_ms, cause: hold("delete"))
before(records, "links_in", lambda value: hold("collect"))
before(CellFile, "checkpoint", lambda file: file.outline().description.kind == "large" and hold("checkpoint"))
