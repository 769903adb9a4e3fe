"""Texts in, embeddings out, with all the work done in threads.

The model is loaded when it is first wanted, and again after a failure. A caller that needs its vectors waits
and is told why it cannot have them. A write does not need them: it waits only as long as a healthy model
would take, and otherwise goes ahead without.

A text that the model rejects is that text's failure: the model stays healthy for every other caller.
"""

import asyncio
import logging
import math
import re
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from cellq_core.api.memory.commands import Embedding
from cellq_core.api.memory.errors import TextRefused
from cellq_core.embedding.failures import Rejected, patiently
from cellq_core.embedding.files import find_files
from cellq_core.embedding.settings import ModelSettings
from cellq_core.embedding.usage import Usage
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
# A text that any model that works at all will take.
_CONTROL = "cellq"
_RANKED_WORDS = 256


class Model(Protocol):
    name: str
    passages_a_call: int

    def encode(self, passages: list[str], query: bool = False) -> "Floats": ...

    def ranks(self, words: list[str]) -> dict[str, int]:
        """Of those words that its vocabulary has whole, where that is known."""


class Embeds(Protocol):
    """What memories need of an `Embedder`."""

    async def embed_if_prompt(self, text: str) -> Embedding | None: ...

    async def embed_query(self, text: str, seconds: float) -> tuple[Embedding, dict[str, int]]: ...

    async def embed_each(self, texts: Sequence[str], seconds: float) -> list[Embedding | Rejected]: ...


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

            where = settings.embedding_model, settings.embedding_url, settings.embedding_api_key
            return RemoteModel(*where, Usage().overruled_by(settings))
        files = find_files(settings.embedding_model, settings.embedding_revision)
        self.has_files.set_result(None)
        from cellq_core.embedding.local import LocalModel

        return LocalModel(files, settings)


def required(result: Embedding | Rejected, what: str) -> Embedding:
    """For a caller that cannot do without. `what` names the text in the error."""
    if isinstance(result, Rejected):
        kind, did = (TextRefused, "refuses") if result.for_good else (Unavailable, "fails on")
        raise kind(f"The embedding model {did} {what}, though it takes others. {result}")
    return result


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

    async def embed(self, texts: Sequence[str], seconds: float, query: bool = False) -> list[Embedding]:
        """As `embed_each`, but raises for the first text that is rejected."""
        results = await self.embed_each(texts, seconds, query)
        return [required(result, f"texts[{number}]") for number, result in enumerate(results)]

    async def embed_each(
        self, texts: Sequence[str], seconds: float, query: bool = False
    ) -> list[Embedding | Rejected]:
        """Raises `Unavailable`, naming the cause, if the model fails or any one step takes over `seconds`.

        A step waits as long again for a busy endpoint. `query` is for texts to search with.
        """
        try:
            async with asyncio.timeout(seconds):
                model = await self._model()
        except TimeoutError:
            raise Unavailable("The embedding model is still being downloaded or loaded.") from None
        return await self._embed(model, texts, query, seconds, pause_seconds=seconds)

    async def embed_query(self, text: str, seconds: float) -> tuple[Embedding, dict[str, int]]:
        """Also how common its words are. One with a capital may be a name, which always counts in full."""
        [result] = await self.embed_each([text], seconds, query=True)
        words = re.findall(r"\w+", text)[:_RANKED_WORDS]
        plain = [
            word.lower() for at, word in enumerate(words) if word.isalpha() and (word.islower() or not at)
        ]
        return required(result, "this query"), (await self._model()).ranks(plain)

    async def sample(self, seconds: float) -> Embedding:
        """Only the model itself can say how many dimensions it has."""
        return (await self.embed([_CONTROL], seconds))[0]

    async def embed_if_prompt(self, text: str) -> Embedding | None:
        loading = self._load()
        if monotonic() < self._writes_skip_until or len(text) > _WRITE_CHARACTERS:
            return None
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(_WRITE_SECONDS):
                if not loading.has_files.done():
                    left_seconds = loading.began + _DOWNLOAD_SECONDS - monotonic()
                    await asyncio.wait_for(asyncio.wrap_future(loading.has_files), left_seconds)
                [result] = await self._embed(
                    await self._model(), [text], False, _CALL_SECONDS, pause_seconds=0
                )
                return result if isinstance(result, Embedding) else None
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

    async def _embed(
        self, model: Model, texts: Sequence[str], query: bool, seconds: float, pause_seconds: float
    ) -> list[Embedding | Rejected]:
        from cellq_core.embedding import vectors
        from cellq_core.embedding.batches import Batches

        async def encode(passages: list[str]) -> "Floats":
            return await patiently(lambda: self._call(model, passages, query, seconds), pause_seconds)

        try:
            results = await Batches(encode, lambda: encode([_CONTROL])).run(texts, model.passages_a_call)
        except Unavailable:
            self._writes_skip_until = monotonic() + _RETRY_SECONDS
            raise
        return [rows if isinstance(rows, Rejected) else vectors.pack(model.name, rows) for rows in results]

    async def _call(self, model: Model, passages: list[str], query: bool, seconds: float) -> "Floats":
        import numpy as np

        try:
            async with asyncio.timeout(seconds):
                rows = await asyncio.wrap_future(self._threads.submit(model.encode, passages, query))
        except Unavailable:
            raise
        except Exception as error:
            kind = Unavailable if isinstance(error, TimeoutError) else Rejected
            raise kind(f"The embedding model failed ({type(error).__name__}).") from error
        if not np.isfinite(rows).all():
            raise Rejected("The embedding model gave a vector that is not finite.")
        self._writes_skip_until = 0
        return rows
