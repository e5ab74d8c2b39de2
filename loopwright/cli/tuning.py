"""The `loopwright tune` command, which searches for the fastest schedule of one kernel."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import loopwright as lw
from loopwright.cli.definitions import defined_by, parsed
from loopwright.cli.options import Compiler, Exact, require_exportable, require_separate
from loopwright.errors import LoopwrightError


def tune(
    definition: Annotated[
        str,
        Argument(
            metavar="FILE.py:FUNCTION",
            help="A function that returns a kernel's tensors, or a template.",
        ),
    ],
    arguments: Annotated[
        list[str] | None,
        Argument(help="The function's arguments, as Python literals or as NAME=VALUE."),
    ] = None,
    seconds: Annotated[float, Option(help="Stop after this long, also if --trials is given.")] = 30,
    trials: Annotated[int | None, Option(help="Stop after this many trials.")] = None,
    log: Annotated[
        Path | None, Option(help="Add trials to this log, not to the one in the cache.")
    ] = None,
    target: Annotated[str, Option(help='What to compile for; "llvm" is this CPU.')] = "llvm",
    threads: Annotated[int | None, Option(help="Tune for this many threads, not for all.")] = None,
    size: Annotated[
        list[str] | None,
        Option(metavar="n=64,m=8", help="Tune at these symbolic sizes. It may be repeated."),
    ] = None,
    exact: Exact = True,
    seed: Annotated[int, Option(help="The seed of the search and of the test inputs.")] = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Export the winner as this library.")
    ] = None,
    name: Annotated[
        str | None, Option(help="The exported C function's name, if not the Python one's.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report to this file.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")
    ] = None,
    cc: Compiler = None,
) -> None:
    """Search for the fastest schedule of an operator, and print it as Python.

    For example: loopwright tune kernels.py:matmul 512 768 --seconds 20 -o libmatmul.so
    """
    from loopwright.autotune.database.records import require_no_log

    source, colon, function = definition.rpartition(":")
    if not colon:
        raise LoopwrightError(f"expected FILE.py:FUNCTION, but {definition!r} has no colon.")
    header = output and require_exportable(output, [name or function], target, cc)
    if report:
        require_no_log(report)
    require_separate([Path(source), log], [output, header, report])
    sizes = [_sizes(text) for text in size or ()]
    with lw.target.Target(target):
        _, task = defined_by(Path(source), function, arguments or [])
    result = lw.autotune.tune(
        task,
        target,
        seconds,
        trials,
        log,
        seed,
        threads=threads,
        exact=exact,
        sizes=sizes,
        cluster=cluster,
    )
    for part in result.parts or (result,):
        at = "".join(f"{var.name}={count} " for var, count in part.sizes.items())
        print(f"# {at}{part.summary}\n{part.script()}")
    if output:
        result.build(name or function).export_library(output, cc)
        print(f"# wrote {output} and {header}")
    if report:
        result.report(report)
        print(f"# wrote {report}")


def _sizes(text: str) -> dict[str, int]:
    unnamed, named = parsed(words := text.split(","))
    if unnamed or len(named) < len(words):
        raise LoopwrightError(
            f"expected --size n=64 or --size n=64,m=8, got {text!r}. Repeat --size for other sizes."
        )
    return named
