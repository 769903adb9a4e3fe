"""A loopback relay to Redis that passes on no more than so many bytes a second, each way."""

import socket
import threading
import time
from contextlib import suppress


class Direction:
    """All connections share it, as they would a cable."""

    def __init__(self, bytes_a_second):
        self.bytes = 0
        self.bytes_a_second = bytes_a_second
        self._free_at = 0
        self._lock = threading.Lock()

    def copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(2**17):
                with self._lock:
                    self.bytes += len(data)
                    # A thread that woke late may catch up a little.
                    start = max(self._free_at, time.monotonic() - 0.05)
                    due = self._free_at = start + len(data) / self.bytes_a_second
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class SlowLink:
    def __init__(self, port, down=25e6, up=25e6):
        self.down, self.up = Direction(down), Direction(up)
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"redis://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets, self._threads = [], []
        self._acceptor = threading.Thread(target=self._accept)

    def __enter__(self):
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        for end in (self._listener, *self._sockets):
            end.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                self._sockets.append(near := self._listener.accept()[0])
                self._sockets.append(far := socket.create_connection(("127.0.0.1", self._port)))
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    # Otherwise the kernel holds megabytes that a real link would leave with their sender.
                    end.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**18)
                for direction, ends in ((self.up, (near, far)), (self.down, (far, near))):
                    self._threads.append(threading.Thread(target=direction.copy, args=ends))
                    self._threads[-1].start()
