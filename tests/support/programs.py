"""Finding and running the real programs that tests use."""

import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

from cellq_worker.processes import die_with_parent

ROOT = Path(__file__).parents[2]
CELLQ = str(Path(sys.executable).with_name("cellq"))

# A child dies with the thread that started it, so one thread that lasts starts them all.
_starter = ThreadPoolExecutor(1)
_ports = random.SystemRandom()
_given_ports = set()


def search_path():
    """This environment's programs, then those that `make` put in `.tools`, then PATH."""
    folders = [Path(CELLQ).parent, *sorted(ROOT.glob(".tools/*/bin")), *os.get_exec_path()]
    return os.pathsep.join(dict.fromkeys(map(str, folders)))


def find_program(*names):
    for name in names:
        if path := shutil.which(name, path=search_path()):
            return path
    raise AssertionError(f"{names[0]} is not on PATH or in .tools; `make test` installs it.")


def clean_env(**settings):
    """The environment for a child, with none of the developer's own cellq, AWS or tracing settings."""
    kept = {
        name: value for name, value in os.environ.items() if not name.startswith(("CELLQ_", "AWS_", "OTEL_"))
    }
    # Tests start hundreds of Python processes, which must not each compile what they import.
    kept.pop("PYTHONDONTWRITEBYTECODE", None)
    fixed = {"PATH": search_path(), "AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
    fixed |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    return kept | fixed | {name: str(value) for name, value in settings.items()}


def free_port(twin=0):
    """A port below the kernel's own range, so that no outgoing connection takes it during a restart.

    The port that is `twin` higher is free too.
    """
    while True:
        port = _ports.randrange(10_000, 32_000 - twin)
        # Tests run in several processes, and each draws from its own tenth of the ports.
        port += int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 10 - port % 10
        wanted = {port, port + twin}
        if not wanted & _given_ports:
            _given_ports.update(wanted)
            with suppress(OSError):
                for number in wanted:
                    socket.create_server(("127.0.0.1", number)).close()
                return port


def spawn(command, log, env=None, **options):
    """Start a process that appends its output to the file `log`, and dies if the tests do."""
    with open(log, "ab") as output:
        return _starter.submit(
            subprocess.Popen,
            [str(word) for word in command],
            env=env or clean_env(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=die_with_parent,
            **options,
        ).result()


def run_cellq(*args, env, timeout=120, **options):
    command = [CELLQ, *map(str, args)]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=timeout, **options)


def wait_until(condition, what, seconds=60, pause_seconds=0.05):
    """Return the first true value of `condition()`. `what` may be a function, to describe a failure."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"Waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(pause_seconds)
    return value


def paths_in(folder, pattern="**/*"):
    """`Path.glob` raises if a running program removes a folder meanwhile."""
    return [folder / name for name in glob(pattern, root_dir=folder, recursive=True, include_hidden=True)]


def _state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "X", 0
    return state, int(parent)


def is_running(pid):
    return _state_and_parent(pid)[0] not in "ZX"


def descendants(pid):
    """The ids of the processes under `pid`, parents first."""
    parents = {int(path.name): _state_and_parent(path.name)[1] for path in Path("/proc").glob("[0-9]*")}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]


@contextmanager
def paused(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
