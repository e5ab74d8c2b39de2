"""`loopwright tune`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import loopwright as lw
from loopwright.cli.definitions import defined_by, parsed, require_separate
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
    seconds: Annotated[float, Option(help="Stop after this long.")] = 30,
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
    exact: Annotated[bool, Option("--exact", help="Try no change of algorithm.")] = False,
    seed: Annotated[int, Option(help="Of the search and of the test inputs.")] = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Export the winner as this library.")
    ] = None,
    name: Annotated[
        str | None, Option(help="Of the exported C function, if not the Python one's.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report to this file.")] = None,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Measure on the workers of this Dask scheduler.")
    ] = None,
) -> None:
    """Search for the fastest schedule of an operator, and print it as Python.

    For example: loopwright tune kernels.py:matmul 512 768 --seconds 20 -o libmatmul.so
    """
    from loopwright.codegen.header import require_c_name

    path, _, function = definition.rpartition(":")
    if output:  # now, and not after the search
        require_c_name(name or function)
    if log and log.resolve() == Path(path).resolve():
        raise LoopwrightError("the source, the log, the library and the report need a file each.")
    require_separate([Path(path), log], [output, report])
    _, task = defined_by(Path(path), function, arguments or [])
    sizes = [parsed(text.split(","))[1] for text in size or ()]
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
        print(f"# {at}{repr(part).removeprefix('<TuningResult ')[:-1]}\n{part.script()}")
    if output:
        result.build(name or function).export_library(output)
    if report:
        result.report(report)
