"""Encoding many texts a few passages at a time, so that a text that the model rejects fails alone."""

from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from cellq_core.embedding import passages
from cellq_core.embedding.failures import Rejected
from cellq_core.embedding.vectors import Floats
from cellq_core.errors import Unavailable

# A passage, and the number of its text.
_Batch = list[tuple[int, str]]


class Batches:
    """One caller's texts. `control` encodes a harmless text, and so raises if the model fails on anything."""

    def __init__(
        self, encode: Callable[[list[str]], Awaitable[Floats]], control: Callable[[], Awaitable[object]]
    ) -> None:
        self._encode, self._control = encode, control
        self._rows: dict[int, list[Floats]] = {}
        self._rejected: dict[int, Rejected] = {}

    async def run(self, texts: Sequence[str], passages_a_call: int) -> list[Floats | Rejected]:
        every = [(number, passage) for number, text in enumerate(texts) for passage in passages.split(text)]
        # A few passages at a time, so that a long text takes turns with other callers' queries.
        for at in range(0, len(every), passages_a_call):
            batch = every[at : at + passages_a_call]
            if await self._try(batch):
                await self._control()
                await self._search(batch)
        if len({len(row) for rows in self._rows.values() for row in rows}) > 1:
            raise Unavailable("The embedding model gave vectors of different lengths.")
        return [self._rejected.get(number) or np.stack(self._rows[number]) for number in range(len(texts))]

    async def _search(self, batch: _Batch) -> None:
        """Halve a rejected batch until each part is taken, or is a single passage that is to blame."""
        middle = len(batch) // 2
        for part in batch[:middle], batch[middle:]:
            if (rejected := await self._try(part)) and len(part) > 1:
                await self._search(part)
            elif rejected:
                await self._control()
                self._rejected[part[0][0]] = rejected

    async def _try(self, batch: _Batch) -> Rejected | None:
        if batch := [(number, passage) for number, passage in batch if number not in self._rejected]:
            try:
                rows = await self._encode([passage for _, passage in batch])
            except Rejected as rejected:
                return rejected
            for (number, _), row in zip(batch, rows, strict=True):
                self._rows.setdefault(number, []).append(row)
        return None
