"""The progress bar of a tuning run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright.autotune.database.records import TaskInfo
from loopwright.autotune.formatting import counted, speed
from loopwright.autotune.search.budget import OnProgress


@contextmanager
def progress_bar(is_shown: bool) -> Iterator[OnProgress]:
    """Yields a function that redraws the bar. A refresh thread would disturb the timings."""
    if not is_shown:
        yield lambda *_: None
        return
    from rich.console import Console  # which `lw.compile` and the workers need not import
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        *([BarColumn()] if console.is_terminal or console.is_jupyter else []),
        TimeElapsedColumn(),
        TextColumn("{task.fields[status]}", markup=False),
    )
    with Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("Tuning", total=1, status="starting")

        def show(spent: float, trials: int, about: TaskInfo, best: float | None) -> None:
            status = counted(trials, "trial")
            status += f", best {speed(best, about.gflops(best))}" if best else ""
            title = f"Tuning {about.name}"
            bar.update(task, description=title, completed=spent, status=status, refresh=True)

        yield show
