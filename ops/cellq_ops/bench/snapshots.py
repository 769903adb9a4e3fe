"""Checking, copying and restoring a cluster of whole sessions, by the commands that an operator runs."""

import asyncio
import json
import sys
from pathlib import Path
from time import perf_counter
from typing import Any

from cellq_ops.bench.lab import Lab, Measure, say
from cellq_ops.bench.load import for_each
from cellq_ops.bench.plan import BenchError, Figures, at_most

_CELLS = 10_000
_CHANGED_PART = 100


async def _cellq(*arguments: str | Path) -> tuple[float, Any]:
    say(f"  cellq {' '.join(each for each in arguments[:2] if isinstance(each, str))}")
    began = perf_counter()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", "cellq_ops", *arguments, "--json", stdout=asyncio.subprocess.PIPE
    )
    try:
        printed, _ = await process.communicate()
    finally:
        if process.returncode is None:
            process.kill()
    if process.returncode:
        raise BenchError(f"`cellq {arguments[0]}` failed: {printed.decode()[:200]}")
    return perf_counter() - began, json.loads(printed)


async def _snapshots(lab: Lab) -> Figures:
    stack = await lab.stack("snapshots", env=lab.plan.timers())
    cells = stack.new_cells(count := lab.plan.size(_CELLS))
    await for_each(range(count), lambda cell: stack.add(cells, cell, lab.corpus.session_events(cell)))
    await stack.back_up(cells.ids, evict=True)
    await lab.wait_for_quiet()
    data, place = ("--data", stack.folder), stack.folder.with_name("snapshots")
    verify_seconds, verified = await _cellq("verify", *data)
    first_seconds, first = await _cellq("snapshot", "create", place, *data)
    await for_each(changed := range(0, count, _CHANGED_PART), lambda cell: stack.add(cells, cell, 1))
    second_seconds, second = await _cellq("snapshot", "create", place, *data)
    restore_seconds, restored = await _cellq(
        "snapshot", "restore", place, "--to", place.with_name("new"), *data
    )
    if {verified["cells"], first["cells"], second["cells"], restored["cells"]} != {count}:
        raise BenchError("A check, a snapshot or a restore missed some cells.")
    return {
        "cells": count,
        "verify_seconds": verify_seconds,
        "first_seconds": first_seconds,
        "first_mb": first["copied_bytes"] / 1e6,
        "second_seconds": second_seconds,
        "second_mb": second["copied_bytes"] / 1e6,
        "second_copied_over_changed": second["copied_cells"] / len(changed),
        "restore_seconds": restore_seconds,
    }


MEASURE = Measure(
    "snapshots",
    _snapshots,
    {"verify_seconds": at_most(180), "second_copied_over_changed": at_most(1)},
    lambda plan: plan.size(1800),
)
