"""A runner: takes one call after another from its worker, until the worker hangs up.

A call is a generator function with its arguments. The answer is what it yields, in pieces; an empty piece;
and then what it returned or raised.
"""

import resource
import signal
import sys
import traceback
from collections.abc import Generator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from cellq_worker import heap, processes

_PIECE_BYTES = 2**20
_BUSY_SECONDS = 1


def _send_pieces(worker: Connection, chunks: Generator[bytes, None, object]) -> object:
    while True:
        try:
            chunk = next(chunks)
        except StopIteration as end:
            return end.value
        for at in range(0, len(chunk), _PIECE_BYTES):
            worker.send_bytes(chunk, at, min(_PIECE_BYTES, len(chunk) - at))


def _answer(worker: Connection) -> None:
    work, arguments = worker.recv()
    try:
        outcome = _send_pieces(worker, work(*arguments))
    except Exception as error:
        # Dropping the frames frees what a call that ran out of memory was holding.
        traceback.clear_frames(error.__traceback__)
        error.add_note("".join(["In a runner:\n", *traceback.format_tb(error.__traceback__)]))
        outcome = error.with_traceback(None)
    worker.send_bytes(b"")
    worker.send(outcome)


def main(descriptor: int, memory_bytes: int) -> None:
    processes.die_with_parent()
    processes.is_runner = True
    heap.set_thresholds()
    # A service manager may signal all of a worker's processes, and a handover still needs this one.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    # Only Linux has these two. The second makes the runner the first to go when the machine is out of memory.
    with suppress(ValueError, OSError):
        resource.setrlimit(
            resource.RLIMIT_DATA, (min(memory_bytes, hard) if hard > 0 else memory_bytes, hard)
        )
        Path("/proc/self/oom_score_adj").write_text("1000")
    with Connection(descriptor) as worker, suppress(EOFError, ConnectionError):
        while True:
            _answer(worker)
            # Memory that has been given back is slow to get again.
            if not worker.poll(_BUSY_SECONDS):
                heap.trim()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
