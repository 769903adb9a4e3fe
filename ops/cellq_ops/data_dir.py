"""The data directory of `cellq up`: what lies where, and the lock that says whether it is in use."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from urllib.parse import quote

from cellq_core.errors import SetupError

DEFAULT_DATA = Path(".cellq")

_SOCKET_PATH_BYTES = 100
# Long enough for the children of a killed launcher to die, and for `in_use` to let go.
_LOCK_SECONDS = 1


class DataDir:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.redis = self.path / "redis"
        self.redis_log = self.redis / "redis.log"
        self.bucket = self.path / "bucket"
        # The id of each running child, by its name, as JSON.
        self.processes = self.path / "processes.json"
        self._lock = self.path / "up.lock"
        self.socket = self.redis / "redis.sock"
        if len(bytes(self.socket)) > _SOCKET_PATH_BYTES:
            # Not TMPDIR: it may be as long, and other commands must find the socket from their own shells.
            digest = blake2b(bytes(self.path), digest_size=8).hexdigest()
            self.socket = Path(f"/tmp/cellq-{digest}/redis.sock")

    @property
    def redis_url(self) -> str:
        return f"unix://{quote(bytes(self.socket))}"

    def worker(self, number: int) -> Path:
        return self.path / "workers" / str(number)

    def in_use(self) -> bool:
        try:
            with self._lock.open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except PermissionError:
            raise SetupError(
                f"{self.path} is private to another user: run this command as its owner."
            ) from None
        except (FileNotFoundError, NotADirectoryError):
            pass
        return False

    @contextmanager
    def hold(self) -> Iterator[int]:
        """Lock the directory. Yields the lock's descriptor: a child that inherits it holds the lock too."""
        try:
            if not self.path.exists():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                (self.path / ".gitignore").write_text("*\n")
            lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise SetupError(
                f"Cannot keep data in {self.path} ({error.strerror}): pass another --data."
            ) from None
        try:
            self._wait_for(lock)
            try:
                yield lock
            finally:
                self.processes.unlink(missing_ok=True)
                if self.socket.parent != self.redis:
                    with suppress(OSError):
                        self.socket.parent.rmdir()
        finally:
            os.close(lock)

    def _wait_for(self, lock: int) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.05)
        raise SetupError(f"Another `cellq up` is running in {self.path}: stop it, or pass another --data.")

    def prepare_redis(self) -> None:
        """Make Redis's directories. Whoever reaches its socket is fully trusted, so nobody else may."""
        self.redis.mkdir(0o700, exist_ok=True)
        self.redis.chmod(0o700)
        if self.socket.parent != self.redis:
            self.socket.parent.mkdir(0o700, exist_ok=True)
            found = self.socket.parent.lstat()
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
                raise SetupError(f"{self.socket.parent} is not private: remove it, or pass a shorter --data.")
