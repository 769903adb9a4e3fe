"""`snippets.py PAGE` runs a page's snippets from top to bottom, against the servers in the environment.

Python blocks share one namespace and may use `await`. A shell block runs if it uses only `curl` and the
data commands of `cellq`; shell blocks share their variables. A stream is followed for a moment, then left.
"""

import ast
import asyncio
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

DATA_COMMANDS = {
    "import",
    "export",
    "ls",
    "show",
    "tail",
    "fork",
    "restore",
    "rm",
    "trash",
    "undelete",
    "memory",
    "changes",
    "search",
    "queues",
    "wake",
    "work",
    "lock",
}
FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
HERE_DOCUMENT = re.compile(r"<<-?\s*['\"]?(\w+)['\"]?([^\n]*)\n.*?^\1$", re.MULTILINE | re.DOTALL)
PRELUDE = """
set -aeuo pipefail
[ ! -f .variables ] || . ./.variables
trap 'export -p > .variables' EXIT
curl() {
  local options=(--silent --show-error --fail --noproxy '*' --connect-to "::${CELLQ_URL#http://}")
  case "$*" in
    */stream*) command curl "${options[@]}" --max-time 1 "$@" || [ $? = 28 ] ;;
    *) command curl "${options[@]}" "$@" ;;
  esac
}
cellq() {
  case "$*" in
    *--no-follow*) command cellq "$@" ;;
    tail*) timeout 3 cellq "$@" || [ $? = 124 ] ;;
    *) command cellq "$@" ;;
  esac
}
"""


def uses_only_data_commands(script):
    script = HERE_DOCUMENT.sub(r"\2", script).replace("\\\n", " ")
    words = shlex.shlex(re.sub(r"(?m)(^| )#( .*)?$", "", script), posix=True, punctuation_chars="();|&\n")
    words.whitespace, words.whitespace_split, words.commenters = " \t", True, ""
    commands = [[]]
    for word in words:
        if word and not word.strip("();|&\n"):
            commands.append([])
        elif commands[-1] or not re.match(r"\w+=", word):
            commands[-1].append(word)
    commands = [command for command in commands if command]
    return bool(commands) and all(
        program == "curl" or (program == "cellq" and DATA_COMMANDS.intersection(rest[:1]))
        for program, *rest in commands
    )


def runnable(text):
    """The line, language and code of each block that is to run."""
    for fence in FENCE.finditer(text):
        language, code = fence[2], textwrap.dedent(fence[3])
        if language == "python" or (language == "sh" and uses_only_data_commands(code)):
            yield text.count("\n", 0, fence.start(3)), language, code


def keep_to_the_stack(event, arguments):
    address = arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and f"http://{address[0]}:{address[1]}" != os.environ["CELLQ_URL"]:
        raise RuntimeError(f"A snippet connects to {address}; mark it as text if it must not run.")


def main(page):
    text = page.read_text().replace("http://127.0.0.1:8080", os.environ["CELLQ_URL"])
    text = text.replace("redis://127.0.0.1:6379", os.environ["CELLQ_REDIS_URL"])
    sys.addaudithook(keep_to_the_stack)
    namespace = {"__name__": "__main__"}
    with asyncio.Runner() as runner:
        for line, language, code in runnable(text):
            if language == "sh":
                if subprocess.run(["bash", "-c", PRELUDE + code]).returncode:
                    sys.exit(f"The block at {page}:{line} failed.")
                continue
            program = compile("\n" * line + code, page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if awaiting := eval(program, namespace):
                runner.run(awaiting)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
