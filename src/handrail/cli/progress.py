"""The progress of a long command, as a bar on a terminal and as an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from handrail.cli.options import note

_LOG_SECONDS = 30


@contextmanager
def show_bar() -> Iterator[Callable[[int, int, str, str], None]]:
    """Yield a callback that takes how much is done, the total, the bar's caption and the line for a log.

    The bar appears at the first report, which comes after the model has loaded.
    """
    from rich import progress
    from rich.console import Console

    console, logged = Console(stderr=True), time.monotonic()
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.description}",
        progress.TimeRemainingColumn(),
    )
    bar = progress.Progress(*columns, console=console, refresh_per_second=2, disable=not console.is_terminal)

    def report(done: int, total: int, caption: str, line: str) -> None:
        nonlocal logged
        if not bar.task_ids:
            bar.add_task("", total=total, completed=done)
            bar.start()
        bar.update(bar.task_ids[0], total=total, completed=done, description=caption)
        if bar.disable and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            note(line)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


@contextmanager
def show_stages() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that takes a stage's name, how much of it is done, and its total."""
    with show_bar() as report:
        yield lambda stage, done, total: report(done, total, stage, f"{stage}: {done:,} of {total:,}.")
