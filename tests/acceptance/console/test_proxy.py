"""The console through a real nginx that decodes and normalises paths."""

import pytest

from tests.support.nginx import nginx


@pytest.fixture(scope="module")
def proxy(stack, tmp_path_factory):
    with nginx(tmp_path_factory.mktemp("nginx"), stack.url, "/cellq") as url:
        yield url


def test_a_cell_with_slashes_in_its_id_opens_and_is_followed(console, proxy, cell_named, name):
    cell_named(name).say("Another", "cell's", "history")
    cell = cell_named(f"é?>~//../{name}/events")
    cell.say("Hello")
    console.url = proxy
    console.open_cell(cell.id)
    console.expect_sequences([1])
    cell.say("Again")
    console.expect_sequences([1, 2])
