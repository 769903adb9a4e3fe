"""A whole run: which measures it takes, and the report that it makes of them."""

import asyncio
import gc
import platform
import re
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import aclosing, suppress
from dataclasses import asdict
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter

import uvloop

from cellq_core import __version__
from cellq_core.errors import InvalidRequest, SetupError
from cellq_ops.bench import (
    comparisons,
    fleet_comparisons,
    fleet_load,
    fleet_recovery,
    machine,
    queues,
    scale_bucket,
    scale_cells,
    scale_load,
    snapshots,
)
from cellq_ops.bench.comparisons import Comparison
from cellq_ops.bench.lab import Lab, Measure, describe_error, say
from cellq_ops.bench.plan import PERIOD_SECONDS, Figures, Plan, Target, at_most
from cellq_ops.bench.programs import isolate_environment
from cellq_ops.bench.workload import make_corpus, read_corpus
from cellq_ops.redis_server import find_redis
from cellq_worker.shard.pool import raise_descriptor_limit
from cellq_worker.storage.litestream import find_binary

_PACKAGES = ("apsw", "uvicorn", "uvloop", "langgraph")
_PEER_PACKAGES = ("asyncpg", "fastapi", "psycopg", "langgraph-checkpoint-postgres")
# Time for a measure's preparations, beside a multiple of its intervals.
_SPARE_SECONDS = 900


async def _memory(lab: Lab) -> Figures:
    from cellq_ops.bench.memory import measure

    stack = await lab.stack("memory")
    return await asyncio.to_thread(measure, stack.url, lab.plan.trial, stack.redis_url)


COMPARISONS = [*fleet_comparisons.COMPARISONS, *comparisons.COMPARISONS]
FLEET = [
    *fleet_load.MEASURES,
    scale_bucket.TRICKLE,
    *fleet_recovery.MEASURES,
    queues.MEASURE,
    snapshots.MEASURE,
]
SCALE = [*scale_cells.MEASURES, *scale_load.MEASURES, scale_bucket.LARGE_CELL]
MEMORY = Measure(
    "memory", _memory, {"one_of_many_p95_ms": at_most(25)}, lambda plan: plan.size(_SPARE_SECONDS)
)
_ALL: list[Comparison | Measure] = [*COMPARISONS, *FLEET, *SCALE, MEMORY]


def choose(
    only: Sequence[str], peers: bool, fleet: bool, scale: bool, memory: bool
) -> list[Comparison | Measure]:
    names = [measure.name for measure in _ALL]
    if unknown := [name for name in only if name not in names]:
        raise InvalidRequest(f"There is no measure {unknown[0]!r}; there are {', '.join(names)}.")
    if only:
        return [measure for measure in _ALL if measure.name in only or (memory and measure is MEMORY)]
    compared = COMPARISONS if peers or not (fleet or scale or memory) else []
    if compared and not peers and not find_spec("langgraph"):
        say("Leaving out the LangGraph measures, which need the `langgraph` extra.")
        compared = [comparison for comparison in compared if "langgraph" not in comparison.name]
    return [*compared, *(FLEET if fleet else []), *(SCALE if scale else []), *([MEMORY] if memory else [])]


def _program_version(*command: str) -> str:
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return next(iter(re.findall(r"\d+\.\d+\.\d+", output)), "unknown")


def _versions(peers: bool) -> dict[str, str]:
    versions = {
        "cellq": __version__,
        "python": platform.python_version(),
        "redis": _program_version(find_redis(), "--version"),
        "litestream": _program_version(str(find_binary(None)), "version"),
    }
    for package in _PACKAGES + (_PEER_PACKAGES if peers else ()):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _require_peers() -> None:
    try:
        postgres = import_module("cellq_ops.bench.postgres")
    except ModuleNotFoundError:
        raise SetupError(
            "--peers needs the `bench` extra: in cellq's source folder, run `pip install '.[bench]'`."
        ) from None
    postgres.find_postgres()


def _make_folder(data: Path | None) -> "tempfile.TemporaryDirectory[str]":
    # /tmp is often in memory, where an fsync costs nothing.
    parent = (data or Path("/var/tmp")).resolve()
    if machine.file_system(parent) in ("tmpfs", "ramfs"):
        raise SetupError(
            f"{parent} is in memory, so nothing would be durable: pass --data a folder on a disk."
        )
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="cellq-bench-", dir=parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise SetupError(f"Cannot keep data in {parent} ({error.strerror}): pass another --data.") from None


def _verdict(target: Target, value: float) -> Figures:
    return {**asdict(target), "value": value, "met": target.is_met(value)}


def _record(report: Figures, measure: Comparison | Measure, figures: Figures) -> None:
    if isinstance(measure, Measure):
        report["measures"][measure.name] = figures
        for name, target in measure.targets.items():
            report["targets"][f"{measure.name}.{name}"] = _verdict(target, figures[name])
        return
    report["comparisons"][measure.name] = figures
    if "postgres" in figures:
        ratio = report["ratios"][measure.ratio_name] = figures["cellq"] / figures["postgres"]
        report["targets"][measure.ratio_name] = _verdict(measure.target, ratio)
    if grew := sum(turn.get("backlog_grew", False) for turn in figures["rounds"]["cellq"]):
        report["warnings"].append(f"{measure.name}: cellq's backlog grew in {grew} of its rounds.")


async def _take_all(lab: Lab, measures: Sequence[Comparison | Measure], report: Figures) -> None:
    task = asyncio.current_task()
    assert task
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, a hang-up stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with aclosing(lab):
        for measure in measures:
            say(f"Measuring {measure.name}.")
            seconds = _SPARE_SECONDS + 10 * lab.plan.seconds * lab.plan.rounds
            seconds += measure.extra_seconds(lab.plan) if isinstance(measure, Measure) else 0
            try:
                async with asyncio.timeout(seconds):
                    _record(report, measure, await measure.take(lab))
            except SetupError as error:
                if not (report["comparisons"] or report["measures"]):
                    raise
                report["failures"].append(f"{measure.name}: {error}")
            except Exception as error:
                # The other measures are still worth having, on servers that this one has not upset.
                report["failures"].append(f"{measure.name}: {describe_error(error)}")
                say(f"  failed: {describe_error(error)}")
                await lab.finish()
            report["warnings"] += [f"{measure.name}: {sentence}" for sentence in lab.warnings]
            lab.warnings.clear()
        await lab.finish()


def run(plan: Plan, measures: Sequence[Comparison | Measure]) -> Figures:
    """Raises `asyncio.CancelledError` after a signal, once the servers have stopped."""
    began = perf_counter()
    isolate_environment()
    raise_descriptor_limit()
    if plan.peers:
        _require_peers()
    corpus = read_corpus(plan.transcripts) if plan.transcripts else make_corpus()
    report: Figures = {"ratios": {}, "targets": {}, "comparisons": {}, "measures": {}}
    report |= {"warnings": [], "failures": [], "versions": _versions(plan.peers)}
    if plan.trial:
        report["warnings"].append(
            f"With --seconds under {PERIOD_SECONDS:g}, sizes shrink and replication is left out: "
            "these figures show only that the benchmark runs."
        )
    with _make_folder(plan.data) as name:
        folder = Path(name)
        # PostgreSQL may run as another user. Each server's own folder is private.
        folder.chmod(0o711)
        report["machine"] = machine.describe(folder)
        lab = Lab(plan, corpus, folder)
        # Collections would walk the corpus and every imported module, in the middle of timed calls.
        gc.freeze()
        try:
            uvloop.run(_take_all(lab, measures, report))
        finally:
            gc.unfreeze()
    if lab.postgres_settings:
        report["versions"]["postgres"] = lab.postgres_settings.pop("server_version")
    for side, stored in lab.stored.items():
        report["failures"] += [f"{side}: {problem}" for problem in stored.problems[:10]]
    return report | {
        "stored": {side: asdict(stored) for side, stored in lab.stored.items()},
        "setup": {
            "seconds": plan.interval_seconds(),
            "rounds": plan.rounds,
            "events": "transcripts" if plan.transcripts else "generated",
            "mean_payload_bytes": corpus.mean_payload_bytes(),
            "postgres": lab.postgres_settings,
        },
        "run_seconds": perf_counter() - began,
    }
