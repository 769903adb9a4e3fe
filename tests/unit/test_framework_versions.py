"""The adapters rely on their frameworks' internals, so each allows only the minor version that is tested."""

import ast
import json
import tomllib
from importlib import import_module
from importlib.metadata import version

from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.programs import ROOT

EXTRAS = "langgraph", "openai-agents", "claude", "adk", "pydantic-ai"
FRAMEWORKS = "langgraph", "agents", "claude_agent_sdk", "google", "pydantic_ai"


def test_no_framework_may_be_a_later_minor_version_than_the_tested_one():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for required in (Requirement(line) for extra in EXTRAS for line in extras[extra]):
        tested = Version(version(required.name))
        assert tested in required.specifier
        assert f"{tested.major}.{tested.minor + 1}" not in required.specifier, required


def test_nor_may_the_sdk_for_typescript():
    package = json.loads((ROOT / "client/typescript/package.json").read_text())
    tested = Version(package["devDependencies"]["@openai/agents-core"])
    assert package["peerDependencies"]["@openai/agents-core"].endswith(f" <{tested.major}.{tested.minor + 1}")


def test_a_private_name_is_imported_only_if_the_framework_has_no_public_one():
    imports = [
        (node.module, alias.name)
        for path in (ROOT / "client/cellq/adapters").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if "._" in f"{node.module}.{alias.name}"
    ]
    assert imports
    for module, name in imports:
        assert module.split(".")[0] in FRAMEWORKS, f"{module} has no upper bound"
        assert not hasattr(import_module(module.split("._")[0]), name.lstrip("_")), (module, name)
