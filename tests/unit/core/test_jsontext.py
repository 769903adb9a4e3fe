import json
import tracemalloc
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core.errors import InvalidRequest, TooLarge
from cellq_core.json import jsontext


class Named(msgspec.Struct):
    name: str
    value: msgspec.Raw


NAMED = msgspec.json.Decoder(Named)
seeded = settings(derandomize=True, deadline=None, max_examples=150, database=None)
awkward_text = st.text(st.sampled_from('[]{}"\\ud8c0,:\0é\ud800\udc88😀'), max_size=8)
values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | awkward_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(awkward_text, inner, max_size=3),
    max_leaves=12,
)


def named(value):
    return b'{"name":"n","value":%b}' % value


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


@seeded
@given(values)
def test_a_raw_field_keeps_the_bytes_that_were_sent(value):
    text = json.dumps(value, indent=1).encode()
    assert bytes(jsontext.decode(NAMED, named(text)).value) == text


@seeded
@given(values)
def test_dumps_and_loads_agree_with_the_standard_library(value):
    assert jsontext.loads(jsontext.dumps(value)) == json.loads(json.dumps(value))


@seeded
@given(values)
def test_nesting_is_counted_outside_strings_only(value):
    text = json.dumps([value]).encode()
    jsontext.check_nesting(text, depth([value]))
    with pytest.raises(TooLarge):
        jsontext.check_nesting(text, depth([value]) - 1)


@pytest.mark.parametrize("text", [rb'"\udc88"', rb'"\uD800x"', rb'"\\udc88"', b"1e999", b"9" * 5000, b"-0.0"])
def test_json_that_msgspec_alone_refuses_is_kept(text):
    assert bytes(jsontext.decode(NAMED, named(text)).value) == text
    assert jsontext.canonical(text)


def test_integers_keep_every_digit():
    assert jsontext.loads(b"[18446744073709551616]") == [2**64]
    assert jsontext.loads(b"9" * 5000) == Decimal("9" * 5000)


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
def test_a_constant_that_is_not_json_is_named(constant):
    text = b'["\\udc88", {"x": %b}]' % constant.encode()
    for read in (jsontext.loads, jsontext.canonical, lambda text: jsontext.decode(NAMED, named(text))):
        with pytest.raises(InvalidRequest, match=f"{constant.lstrip('-')} is not JSON"):
            read(text)


@pytest.mark.parametrize("text", [b"", b"[1,]", b'"\xff"', rb'"\udcxx"', b'"a\nb"', b"01", b"{} {}"])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(InvalidRequest):
        jsontext.canonical(bytes(jsontext.decode(NAMED, named(text)).value))


def test_a_lone_surrogate_cannot_stand_in_a_name():
    with pytest.raises(InvalidRequest, match="lone surrogate"):
        jsontext.decode(NAMED, rb'{"name":"\udc88","value":1}')


def test_a_missing_field_is_named_even_beside_a_lone_surrogate():
    with pytest.raises(InvalidRequest, match="`name`"):
        jsontext.decode(NAMED, rb'{"value":"\udc88"}')


@pytest.mark.parametrize("extra", ["1", r'"\udc88"'])
def test_the_canonical_form_ignores_key_order_and_spacing_only(extra):
    form = jsontext.canonical(f'{{"b":{extra},"a":[1,2]}}'.encode())
    assert form == jsontext.canonical(f'{{ "a": [1, 2],\n"b": {extra} }}'.encode())
    assert form != jsontext.canonical(f'{{"b":{extra},"a":[2,1]}}'.encode())


def test_nesting_is_allowed_up_to_its_limit():
    assert jsontext.canonical(b"[" * 200 + b"]" * 200)
    with pytest.raises(TooLarge):
        jsontext.canonical(b"[" * 201 + b"]" * 201)


@pytest.mark.parametrize("opening", [b"", rb'["\udc88",'])
def test_very_deep_nesting_is_too_large_and_no_crash(opening):
    text = opening + b"[" * 100_000
    for read in (jsontext.loads, jsontext.canonical, lambda text: jsontext.decode(NAMED, named(text))):
        with pytest.raises(TooLarge):
            read(text)


@pytest.mark.parametrize("value", [float("nan"), {1, 2}, b"bytes"])
def test_dumps_refuses_what_json_cannot_hold(value):
    with pytest.raises(InvalidRequest):
        jsontext.dumps([value])


def test_many_tiny_values_are_checked_without_being_built():
    text = b"[" + b"{}," * 600_000 + rb'"\udc88"]'
    tracemalloc.start()
    try:
        jsontext.canonical(bytes(jsontext.decode(NAMED, named(text)).value))
        with pytest.raises(InvalidRequest, match="NaN"):
            jsontext.canonical(text[:-1] + b",NaN]")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * len(text)
