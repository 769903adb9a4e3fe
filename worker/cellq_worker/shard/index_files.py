"""A shard's segments: making them, merging them, and keeping copies in the bucket.

The catalog names the copies, which together are the index as it was at one moment. They are no part of the
catalog itself, so a takeover does not wait for them.
"""

import asyncio
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from hashlib import file_digest
from importlib import import_module
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import TypeVar

from cellq_worker.search.query import Query
from cellq_worker.search.reach import BadSegment, Reach
from cellq_worker.shard.catalogs import Catalogs
from cellq_worker.shard.loop import Shard
from cellq_worker.shard.services import in_thread
from cellq_worker.storage import layout

log = logging.getLogger(__name__)

T = TypeVar("T")

# So many segments of about one size become one, unless they are full.
_MERGED_AT_ONCE = 8
_FULL_BYTES = 2 * 2**20
# Less input than this is not worth a runner.
_THREAD_BYTES = 128 * 2**10


@dataclass(eq=False)
class Segment:
    path: Path
    size_bytes: int
    # Its path in the bucket, from before it may be there.
    copy: str = ""
    is_saved: bool = False


async def _import_segments() -> None:
    """It needs numpy, which a worker does not wait for at its start, nor on its loop."""
    await asyncio.to_thread(import_module, "cellq_worker.search.segments")


async def _reaches_in(paths: list[Path], names: Collection[str]) -> dict[str, Reach]:
    if not (paths and names):
        return {}
    from cellq_worker.search import segments

    return await in_thread(segments.reaches_in, paths, names)


def _digest(file: BufferedIOBase) -> str:
    file.seek(0)
    return file_digest(file, "sha256").hexdigest()[:16]


class IndexFiles:
    def __init__(self, shard: Shard, catalogs: Catalogs) -> None:
        self.segments: list[Segment] = []
        # Whoever reads or changes the segments holds this.
        self.lock = asyncio.Lock()
        # By cell: entries that were born before this are void, and wait to be scrubbed out.
        self.floors: dict[str, int] = {}
        self._shard, self._services, self._catalogs = shard, shard.services, catalogs
        self._folder = shard.directory / "index"
        self._serial = 0
        self._saving = asyncio.Lock()
        self._under_way: list[Segment] = []
        # The copies that the catalog has last been given.
        self._named: list[str] | None = None
        # Copies that were replaced while there were void entries.
        self._doomed: set[str] = set()
        # The reaches of cells that are being written, which every batch would look up in every segment.
        self._known: dict[str, Reach] = {}

    @property
    def paths(self) -> list[Path]:
        return [segment.path for segment in self.segments]

    @property
    def is_saved(self) -> bool:
        return self._named == [segment.copy for segment in self.segments]

    def copies_in_use(self) -> set[str]:
        own = (segment.copy for segment in (*self.segments, *self._under_way))
        return {*self._shard.catalog.segments(), *(self._named or ()), *own}

    def holds_erased(self, garbage: Collection[str]) -> bool:
        """Whether a segment may still have a void entry, here or in the bucket."""
        self._doomed &= {*garbage, *self.copies_in_use()}
        return bool(self.floors or self._doomed)

    def _new_path(self) -> Path:
        self._serial += 1
        return self._folder / str(self._serial)

    async def load(self) -> dict[str, Reach]:
        """Start from the bucket's copies; or, if one is lost, from nothing. Returns every cell's reach."""
        self.segments, self.floors, self._known = [], {}, {}
        self._named = self._shard.catalog.segments() if self._named is None else self._named
        await in_thread(partial(shutil.rmtree, self._folder, ignore_errors=True))
        self._folder.mkdir()
        if not self._named:
            return {}
        await _import_segments()
        from cellq_worker.search import segments

        try:
            async with self._services.restores:
                for copy in self._named:
                    self.segments.append(await in_thread(self._download, copy, self._new_path()))
            reaches, self.floors = await in_thread(segments.survey, self.paths)
        except (FileNotFoundError, BadSegment) as error:
            await self._services.look()
            log.warning("the index is made again", extra={"shard": self._shard.number, "cause": str(error)})
            self.segments, reaches = [], {}
        return reaches

    def _download(self, copy: str, path: Path) -> Segment:
        with path.open("w+b") as file:
            file.writelines(self._services.bucket.read(copy))
            if not copy.endswith(_digest(file)):
                raise BadSegment(f"{copy} is damaged")
        return Segment(path, path.stat().st_size, copy, is_saved=True)

    async def reaches(self, names: Collection[str]) -> dict[str, Reach]:
        known = {name: self._known[name] for name in names if name in self._known}
        return known | await _reaches_in(self.paths, [name for name in names if name not in known])

    async def matching(self, query: Query, event_type: str | None) -> set[str]:
        if not self.segments:
            return set()
        from cellq_worker.search import segments

        return await in_thread(segments.matching, self.paths, query, event_type)

    async def add(
        self, names: Iterable[str], input_bytes: int, make: Callable[..., T], *arguments: object
    ) -> T:
        """`make` takes a path, and may write a segment there, with entries of these cells."""
        self._forget(names)
        if not self.segments:
            await _import_segments()
        outcome = await self._make(input_bytes, make, *arguments)
        while crowd := self._crowd():
            await self._merge(crowd)
        return outcome

    def remember(self, reaches: dict[str, Reach]) -> None:
        """These have just been added."""
        if len(self._known) > len(self._shard.slots):
            self._known = {}
        self._known |= reaches

    def _forget(self, names: Iterable[str]) -> None:
        for name in names:
            self._known.pop(name, None)

    async def _make(self, input_bytes: int, make: Callable[..., T], *arguments: object) -> T:
        path, runners = self._new_path(), self._services.runners
        try:
            if input_bytes < _THREAD_BYTES:
                outcome = await in_thread(make, path, *arguments)
            else:
                async with runners.index_lane:
                    outcome = await runners.call(make, path, *arguments)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        if path.exists():
            self.segments.append(Segment(path, path.stat().st_size))
        return outcome

    def _crowd(self) -> list[Segment]:
        by_size = defaultdict(list)
        for segment in self.segments:
            if segment.size_bytes < _FULL_BYTES:
                by_size[(segment.size_bytes.bit_length() - 1) // 3].append(segment)
        return next((each for each in by_size.values() if len(each) >= _MERGED_AT_ONCE), [])

    async def _merge(self, old: list[Segment]) -> None:
        from cellq_worker.search import segments

        self._forget(self.floors)
        paths = [segment.path for segment in old]
        await self._make(sum(each.size_bytes for each in old), segments.merge, paths, dict(self.floors))
        self.segments = [segment for segment in self.segments if segment not in old]
        self._doomed.update(segment.copy for segment in old if segment.copy and self.floors)
        for path in paths:
            path.unlink()

    async def scrub(self) -> None:
        """Rewrite each segment that has a void entry. Searches get their turns between."""
        floors = dict(self.floors)
        for segment in list(self.segments):
            async with self.lock:
                if segment in self.segments:
                    reaches = await _reaches_in([segment.path], floors)
                    if any(reach.born < floors[name] for name, reach in reaches.items()):
                        await self._merge([segment])
        self.floors = {name: floor for name, floor in self.floors.items() if floor != floors.get(name)}

    async def save(self) -> None:
        """Upload the new segments, and have the next round name them."""
        async with self._saving:
            with ExitStack() as stack:
                async with self.lock:
                    small = [s for s in self.segments if not s.is_saved and s.size_bytes < _FULL_BYTES]
                    if len(small) > 1:
                        await self._merge(small)
                    self._under_way = list(self.segments)
                    # A merge may remove a file meanwhile.
                    files = {
                        s: stack.enter_context(s.path.open("rb")) for s in self.segments if not s.is_saved
                    }
                for segment, file in files.items():
                    await self._upload(segment, file)
            if (named := [segment.copy for segment in self._under_way]) != self._named:
                self._named = self._catalogs.changes.segments = named

    async def _upload(self, segment: Segment, file: BufferedReader) -> None:
        shard, digest = self._shard, await in_thread(_digest, file)
        await self._services.look(1)
        self._serial += 1
        segment.copy = layout.segment(shard.number, shard.tenure.epoch, self._serial, digest)
        file.seek(0)
        await in_thread(self._services.bucket.put, segment.copy, file)
        segment.is_saved = True
