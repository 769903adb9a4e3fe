"""Looking into JSON of unknown shape, and building more of it, without changing a byte of what is kept."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Raw

from cellq_core.errors import Refused
from cellq_core.json import jsontext

_MEMBERS = msgspec.json.Decoder(dict[str, Raw])
_ELEMENTS = msgspec.json.Decoder(list[Raw])
_encode = msgspec.json.Encoder().encode


class Value:
    """Valid JSON, or nothing. Asking for what it lacks gives nothing. Null and nothing are false."""

    __slots__ = ("_members", "source")

    def __init__(self, source: bytes = b"") -> None:
        self.source = source
        self._members: dict[str, Raw] | None = None

    def __bool__(self) -> bool:
        return self.source not in (b"", b"null")

    def __contains__(self, name: str) -> bool:
        return name in self.members

    def __getitem__(self, name: str) -> "Value":
        found = self.members.get(name)
        return NOTHING if found is None else Value(bytes(found))

    def first(self, *names: str) -> "Value":
        """The first of these members that is not null."""
        return next(filter(None, map(self.__getitem__, names)), NOTHING)

    @property
    def is_object(self) -> bool:
        return self.source.startswith(b"{")

    @property
    def is_array(self) -> bool:
        return self.source.startswith(b"[")

    @property
    def is_true(self) -> bool:
        return self.source == b"true"

    @property
    def members(self) -> dict[str, Raw]:
        if self._members is None:
            self._members = {}
            if self.is_object:
                with suppress(Refused):
                    self._members = jsontext.decode(_MEMBERS, self.source)
        return self._members

    @property
    def elements(self) -> list["Value"]:
        return (
            [Value(bytes(each)) for each in jsontext.decode(_ELEMENTS, self.source)] if self.is_array else []
        )

    @property
    def text(self) -> str | None:
        """A string's text; None for anything else."""
        return jsontext.loads(self.source) if self.source.startswith(b'"') else None

    def as_text(self) -> str:
        """A string's text, the source of any other value, and no text for null."""
        return (self.source.decode() if self else "") if (text := self.text) is None else text

    def patched(self, **changes: bytes | None) -> bytes:
        """The object with these members set, or with None removed. Without a change it is its own source."""
        if all(self[name].source == (source or b"") for name, source in changes.items()):
            return self.source
        members = {name: bytes(source) for name, source in self.members.items()} | changes
        return b"{%b}" % b",".join(b"%b:%b" % (string(name), each) for name, each in members.items() if each)


NOTHING = Value()


def string(text: str) -> bytes:
    try:
        return _encode(text)
    except UnicodeEncodeError:
        return jsontext.dumps(text)


def array(sources: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(sources)


def fields(**members: bytes | str | None) -> bytes:
    """An object. Bytes are JSON already, and None is left out."""
    return b"{%b}" % b",".join(
        b'"%b":%b' % (name.encode(), string(value) if isinstance(value, str) else value)
        for name, value in members.items()
        if value is not None
    )
