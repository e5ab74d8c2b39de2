"""The `loopwright calibrate` command, which fits the analytic cost model to this machine."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from loopwright.errors import LoopwrightError


def calibrate(
    seconds: Annotated[float, Option(help="Take about this long.")] = 60,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="Write this file, and not the one that compiling reads."),
    ] = None,
) -> None:
    """Time small kernels, and fit the cost model to this CPU. Run nothing else meanwhile."""
    from rich.console import Console
    from rich.progress import Progress

    from loopwright import calibration
    from loopwright.autotune.analysis.costs import own_file
    from loopwright.files import write_atomically
    from loopwright.target import Target

    if not 0 < seconds < math.inf:
        raise LoopwrightError(f"--seconds must be a positive number, got {seconds}.")
    path = output or own_file(Target("llvm"))
    if not output:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif path.is_dir() or not path.parent.is_dir():
        raise LoopwrightError(f"cannot write {path}: name a file in a folder that exists.")
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=1) as bar:
        task = bar.add_task("Calibrating", total=1)
        found = calibration.calibrate(seconds, lambda share: bar.update(task, completed=share))
    write_atomically(path, found.to_json().encode(), 0o666)
    print(f"Wrote the costs of {found.cpu} to {path}")
