"""Texts in, embeddings out, with all the work done in threads.

The model is loaded when it is first wanted, and again after a failure. A caller that needs its vectors waits
and is told why it cannot have them. A write does not need them: it waits only as long as a healthy model
would take, and otherwise goes ahead without.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate, pairwise
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from cellq_core.commands.memory import Embedding
from cellq_core.embedding import passages
from cellq_core.embedding.files import find_files
from cellq_core.embedding.settings import ModelSettings
from cellq_core.errors import Unavailable

if TYPE_CHECKING:
    from cellq_core.embedding.vectors import Floats

log = logging.getLogger(__name__)

# How long a failure stands before the model is tried again.
_RETRY_SECONDS = 5
# What a write will wait: for a download, counted from its start; for one call; and for everything.
_DOWNLOAD_SECONDS = 5
_CALL_SECONDS = 3
_WRITE_SECONDS = 15
# A longer text could not be embedded within a write's time.
_WRITE_CHARACTERS = 2**18


class Model(Protocol):
    name: str
    passages_a_call: int

    def encode(self, passages: list[str]) -> "Floats": ...


class _Loading:
    """One attempt at loading. Its thread is a daemon, since a download must not hold up an exit."""

    def __init__(self, settings: ModelSettings) -> None:
        self.began = monotonic()
        self.failed_at = math.inf
        self.has_files: Future[None] = Future()
        self.model: Future[Model] = Future()
        # A future that is running cannot be cancelled by a caller that stops waiting for it.
        self.has_files.set_running_or_notify_cancel()
        self.model.set_running_or_notify_cancel()
        threading.Thread(target=self._run, args=(settings,), name="model", daemon=True).start()

    def _run(self, settings: ModelSettings) -> None:
        try:
            self.model.set_result(self._load(settings))
        except Exception as error:
            log.warning("the embedding model is not available", extra={"cause": str(error)})
            self.failed_at = monotonic()
            failure = Unavailable(f"The embedding model could not be loaded ({type(error).__name__}).")
            self.model.set_exception(error if isinstance(error, Unavailable) else failure)
            if not self.has_files.done():
                self.has_files.set_result(None)

    def _load(self, settings: ModelSettings) -> Model:
        if settings.embedding_url:
            self.has_files.set_result(None)
            from cellq_core.embedding.remote import RemoteModel

            return RemoteModel(settings.embedding_model, settings.embedding_url, settings.embedding_api_key)
        files = find_files(settings.embedding_model)
        self.has_files.set_result(None)
        from cellq_core.embedding.local import LocalModel

        return LocalModel(files)


class Embedder:
    """Belongs to no event loop, so a process needs only one."""

    def __init__(self, settings: ModelSettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(16 if settings.embedding_url else 2, "embed")
        self._loading: _Loading | None = None
        self._writes_skip_until = 0.0

    @property
    def is_healthy(self) -> bool:
        """False if the latest try failed. A model that nobody has wanted yet counts as healthy."""
        loaded = self._loading is None or self._loading.failed_at == math.inf
        return loaded and not self._writes_skip_until

    async def embed(self, texts: Sequence[str], seconds: float) -> list[Embedding]:
        """Raises `Unavailable`, naming the cause, if the model fails or any one step takes over `seconds`."""
        try:
            async with asyncio.timeout(seconds):
                model = await self._model()
        except TimeoutError:
            raise Unavailable("The embedding model is still being downloaded or loaded.") from None
        return await self._embed(model, texts, seconds)

    async def embed_if_prompt(self, text: str) -> Embedding | None:
        loading = self._load()
        if monotonic() < self._writes_skip_until or len(text) > _WRITE_CHARACTERS:
            return None
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_WRITE_SECONDS):
                if not loading.has_files.done():
                    left_seconds = loading.began + _DOWNLOAD_SECONDS - monotonic()
                    await asyncio.wait_for(asyncio.wrap_future(loading.has_files), left_seconds)
                return (await self._embed(await self._model(), [text], _CALL_SECONDS))[0]
        return None

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _load(self) -> _Loading:
        earlier = self._loading
        if earlier is not None and monotonic() < earlier.failed_at + _RETRY_SECONDS:
            return earlier
        self._loading = _Loading(self._settings)
        if earlier:
            # Writes wait for the first attempt only.
            self._loading.began = earlier.began
        return self._loading

    async def _model(self) -> Model:
        model = self._load().model
        if model.done() and (error := model.exception()):
            raise Unavailable(str(error))
        return model.result() if model.done() else await asyncio.wrap_future(model)

    async def _embed(self, model: Model, texts: Sequence[str], seconds: float) -> list[Embedding]:
        import numpy as np

        from cellq_core.embedding import vectors

        cut = [passages.split(text) for text in texts]
        every = [passage for of_text in cut for passage in of_text]
        # A few passages at a time, so that a long text takes turns with other callers' queries.
        step = model.passages_a_call
        parts = [await self._call(model, every[at : at + step], seconds) for at in range(0, len(every), step)]
        if len({part.shape[1] for part in parts}) > 1:
            raise Unavailable("The embedding model gave vectors of different lengths.")
        rows = np.concatenate(parts) if parts else np.empty(0, np.float32)
        bounds = pairwise(accumulate(map(len, cut), initial=0))
        return [vectors.pack(model.name, rows[first:end]) for first, end in bounds]

    async def _call(self, model: Model, batch: list[str], seconds: float) -> "Floats":
        try:
            async with asyncio.timeout(seconds):
                rows = await asyncio.wrap_future(self._threads.submit(model.encode, batch))
        except Exception as error:
            self._writes_skip_until = monotonic() + _RETRY_SECONDS
            if isinstance(error, Unavailable):
                raise
            raise Unavailable(f"The embedding model failed ({type(error).__name__}).") from error
        self._writes_skip_until = 0
        return rows
