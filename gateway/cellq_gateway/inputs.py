"""The one place that reads a request's parameters, body and headers.

Nothing in a request is passed over. A filter that is misspelt, repeated or empty would otherwise match more
than its caller meant, and so give one user another's data.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_origin
from urllib.parse import parse_qsl

import msgspec
from msgspec import Struct

from cellq_core.api.forms import Form, MayBeEmpty, Members, form_of
from cellq_core.errors import InvalidRequest
from cellq_core.json import jsontext

# Any route takes this parameter, in place of a key.
_TOKEN = "token"
_SINGLE_HEADERS = b"authorization", b"cellq-lock", b"idempotency-key", b"last-event-id", b"x-claw-session"
_UNKNOWN_FIELD = re.compile(r"Object contains unknown field `(.*?)`(?: - at `(\$[^`]*)`)?\.", re.DOTALL)
_SHOWN_CHARACTERS = 64
_BACKSLASH = ord("\\")


class _Nothing(Struct):
    pass


NOTHING = form_of(_Nothing)


def _unknown(what: str, name: str, known: list[str], place: str | None = None) -> InvalidRequest:
    name = name[:_SHOWN_CHARACTERS]
    nearest = get_close_matches(name.lower(), known, 1, 0)
    advice = f"did you mean {nearest[0]!r}?" if nearest else "this request takes none."
    return InvalidRequest(
        f"There is no {what} {name!r}{f' at {place[:_SHOWN_CHARACTERS]}' if place else ''}; {advice}"
    )


def _parameters(query: bytes) -> list[tuple[str, str]]:
    try:
        return parse_qsl(query.decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise InvalidRequest("The query string is not percent-encoded UTF-8.") from None


def token_in(query: bytes) -> str | None:
    tokens = [value for name, value in _parameters(query) if name == _TOKEN]
    if len(tokens) > 1 or "" in tokens:
        raise InvalidRequest("Give the parameter 'token' once, and with a value.")
    return tokens[0] if tokens else None


def read_query(form: Form, query: bytes, path: dict[str, str]) -> Any:
    hints = {field.label: field.hint for field in form.fields}
    given: dict[str, Any] = {}
    for name, value in _parameters(query):
        if name == _TOKEN:
            continue
        field, _, key = name.partition(".")
        is_member = hints.get(field) == Members
        if is_member and not key:
            raise InvalidRequest(f"Give each member as {field}.KEY=VALUE.")
        if not (is_member or name in hints):
            raise _unknown("parameter", name, list(hints))
        if not value and hints[field] != MayBeEmpty:
            raise InvalidRequest(f"The parameter {name!r} is empty; give it a value, or leave it out.")
        within, label = (given.setdefault(field, {}), key) if is_member else (given, name)
        if get_origin(hints[field]) is list:
            given.setdefault(name, []).append(value)
        elif label in within:
            raise InvalidRequest(f"The parameter {name!r} comes more than once, and takes one value.")
        else:
            within[label] = value
    try:
        return _with_path(form, msgspec.convert(given, form.shape, strict=False), path)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"The query is not valid: {error}.") from None


def read_body(form: Form, body: bytes, path: dict[str, str]) -> Any:
    if form.is_upload:
        return form.kind(body)
    body = body.removeprefix(BOM_UTF8)
    try:
        given = jsontext.decode(form.decoder, b"{}" if body in (b"", b"null") else body)
    except InvalidRequest as error:
        if not (found := _UNKNOWN_FIELD.fullmatch(str(error))):
            raise
        forms = [form]
        for step in re.findall(r"\.(\w+)", found[2] or ""):
            forms = [inner for each in forms for inner in each.inner.get(step, ())]
        raise _unknown(
            "field", found[1], [f.label for each in forms for f in each.fields], found[2]
        ) from None
    refuse_repeats(form, body, given)
    return _with_path(form, given, path)


def refuse_repeats(form: Form, body: bytes, given: object) -> None:
    """`given` is all that msgspec read from `body`, which is the last of two fields of one name.

    Each field has a colon, so a lost one shows in their count.
    """
    if (kept := msgspec.json.encode(given)) == body:
        return
    lost_colons = body.count(b":") - kept.count(b":")
    # Encoding a string again writes an escaped colon plainly. These two quick searches rule one out.
    if _BACKSLASH in body and body.find(b"003") >= 0:
        lost_colons += _escaped_colons(body) - _escaped_colons(kept)
    if lost_colons > 0:
        lost = (name for name in _labels(form) if kept.count(b'"%b"' % name) < body.count(b'"%b"' % name))
        name = next(lost, b"").decode()
        raise InvalidRequest(f"{f'The field {name!r}' if name else 'A field'} comes more than once.")


def _escaped_colons(text: bytes) -> int:
    escapes = text.replace(rb"\\", b"")
    return escapes.count(rb"\u003a") + escapes.count(rb"\u003A")


def _labels(form: Form) -> Iterator[bytes]:
    yield from (field.label.encode() for field in form.fields)
    yield from (label for forms in form.inner.values() for inner in forms for label in _labels(inner))


def _with_path(form: Form, given: Struct, path: dict[str, str]) -> Any:
    return form.read(given, **path) if form.in_path else form.read(given)


def join_repeats(headers: dict[bytes, bytes], sent: list[tuple[bytes, bytes]]) -> None:
    """`headers` has the last value of each name in `sent`."""
    for name, value in sent:
        if name in _SINGLE_HEADERS and value != headers[name]:
            raise InvalidRequest(f"The header {name.decode()} comes more than once, with different values.")
    if b"prefer" in headers:
        headers[b"prefer"] = b",".join(value for name, value in sent if name == b"prefer")
