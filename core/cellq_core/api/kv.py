"""A cell's keys and values."""

from cellq_core import limits
from cellq_core.api.base import CELL, Read, Write, check_count, declare
from cellq_core.api.forms import Json
from cellq_core.api.shapes import KvResult, KvValue, KvWritten
from cellq_core.errors import InvalidRequest
from cellq_core.identity import check_text
from cellq_core.json import jsontext


def check_kv_key(key: str) -> None:
    if not check_text("KV key", key, limits.KV_KEY_BYTES):
        raise InvalidRequest("The KV key is empty.")


@declare("set_value", "POST", f"{CELL}/kv", KvWritten)
class SetKv(Write, tag="set_kv"):
    """Set a key's value, creating the cell if it is missing."""

    key: str
    value: Json
    expected_version: int | None = None

    def check(self) -> None:
        check_kv_key(self.key)
        check_count("expected_version", self.expected_version)

    def request(self) -> object:
        return "set_kv", self.key, jsontext.canonical(self.value), self.expected_version


@declare("delete_value", "DELETE", f"{CELL}/kv/{{key}}")
class DeleteKv(Write, tag="delete_kv"):
    """Delete a key."""

    audit = "delete_kv"
    key: str

    def check(self) -> None:
        check_kv_key(self.key)


@declare("get_value", "GET", f"{CELL}/kv/{{key}}", KvValue)
class GetKv(Read, tag="get_kv"):
    """Read a key's value and version."""

    key: str

    def check(self) -> None:
        check_kv_key(self.key)


@declare("get_values", "GET", f"{CELL}/kv", KvResult)
class ReadKv(Read, tag="read_kv"):
    """Read every key's value."""
