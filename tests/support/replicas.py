"""A cell's file and a real Litestream, on any bucket."""

from contextlib import closing, contextmanager, suppress
from itertools import count

import apsw

from cellq_core.api.events import Append, NewEvent
from cellq_worker.cell import CellFile, content_digest
from cellq_worker.storage import litestream
from cellq_worker.storage.catalog import ReplicaRow
from cellq_worker.storage.restores import Restorer
from tests.support.programs import wait_until


class Rig:
    def __init__(self, bucket, folder):
        (folder / "cell").mkdir(parents=True)
        binary = litestream.find_binary(None)
        self.bucket, self.path = bucket, folder / "cell" / "db"
        self.daemon, self.restorer = litestream.Daemon(binary, bucket, folder), Restorer(binary, bucket)
        self.file = CellFile(self.path, "w", "c")
        self._folder, self._serials = folder, count(1)

    def append(self, payload=b"1"):
        position = self.file.position + 1

        def is_applied():
            # Litestream takes the write lock now and then, and a worker also tries again.
            with suppress(apsw.BusyError):
                return self.file.apply(position, str(position), b"", Append([NewEvent("note", payload)]))

        wait_until(is_applied, "the write lock")

    async def sync(self, registration):
        self.file.commit()
        position = self.file.position
        txid = await self.daemon.sync(registration, 0)
        return ReplicaRow("name", "w", "c", registration.prefix, txid, position, 0, None, 1)

    def new_path(self):
        return self._folder / f"restored-{next(self._serials)}" / "db"

    def files(self, prefix):
        return [self.bucket.directory / name for name in self.bucket.objects(prefix)]

    async def round_trip(self, registration=None):
        """Append, have Litestream upload that, and restore it through the bucket's own client."""
        registration = registration or await self.daemon.register(self.path, "one/")
        self.append()
        await self.restorer.cell(await self.sync(registration), path := self.new_path())
        assert content_digest(path) == content_digest(self.path)
        return registration


@contextmanager
def replicating(bucket, folder):
    rig = Rig(bucket, folder)
    with closing(rig.file):
        rig.append()
        rig.file.commit()
        try:
            yield rig
        finally:
            rig.daemon.stop()
