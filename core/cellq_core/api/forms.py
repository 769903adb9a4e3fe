"""How a struct travels over HTTP.

It differs from JSON of the struct itself in three ways. A field of users' JSON is bytes in the struct, and
stands as itself. A field that is left out takes its default, as does one that is null and cannot be None. And
a field may come in the path, like `fence` in a header, or like `shown_types` in a token. So each struct gets
a *shape*, another struct that msgspec reads and writes, with one field for each of the rest.
"""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
from msgspec import NODEFAULT, UNSET, Raw, Struct, UnsetType
from msgspec.structs import astuple

Json = Annotated[bytes, "JSON, as it was sent"]
Metadata = Annotated[bytes, "JSON, in which null stands for {}"]
Upload = Annotated[bytes, "the whole body"]
# No other parameter of a query may be empty, since that is mostly a variable that was never set.
MayBeEmpty = Annotated[str, msgspec.Meta(min_length=0)]
Members = Annotated[dict[str, str], "in a query, `NAME.KEY=VALUE` for each"]

_UNIONS = Union, UnionType


class _Codec(Struct):
    """A value's type in a shape, and how to get it from there and back, unless it is the same."""

    shape: Any
    read: Callable[[Any], Any] | None = None
    write: Callable[[Any], Any] | None = None


class Field(Struct):
    name: str
    # What it is called in a request.
    label: str
    hint: Any
    default: Any
    takes_null: bool
    codec: _Codec


class Form:
    """Get one from `form_of`."""

    def __init__(self, kind: type[Struct], in_query: bool, in_path: tuple[str, ...], tagged: bool) -> None:
        self.kind, self.in_path = kind, in_path
        # The forms of the structs within, by the field that holds them.
        self.inner: dict[str, list[Form]] = {}
        apart = (*in_path, "fence", "shown_types")
        self.fields = [self._field(each) for each in msgspec.structs.fields(kind) if each.name not in apart]
        self.is_upload = any(each.hint == Upload for each in self.fields)
        config = kind.__struct_config__
        self.shape = msgspec.defstruct(
            kind.__name__.removesuffix("Op") + "Op" if tagged else kind.__name__,
            [_in_shape(each, in_query) for each in self.fields],
            module=kind.__module__,
            rename={each.name: each.label for each in self.fields},
            tag=config.tag if tagged else None,
            tag_field=config.tag_field if tagged else None,
            kw_only=True,
            forbid_unknown_fields=True,
            gc=False,
        )
        self.decoder = msgspec.json.Decoder(self.shape)

    def read(self, given: Struct, **values: Any) -> Any:
        """The struct, from its shape and what the path holds."""
        for field, value in zip(self.fields, astuple(given)):  # noqa: B905
            if value is not UNSET and (value is not None or field.takes_null):
                values[field.name] = read(value) if (read := field.codec.read) else value
        return self.kind(**values)

    def write(self, struct: Struct) -> Struct:
        values = {}
        for field in self.fields:
            if (value := getattr(struct, field.name)) != field.default:
                values[field.name] = write(value) if (write := field.codec.write) else value
        return self.shape(**values)

    def _field(self, field: msgspec.structs.FieldInfo) -> Field:
        default = field.default if field.default_factory is NODEFAULT else field.default_factory()
        # Null stands for the default, unless None is another of the field's values.
        takes_null = NoneType in get_args(field.type) and default is not None
        codec = self._codec(field.encode_name, field.type)
        return Field(field.name, field.encode_name, field.type, default, takes_null, codec)

    def _codec(self, label: str, hint: Any) -> _Codec:
        if get_origin(hint) is list:
            shape, read, write = astuple(self._codec(label, get_args(hint)[0]))
            if read and write:
                return _Codec(list[shape], lambda v: [*map(read, v)], lambda v: [*map(write, v)])  # type: ignore[valid-type]
        choices = get_args(hint) if get_origin(hint) in _UNIONS else (hint,)
        choices = tuple(each for each in choices if each not in (NoneType, UnsetType))
        if choices in ((Json,), (Metadata,)):
            return _Codec(Raw, bytes if choices == (Json,) else _read_metadata, Raw)
        if not all(isinstance(each, type) and issubclass(each, Struct) for each in choices):
            return _Codec(reduce(or_, choices))
        forms = self.inner[label] = [form_of(each, tagged=len(choices) > 1) for each in choices]
        by_type = {kind: form for form in forms for kind in (form.kind, form.shape)}
        shape = reduce(or_, (form.shape for form in forms))
        return _Codec(shape, lambda v: by_type[type(v)].read(v), lambda v: by_type[type(v)].write(v))


_form_of = cache(Form)


def form_of(
    kind: type[Struct], in_query: bool = False, in_path: tuple[str, ...] = (), tagged: bool = False
) -> Form:
    return _form_of(kind, in_query, in_path, tagged)


def _read_metadata(given: Raw) -> bytes:
    return b"{}" if (text := bytes(given)) == b"null" else text


def _in_shape(field: Field, in_query: bool) -> tuple[str, Any] | tuple[str, Any, Any]:
    shape = field.codec.shape
    if field.default is NODEFAULT:
        return field.name, shape | None if field.takes_null else shape
    return field.name, shape | UnsetType if in_query or shape is Raw else shape | UnsetType | None, UNSET
