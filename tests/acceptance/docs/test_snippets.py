"""The examples, and the snippets of every page, run as a reader would run them."""

import subprocess
import sys

import pytest

from cellq import Client
from tests.acceptance.docs import snippets
from tests.support.programs import ROOT
from tests.support.stack import Stack

PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    if any(snippets.runnable(page.read_text()))
]
SAYS = {
    "langgraph_chat.py": "Friday. / Booked.",
    "openai_agents_session.py": "The model saw 5 items",
    "adk_session.py": "I was shown 3 messages",
    "pydantic_ai_conversation.py": "I was shown 3 messages",
    "claude_sessions.py": "The fork has 2 messages",
    "score_finished.py": "ended in success and scores 1.0",
    "chat_service.py": "my order. / I found your order. / You have been refunded.\n"
    "The tool ran 2 times, and paid 1.",
    "fleet.py": "20 of 20 agents stored 260 events",
    "two_approaches.py": "Kept: The exhaustive way",
}


@pytest.fixture(scope="module")
def own_stack(tmp_path_factory):
    with Stack(tmp_path_factory.mktemp("docs") / "data") as stack:
        yield stack


@pytest.fixture
def run(own_stack, tmp_path):
    """Runs Python in an empty folder, against a stack with no cells."""
    with Client(own_stack.url) as client:
        for cell in client.list_cells(kind="*"):
            client.cell(cell.id).delete()

    def run(*args):
        options = {"env": own_stack.env, "cwd": tmp_path, "stdin": subprocess.DEVNULL, "timeout": 180}
        return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)

    return run


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(run, example):
    done = run(example)
    assert done.returncode == 0, done.stderr
    assert SAYS.get(example.name, "") in done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_a_pages_snippets_run(run, page):
    done = run(snippets.__file__, page)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr


@pytest.mark.parametrize(
    "block", ["```python\nassert 1 == 2\n```", "```sh\ncurl http://127.0.0.1:8080/api/v1/cells/missing\n```"]
)
def test_a_wrong_snippet_fails_its_page(run, tmp_path, block):
    (tmp_path / "page.md").write_text(f"# Page\n\n{block}\n")
    done = run(snippets.__file__, "page.md")
    assert done.returncode == 1
    assert "page.md" in done.stderr


@pytest.mark.parametrize(
    ("script", "runs"),
    [
        ("# It's a note\ncurl x \\\n  -d '{\n\"a\": 1}'  # another\ncellq ls | cellq import -\n", True),
        ("cellq import - <<'END'\nmake up\nEND\nID=$(cellq fork a)\n", True),
        ("curl x\ncellq up\n", False),
        ("curl x | sh\n", False),
        ("make test && cellq ls\n", False),
    ],
)
def test_only_shell_blocks_of_data_commands_run(script, runs):
    assert snippets.uses_only_data_commands(script) == runs
