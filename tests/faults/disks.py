"""A worker's disk that can fill up: a small tmpfs where the tests may mount one, else a file size limit."""

import errno
import os
import resource
import subprocess
import threading
from contextlib import contextmanager, suppress

from tests.support.programs import descendants


@contextmanager
def small_disk(folder):
    command = ["mount", "-t", "tmpfs", "-o", "size=256m,mode=700", "tmpfs", folder]
    mounted = subprocess.run(command, capture_output=True).returncode == 0
    try:
        yield
    finally:
        if mounted:
            subprocess.run(["umount", "--lazy", folder], check=True)


def full_disk(worker):
    return _filled(worker.disk) if os.path.ismount(worker.disk) else _limited(worker.process.pid)


@contextmanager
def _filled(folder):
    ballast, done = folder / "ballast", threading.Event()

    def keep_full():
        # Whatever the worker frees is taken too.
        with ballast.open("ab", buffering=0) as file:
            while not done.is_set():
                try:
                    file.write(bytes(2**20))
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    done.wait(0.01)

    filler = threading.Thread(target=keep_full)
    filler.start()
    try:
        yield
    finally:
        done.set()
        filler.join()
        ballast.unlink()


@contextmanager
def _limited(pid):
    usual = resource.prlimit(pid, resource.RLIMIT_FSIZE)

    def set_limit(limits):
        for member in (pid, *descendants(pid)):
            with suppress(ProcessLookupError):
                resource.prlimit(member, resource.RLIMIT_FSIZE, limits)

    set_limit((1, usual[1]))
    try:
        yield
    finally:
        set_limit(usual)
