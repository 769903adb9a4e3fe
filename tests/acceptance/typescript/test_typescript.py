"""The TypeScript client: its own tests, its package, its page of the docs and its example."""

import re
import subprocess

import httpx
import pytest
from playwright.sync_api import expect

from cellq import Client
from cellq_core import __version__
from cellq_ops.data_dir import DataDir
from tests.acceptance.console.browser import chromium
from tests.support.programs import ROOT, clean_env, find_program, free_port, spawn, wait_until
from tests.support.stack import Stack

PACKAGE = ROOT / "client/typescript"
PROGRAM = """
import { Client, type CellEvent } from "cellq";
const cell = new Client("URL", { api_key: "KEY" }).cell("packed");
const event: CellEvent = await cell.append("note", { text: "Hi" });
await cell.commit([{ op: "append", event_type: "note", payload: 1 }], { create: {} });
for await (const { sequence } of await cell.stream({ since: event.sequence })) {
  console.log(sequence);
  break;
}
// @ts-expect-error
export const misspelt = () => cell.append("note", 1, { expectedSequence: 0 });
// @ts-expect-error
export const incomplete = () => cell.commit([{ op: "append", payload: 1 }]);
export const remember = (client: Client) => client.call("post", "/v1/memories", { body: { content: "Tea" } });
"""


def run(program, *args, cwd=PACKAGE, env=None, **options):
    local = PACKAGE / "node_modules/.bin" / program
    command = [local if local.exists() else find_program(program), *args]
    done = subprocess.run(
        command, cwd=cwd, env=env or clean_env(), capture_output=True, text=True, timeout=200, **options
    )
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def tarball(tmp_path_factory):
    """Packing also builds `dist`."""
    run("npm", "pack", "--pack-destination", folder := tmp_path_factory.mktemp("packed"))
    return folder / f"cellq-{__version__}.tgz"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, tarball):
    """A stack with a key, which lets the example's page in."""
    port = free_port()
    with Stack(
        tmp_path_factory.mktemp("typescript") / "data", CELLQ_CORS_ORIGINS=f"http://127.0.0.1:{port}"
    ) as stack:
        key = stack.cli("keys", "create").stdout.strip()
        wait_until(
            lambda: httpx.get(f"{stack.url}/api/v1/cells", trust_env=False).status_code == 401, "the key"
        )
        stack.env |= {
            "CELLQ_API_KEY": key,
            "PORT": str(port),
            "PROCESSES_FILE": str(DataDir(stack.data).processes),
        }
        yield stack


def test_its_types_are_those_of_the_gateway(keyed):
    headers = {"authorization": f"Bearer {keyed.env['CELLQ_API_KEY']}"}
    document = httpx.get(f"{keyed.url}/openapi.json", headers=headers, trust_env=False).text
    is_current = run("openapi-typescript", input=document) == (PACKAGE / "src/schema.ts").read_text()
    assert is_current, "Run `make types`."


@pytest.mark.parametrize("file", sorted(PACKAGE.glob("test/*.test.js")), ids=lambda path: path.name)
def test_its_own_tests_pass(keyed, file):
    """A process that a timer or a connection kept alive would not end."""
    said = run("node", "--test-reporter=tap", file, env=keyed.env)
    assert f"# pass {len(re.findall(r'^test[(]', file.read_text(), re.MULTILINE))}\n" in said


def test_its_tarball_installs_checks_types_and_runs_elsewhere(keyed, tarball, tmp_path):
    (tmp_path / "package.json").write_text('{"type": "module"}')
    (tmp_path / "main.ts").write_text(
        PROGRAM.replace("URL", keyed.url).replace("KEY", keyed.env["CELLQ_API_KEY"])
    )
    run("npm", "install", "--offline", "--no-audit", tarball, cwd=tmp_path)
    run("tsc", "--strict", "--module", "nodenext", "--target", "es2022", "main.ts", cwd=tmp_path)
    assert run("node", "main.js", cwd=tmp_path) == "2\n"


def test_the_snippets_of_its_page_run(keyed):
    blocks = re.findall(
        r"^```js\n(.*?)^```", (ROOT / "docs/typescript.md").read_text(), re.MULTILINE | re.DOTALL
    )
    program = "\n".join(blocks).replace("http://127.0.0.1:8080", keyed.url)
    assert run("node", "--input-type=module", input=program, env=keyed.env).splitlines() == [
        "Hi",
        "chat-1",
        "Hello",
    ]


def test_the_examples_reply_streams_in_and_survives_a_reload(keyed, tmp_path):
    server = spawn([find_program("node"), PACKAGE / "example/server.js"], tmp_path / "log", keyed.env)
    try:
        wait_until(lambda: "Open" in (tmp_path / "log").read_text(), (tmp_path / "log").read_text)
        with chromium() as browser, Client(keyed.url, api_key=keyed.env["CELLQ_API_KEY"]) as client:
            page, question = browser.new_page(), "<b>Is</b> " + "this " * 30 + "kept?"
            page.goto(f"http://127.0.0.1:{keyed.env['PORT']}/#one")
            page.get_by_label("Message").fill(question)
            page.get_by_role("button").click()
            expect(page.locator(".streaming")).to_contain_text("You asked: <b>Is</b>", timeout=30_000)
            page.reload()
            expect(page.locator(".streaming")).to_contain_text("kept? Each", timeout=30_000)
            part = page.locator(".reply").text_content()
            expect(page.locator(".streaming")).to_have_count(0, timeout=30_000)
            asked, reply = (message.content for message in client.cell("web-chat/one").messages())
            assert (asked, reply.startswith(part)) == (question, True)
            assert page.locator("p").all_text_contents() == [question, reply, ""]
    finally:
        server.kill()
        server.wait()
