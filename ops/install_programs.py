"""Gets the programs that `make` needs and this machine lacks, and says so.

conda-forge comes first, because it needs no root and changes nothing outside `.tools`. What it lacks, or
everything on a machine with no conda client, comes from the system's packages.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from cellq_core.errors import SetupError
from cellq_ops.redis_server import find_redis

TOOLS = Path(__file__).resolve().parents[1] / ".tools"


@dataclass(frozen=True)
class Program:
    # Any one of these on PATH will do.
    commands: tuple[str, ...]
    conda: str | None
    apt: str | None
    dnf: str | None
    brew: str | None


PROGRAMS = {
    "redis": Program(("redis-server", "valkey-server"), "redis-server>=7", "redis-server", "valkey", "redis"),
    "seaweedfs": Program(("weed",), "seaweedfs>=4.18", None, None, "seaweedfs"),
    "docker-compose": Program(("docker-compose",), "docker-compose>=2", None, None, "docker-compose"),
    "postgresql": Program(("initdb",), "postgresql", "postgresql", "postgresql-server", "postgresql"),
    "openssl": Program(("openssl",), "openssl", "openssl", "openssl", "openssl"),
    "nginx": Program(("nginx",), "nginx", "nginx", "nginx", "nginx"),
    "faketime": Program(("faketime",), None, "faketime", "libfaketime", "libfaketime"),
    "node": Program(("npm",), "nodejs>=20", "npm", "npm", "node"),
    "chromium": Program(
        ("chromium", "chromium-browser", "google-chrome"), None, "chromium", "chromium", None
    ),
}
# Where Debian keeps server programs that are not on a user's PATH, under /usr.
OFF_PATH = {"postgresql": "lib/postgresql/*/bin", "nginx": "sbin"}


def is_present(name: str) -> bool:
    if name == "redis":
        try:
            return bool(find_redis())
        except SetupError:
            return False
    return any(map(shutil.which, PROGRAMS[name].commands))


def plan(name: str) -> tuple[str, list[list[str]]]:
    """Where the program will come from, and the commands that get it."""
    program = PROGRAMS[name]
    conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if program.conda and conda:
        options = ["--yes", "--quiet", "--override-channels", "--channel", "conda-forge"]
        command = [conda, "create", *options, "--prefix", str(TOOLS / name), program.conda]
        return f"conda-forge, into .tools/{name}", [command]
    root = [] if os.geteuid() == 0 else ["sudo"]
    if program.apt and shutil.which("apt-get"):
        apt = [*root, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        install = [*apt, "install", "--yes", "--no-install-recommends", program.apt]
        return "the system's packages, with apt-get", [[*apt, "update"], install]
    if program.dnf and shutil.which("dnf"):
        return "the system's packages, with dnf", [[*root, "dnf", "install", "--assumeyes", program.dnf]]
    if program.brew and shutil.which("brew"):
        return "Homebrew", [["brew", "install", program.brew]]
    other_way = ", or install micromamba and run this again" if program.conda else ""
    sys.exit(f"{name} is missing, and no package manager here has it: put it on PATH{other_way}.")


def install(name: str) -> None:
    source, commands = plan(name)
    print(f"Found no usable {name}: installing it from {source}.", flush=True)
    # What an interrupted attempt left behind would stop this one.
    shutil.rmtree(TOOLS / name, ignore_errors=True)
    for command in commands:
        if not shutil.which(command[0]) or subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"`{' '.join(command)}` failed: install {name} yourself, and put it on PATH.")
    if name in OFF_PATH and not is_present(name):
        for folder in sorted(Path("/usr").glob(OFF_PATH[name]))[-1:]:
            (TOOLS / name).mkdir(parents=True, exist_ok=True)
            (TOOLS / name / "bin").symlink_to(folder)
    if not is_present(name):
        sys.exit(f"The {name} from {source} is not usable: install micromamba and run this again.")


def main(names: list[str]) -> None:
    os.environ["PATH"] = os.pathsep.join([*(str(TOOLS / name / "bin") for name in names), os.environ["PATH"]])
    for name in names:
        if not is_present(name):
            install(name)


if __name__ == "__main__":
    main(sys.argv[1:])
