"""An OpenAI-compatible server. Its URL and its error bodies may hold secrets, and stay out of messages."""

import math
import threading
import time
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

import httpx
import msgspec

from cellq_core.embedding.failures import Busy, Rejected
from cellq_core.errors import Unavailable

T = TypeVar("T")

# What servers, and the filters in front of them, answer to an input that they will not take.
_REFUSALS = 400, 403, 413, 422, 451
# Some break on one text, as when its vector comes out as NaN.
_BREAKS = 424, 500
_PAUSES = 429, 503
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 3600
# After so many pauses with no answer between them, as when a quota is spent, callers stop waiting for more.
_PAUSES_WORTH_WAITING = 3


def _seconds_at(date: str) -> float | None:
    parts = parsedate_tz(date)
    return mktime_tz(parts) if parts else None


def _retry_seconds(headers: httpx.Headers) -> float | None:
    """`Retry-After` is a number of seconds, or a date by the server's own clock."""
    value = headers.get("retry-after", "")
    try:
        if (until := _seconds_at(value)) is None:
            seconds = float(value)
        else:
            seconds = until - (_seconds_at(headers.get("date", "")) or time.time())
    except (ValueError, OverflowError):
        return None
    return min(_LONGEST_PAUSE_SECONDS, max(_SHORTEST_PAUSE_SECONDS, seconds))


class Endpoint:
    """One route of a server. It blocks, and can be shared by threads. `purpose` names it in errors."""

    def __init__(self, purpose: str, url: str, route: str, api_key: str | None, seconds: float) -> None:
        self._purpose = purpose
        base = httpx.URL(url)
        path, mark, query = base.raw_path.decode().partition("?")
        # Azure's portal gives the route's own URL, where others give a base.
        path = f"{path.rstrip('/').removesuffix(f'/{route}')}/{route}"
        self._url = base.copy_with(raw_path=f"{path}{mark}{query}".encode())
        headers = {}
        if api_key and "api-version" in base.params:
            # On these routes Azure reads a bearer token as one of Entra ID's.
            headers["api-key"] = api_key.strip()
        elif api_key:
            headers["authorization"] = f"Bearer {api_key.strip()}"
        self._http = httpx.Client(headers=headers, timeout=seconds)
        self._lock = threading.Lock()
        self._paused_until, self._pauses_in_a_row, self._pause_cause = 0.0, 0, ""

    def post(self, body: object, answers: type[T]) -> T:
        """Sends nothing while a pause that the server asked for lasts."""
        self._require_no_pause()
        try:
            response = self._http.post(self._url, json=body)
        except httpx.RequestError as error:
            raise Unavailable(self._sentence(f"could not be reached ({type(error).__name__})")) from None
        status = response.status_code
        answered = f"answered {status} {httpx.codes.get_reason_phrase(status)}".rstrip()
        if status in _PAUSES and (seconds := _retry_seconds(response.headers)):
            self._pause(seconds, answered)
            self._require_no_pause()
        if status in _REFUSALS + _BREAKS:
            raise self.rejection(answered, for_good=status in _REFUSALS)
        if not response.is_success:
            raise Unavailable(self._sentence(answered))
        self._pauses_in_a_row = 0
        try:
            return msgspec.json.decode(response.content, type=answers)
        except ValueError as error:
            raise self.rejection(f"did not answer as OpenAI's API does ({error})") from None

    def rejection(self, what: str, for_good: bool = False) -> Rejected:
        return Rejected(self._sentence(what), for_good)

    def close(self) -> None:
        self._http.close()

    def _sentence(self, what: str) -> str:
        return f"The {self._purpose} endpoint {what}."

    def _pause(self, seconds: float, cause: str) -> None:
        with self._lock:
            now = time.monotonic()
            # Requests that were in flight together all hear of the same pause.
            self._pauses_in_a_row += now >= self._paused_until
            self._paused_until, self._pause_cause = max(self._paused_until, now + seconds), cause

    def _require_no_pause(self) -> None:
        if (seconds := self._paused_until - time.monotonic()) > 0:
            message = self._sentence(f"{self._pause_cause}, and wants no request for {math.ceil(seconds)} s")
            if self._pauses_in_a_row > _PAUSES_WORTH_WAITING:
                raise Unavailable(message)
            raise Busy(message, seconds)
