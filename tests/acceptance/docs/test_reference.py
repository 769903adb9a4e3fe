"""The reference pages name all that the code has, and their links lead somewhere."""

import pkgutil
import re
from importlib import import_module

import pytest

from cellq_core.api.base import CELLS
from cellq_core.settings import EnvSettings
from cellq_gateway.routing import route_table
from tests.support.programs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def family(kind):
    return [kind, *(member for child in kind.__subclasses__() for member in family(child))]


def test_the_settings_page_has_every_setting_and_no_other():
    for package in map(import_module, ("cellq_core", "cellq_worker", "cellq_gateway")):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)
    settings = {f"CELLQ_{name.upper()}" for kind in family(EnvSettings) for name in kind.model_fields}
    documented = set(re.findall(r"CELLQ_[A-Z_]+", (ROOT / "docs/settings.md").read_text()))
    assert documented == settings | {"CELLQ_URL", "CELLQ_API_KEY"}


def test_every_route_is_on_a_page():
    def shape(path):
        return re.sub(r"\{\w+\}", "{}", path)

    text = shape("".join(page.read_text() for page in PAGES))
    paths = {
        route.path.removeprefix(CELLS).removeprefix("/v1") for route in route_table() if route.documented
    }
    assert [path for path in paths if path and f"{shape(path)}`" not in text] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
