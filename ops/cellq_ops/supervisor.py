"""A child process that is started again when it dies, and never outlives this process."""

import logging
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cellq_worker.processes import die_with_parent

log = logging.getLogger(__name__)

# A child that keeps dying waits longer each time, up to this. One that lasts this long starts afresh.
_LONGEST_PAUSE_SECONDS = 5


@dataclass
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str]
    inherits: Sequence[int] = ()
    prepare: Callable[[], None] = lambda: None
    process: subprocess.Popen[bytes] | None = None
    _started_at: float = 0
    _due_at: float = 0
    _pause_seconds: float = 0

    def start(self) -> None:
        self.prepare()
        # In a session of its own, a child does not hear the terminal's Ctrl-C, and is stopped in its turn.
        self.process = subprocess.Popen(
            self.command,
            env=self.env,
            stdin=subprocess.DEVNULL,
            pass_fds=self.inherits,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        self._started_at = time.monotonic()

    @property
    def status(self) -> int | None:
        """The exit status, if it has just died. A signal gives a negative one."""
        return self.process.poll() if self.process else None

    def keep_running(self) -> bool:
        """Start the child if it is due. Returns whether it did."""
        now = time.monotonic()
        if self.status is not None:
            log.warning("restarting a child that ended", extra={"child": self.name, "status": self.status})
            if now - self._started_at > _LONGEST_PAUSE_SECONDS:
                self._pause_seconds = 0
            self.process, self._due_at = None, now + self._pause_seconds
            self._pause_seconds = min(2 * self._pause_seconds + 0.1, _LONGEST_PAUSE_SECONDS)
        if self.process or now < self._due_at:
            return False
        try:
            self.start()
        except OSError as error:
            log.error("cannot start a child", extra={"child": self.name, "reason": str(error)})
            self._due_at = now + _LONGEST_PAUSE_SECONDS
        return self.process is not None


def stop_together(children: Sequence[Child], seconds: float, hurry: Callable[[], bool]) -> None:
    """Ask the children to stop, and kill those that are left after `seconds` or once `hurry` says so."""
    running = {child.name: child.process for child in children if child.process}
    for process in running.values():
        process.terminate()
    deadline = time.monotonic() + seconds
    for name, process in running.items():
        while process.poll() is None and time.monotonic() < deadline and not hurry():
            time.sleep(0.01)
        if process.poll() is None:
            log.warning("killing a child that has not stopped", extra={"child": name})
            process.kill()
            process.wait()
