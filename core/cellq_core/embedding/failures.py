"""Why a model gave no answer, sorted by who may be to blame.

A plain `Unavailable` is the model's fault, whatever it was given. A `Rejected` may be the fault of one text,
but a wrong model name or a broken server looks just the same. So a text is blamed only if the model takes a
harmless one, the *control*, both before and after it rejects that text.
"""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from cellq_core.errors import Unavailable

T = TypeVar("T")


class Rejected(Unavailable):
    """The model failed on this input: `for_good` if it refused it, and not if it broke."""

    def __init__(self, message: str, for_good: bool = False) -> None:
        super().__init__(message)
        self.for_good = for_good


class Busy(Unavailable):
    """The endpoint wants no request for `seconds`, and is likely to answer after that."""

    def __init__(self, message: str, seconds: float = 0) -> None:
        super().__init__(message)
        self.seconds = seconds


async def patiently(call: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Call again after each pause that a busy endpoint asks for, if that ends within `seconds` from now."""
    deadline = monotonic() + seconds
    while True:
        try:
            return await call()
        except Busy as busy:
            if monotonic() + busy.seconds >= deadline:
                raise
            await asyncio.sleep(busy.seconds)
