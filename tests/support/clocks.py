"""Wrong clocks for single processes. Their monotonic clocks stay right."""

import subprocess

from tests.support.programs import find_program


class RedisClock:
    """A Redis with `settings` in its environment has this clock, by libfaketime."""

    def __init__(self, path):
        self._path = path
        self.set(0)
        shown = [find_program("faketime"), "-m", "now", "printenv", "LD_PRELOAD"]
        self.settings = {
            "LD_PRELOAD": subprocess.run(shown, capture_output=True, text=True, check=True).stdout.strip(),
            "FAKETIME_TIMESTAMP_FILE": str(path),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }

    def set(self, ahead_seconds):
        new = self._path.with_suffix(".new")
        new.write_text(f"{ahead_seconds:+}\n")
        new.replace(self._path)


def python_ahead_by(seconds, folder):
    """The settings for a Python process with a wrong clock. Under libfaketime, `time.sleep` fails."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(
        "import time\n"
        "real = time.time_ns\n"
        f"time.time_ns = lambda: real() + {seconds} * 10**9\n"
        "time.time = lambda: time.time_ns() / 10**9\n"
    )
    return {"PYTHONPATH": str(folder)}
