"""The progress bar of a tuning run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from loopwright.autotune.records import About

Report = Callable[[float, int, About, float | None], None]
"""Takes the fraction of the budget that is spent, the trials made, a task and its best time."""


@contextmanager
def progress_bar(is_shown: bool) -> Iterator[Report]:
    """Draws on standard error, and only when told to: a thread of its own would disturb timings."""
    label, status = (
        TextColumn(f"{{task.{x}}}", markup=False) for x in ("description", "fields[status]")
    )
    columns = (label, BarColumn(), TimeElapsedColumn(), status)
    console = Console(stderr=True, quiet=not is_shown)
    with Progress(
        *columns, console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    ) as bar:
        task = bar.add_task("Tuning", total=1, status="starting")

        def report(spent: float, trials: int, about: About, best: float | None) -> None:
            speed = (
                f", best {about.flops / best / 1e9:.1f} GFLOPS ({best * 1e3:.4g} ms)"
                if best
                else ""
            )
            bar.update(
                task,
                description=f"Tuning {about.name}",
                completed=spent,
                status=f"{trials} trials{speed}",
                refresh=True,
            )

        yield report
