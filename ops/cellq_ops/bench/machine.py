"""The machine: its description, its disk, and the CPU and memory that processes use on it."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path

import psutil

from cellq_ops.bench.plan import Figures


def family(pid: int) -> list[psutil.Process]:
    """A process, then all that run under it."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def own_cpu_seconds(pid: int) -> float:
    with suppress(psutil.NoSuchProcess):
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return 0


def family_cpu_seconds(pid: int) -> float:
    """Includes children that have ended, such as restores."""
    seconds = 0.0
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def resident_mb(processes: list[psutil.Process]) -> float:
    size_bytes = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            size_bytes += process.memory_info().rss
    return size_bytes / 1e6


def resident_mb_with_children(pid: int) -> tuple[float, float]:
    """That of a process, and that of all that run under it."""
    processes = family(pid)
    return resident_mb(processes[:1]), resident_mb(processes[1:])


def busy_seconds() -> float:
    """The CPU time of everything on the machine, with what a hypervisor took from it."""
    times = psutil.cpu_times()._asdict()
    return float(sum(times.get(kind, 0) for kind in ("user", "nice", "system", "irq", "softirq", "steal")))


def file_system(path: Path) -> str:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"


def describe(folder: Path) -> Figures:
    processor = platform.processor()
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            processor = found[1]
    return {
        "processor": processor or platform.machine(),
        "cores": os.cpu_count(),
        "memory_gb": psutil.virtual_memory().total / 1e9,
        "system": f"{platform.system()} {platform.release()}",
        "file_system": file_system(folder),
        "load_average_at_start": os.getloadavg()[0],
    }
