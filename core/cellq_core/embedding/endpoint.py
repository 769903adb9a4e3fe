"""An OpenAI-compatible server. Its URL and its error bodies may hold secrets, and stay out of messages."""

from typing import TypeVar

import httpx
import msgspec

from cellq_core.errors import Unavailable

T = TypeVar("T")


class Endpoint:
    """Blocks, and can be shared by threads. `purpose` names it in errors."""

    def __init__(self, purpose: str, url: str, api_key: str | None, seconds: float) -> None:
        self._purpose = purpose
        headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._http = httpx.Client(base_url=url, headers=headers, timeout=seconds)

    def post(self, path: str, body: object, answers: type[T]) -> T:
        try:
            response = self._http.post(path, json=body)
        except httpx.RequestError as error:
            raise self.failure(f"could not be reached ({type(error).__name__})") from None
        if not response.is_success:
            raise self.failure(f"answered {response.status_code} {response.reason_phrase}")
        try:
            return msgspec.json.decode(response.content, type=answers)
        except ValueError as error:
            raise self.failure(f"did not answer as OpenAI's API does ({error})") from None

    def failure(self, what: str) -> Unavailable:
        return Unavailable(f"The {self._purpose} endpoint {what}.")

    def close(self) -> None:
        self._http.close()
