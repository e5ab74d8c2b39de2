"""The `loopwright report` and `loopwright log` commands, which work on tuning logs."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from loopwright.cli.options import require_log
from loopwright.errors import LoopwrightError

if TYPE_CHECKING:
    from loopwright.autotune.database.records import Log, Record

app = typer.Typer(help="List, prune and merge tuning logs.", no_args_is_help=True)

_Log = Annotated[Path | None, Argument(help="A tuning log. The default is the one in the cache.")]


def report(
    log: _Log = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The default is the log's name with .html.")
    ] = None,
) -> None:
    """Write one HTML page about a log: progress, predictions, roofline, schedules and failures."""
    from loopwright.autotune.report.page import write_report

    source, records = _read(log)
    page = output or source.path.with_name(f"{source.path.name.removesuffix('.jsonl')}.html")
    write_report(records, page)
    print(page)


@app.command("list")
def list_tasks(log: _Log = None) -> None:
    """Show each task in a log, with its trials and its best time."""
    from loopwright.autotune.database.records import by_task, ranked, trials_of

    heads = ("task", "workload", "target", "threads", "trials", "failed", "best ms", "GFLOPS")
    table = Table(*heads, box=None, pad_edge=False)
    for task, own in by_task(_read(log)[1]).items():
        trials = trials_of(own)
        best, about = next((record.seconds for record in ranked(own, task)), None), own[0].about
        speed = (f"{best * 1e3:.4g}", f"{about.gflops(best):.1f}") if best else ("-", "-")
        counts = (task.threads, len(trials), sum(bool(record.error) for record in trials))
        cells = (about.name, task.workload[:8], task.target, *counts, *speed)
        table.add_row(*(Text("".join(filter(str.isprintable, str(cell)))) for cell in cells))
    console = Console()
    (console if console.is_terminal else Console(width=200)).print(table)


@app.command()
def best(
    log: _Log = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The log to add the best records to.")
    ] = None,
    in_place: Annotated[
        bool, Option("--in-place", help="Drop the other records from the log itself.")
    ] = False,
) -> None:
    """Keep only the best record of each task, which is all that lw.compile needs."""
    from loopwright.autotune.database.records import Log, best_of

    if (output is not None) == in_place:
        raise LoopwrightError("give either --output FILE or --in-place.")
    source, records = _read(log)
    if output is None or output.resolve() == source.path.resolve():
        source.rewrite(best_of)
    else:
        Log(output).rewrite(lambda present: _distinct([*present, *best_of(records)]))
    print(f"kept {len(best_of(records))} of {len(records)} records")


@app.command()
def merge(
    logs: Annotated[list[Path], Argument(help="The logs to read.")],
    output: Annotated[Path, Option("--output", "-o", help="The log to add their records to.")],
) -> None:
    """Join logs into one, with each record once."""
    from loopwright.autotune.database.records import Log

    records = [record for path in logs for record in _read(path)[1]]
    Log(output).rewrite(lambda present: _distinct([*present, *records]))
    print(f"merged {len(_distinct(records))} records into {output}")


def _read(path: Path | None) -> "tuple[Log, list[Record]]":
    from loopwright.autotune.database.records import Log

    require_log((log := Log(path)).path)
    if not (records := log.read()):
        raise LoopwrightError(f"{log.path} has no tuning records.")
    return log, records


def _distinct(records: "list[Record]") -> "list[Record]":
    return list({json.dumps(record): record for record in records}.values())
