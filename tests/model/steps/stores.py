"""LangGraph's store, whose items have owners of their own."""

from tests.model import checks
from tests.model.checks import exact
from tests.model.model import STORE_ID, Store
from tests.model.step import step

_NAMESPACES = ("users",), ("users", "é😀/%"), ("n" * 1000, "x")
_KEYS = "seat", "", "\0\ud800", "k" * 2000


def _items(s):
    cell = s.space.cells.get(STORE_ID)
    return cell.content.items if cell else {}


@step(3)
def put_item(s):
    name, value, caller_id = (s.pick(_NAMESPACES), s.pick(_KEYS)), s.values.object(), s.caller()
    s.access.store(caller_id).put(*name, value)
    s.space.get_or_create(STORE_ID, kind="documents").content.items[name] = value, caller_id


@step(2)
def get_item(s):
    name = s.pick(_NAMESPACES), s.pick(_KEYS)
    item = s.access.store().get(*name)
    assert exact(item and item.value) == exact(_items(s).get(name, [None])[0])


@step(1)
def delete_item(s):
    name = s.pick(_items(s))
    s.access.store().delete(*name)
    del _items(s)[name]


@step(1)
def list_items(s):
    cell, _ = s.live(Store)
    checks.check_items(s, cell.content)
    assert s.access.store().list_namespaces() == sorted({namespace for namespace, _ in cell.content.items})
