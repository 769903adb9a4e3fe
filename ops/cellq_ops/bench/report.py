"""A run's report, as tables for people."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from cellq_ops.bench.plan import Figures, Target
from cellq_ops.printing import print_table, printable


def _show(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_show(item)}" for name, item in value.items())
    if isinstance(value, list):
        return " ".join(map(_show, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.2f}"
    return str(value)


def _target(verdict: Figures | None) -> str:
    if verdict is None:
        return ""
    return f"{Target(verdict['bound'], verdict['at_most'])}: {'met' if verdict['met'] else 'MISSED'}"


def _comparison_rows(report: Figures) -> Iterator[list[str | None]]:
    for name, figures in report["comparisons"].items():
        verdict = report["targets"].get(name) or report["targets"].get(f"{name}_over_peer")
        peer = [_show(figures["postgres"]), _show(verdict["value"]), _target(verdict)] if verdict else []
        yield [name, figures["unit"], _show(figures["cellq"]), *peer]


def _cpu_rows(report: Figures) -> Iterator[list[str]]:
    for name, figures in report["comparisons"].items():
        for side, turns in figures["rounds"].items():
            each, cores = (
                {role: median(turn[kind][role] for turn in turns) for role in turns[0][kind]}
                for kind in ("cpu_us_each", "cores")
            )
            busy = {role: round(us) for role, us in each.items() if round(us)}
            stray = cores["other_side"] + cores["rest_of_machine"]
            shares = [_show(share) for share in (cores["load_generator"], sum(cores.values()) - stray, stray)]
            yield [name, side, *shares, _show(busy)]


def _figure_rows(report: Figures, prefix: str, figures: Figures) -> Iterator[list[str]]:
    for name, value in figures.items():
        path = f"{prefix}.{name}"
        if isinstance(value, dict) and any(isinstance(item, dict) for item in value.values()):
            yield from _figure_rows(report, path, value)
        elif verdict := report["targets"].get(path):
            yield [path, f"{_show(value)} ({_target(verdict)})"]
        else:
            yield [path, _show(value)]


def print_report(report: Figures) -> None:
    for part in ("machine", "versions"):
        print(f"{part.capitalize()}: {_show(report[part])}")
    if report["comparisons"]:
        print(
            f"\nRounds: {report['setup']['rounds']}. Figures are medians; a ratio is cellq's over the peer's."
        )
        peer = ["POSTGRESQL", "RATIO", "TARGET"] if report["ratios"] else []
        print_table(["MEASURE", "UNIT", "CELLQ", *peer], _comparison_rows(report))
        print("\nCores used by the load generator, by the side with its generator, and by all else.")
        print_table(
            ["MEASURE", "SIDE", "GENERATOR", "ALL", "ELSE", "CPU MICROSECONDS EACH"], _cpu_rows(report)
        )
    for name, figures in report["measures"].items():
        print()
        print_table(["FIGURE", "VALUE"], _figure_rows(report, name, figures))
    print()
    for side, stored in report["stored"].items():
        if not stored["problems"]:
            print(
                f"{side} holds all {stored['events']:,} events that it acknowledged, in {stored['cells']:,} "
                f"cells; read back: {stored['events_read_back']:,} events, {stored['threads']} threads."
            )
    for kind in ("warning", "failure"):
        for sentence in report[f"{kind}s"]:
            print(f"{kind.capitalize()}: {printable(sentence)}")
