"""Progress bars. They show on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console


def progress_bar(amount: progress.ProgressColumn) -> progress.Progress:
    return progress.Progress(
        *("{task.description}", progress.BarColumn(), amount, progress.TimeElapsedColumn()),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def counting(description: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how many are done, and their total."""
    with progress_bar(progress.MofNCompleteColumn()) as shown:
        task = shown.add_task(description, total=None)
        yield lambda done, total: shown.update(task, completed=done, total=total)
