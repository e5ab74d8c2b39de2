"""`loopwright tune`."""

import ast
import runpy
import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import loopwright as lw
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
        Path | None, Option("--output", "-o", help="Export the winner as this shared library.")
    ] = None,
    name: Annotated[
        str | None, Option(help="Of the exported C function, if not the Python one's.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write an HTML report to this file.")] = None,
) -> None:
    """Search for the fastest schedule of an operator, and print it as Python.

    For example: loopwright tune kernels.py:matmul 512 768 --seconds 20 -o libmatmul.so
    """
    from loopwright.codegen.header import require_c_name

    path, _, function = definition.rpartition(":")
    if output:  # now, and not after the search
        require_c_name(name or function)
    files = [file.resolve() for file in (Path(path), log, output, report) if file]
    if len(set(files)) < len(files):
        raise LoopwrightError("the source, the log, the library and the report need a file each.")
    for file in filter(None, (output, report)):
        if not file.absolute().parent.is_dir():
            raise LoopwrightError(f"cannot write {file}: there is no folder {file.parent}.")
    task = _task(Path(path), function, arguments or [])
    sizes = [_parsed(text.split(","))[1] for text in size or ()]
    result = lw.autotune.tune(
        task, target, seconds, trials, log, seed, threads=threads, exact=exact, sizes=sizes
    )
    for part in result.parts or (result,):
        at = "".join(f"{var.name}={count} " for var, count in part.sizes.items())
        print(f"# {at}{repr(part).removeprefix('<TuningResult ')[:-1]}\n{part.script()}")
    if output:
        result.build(name or function).export_library(output)
    if report:
        result.report(report)


def _task(path: Path, name: str, arguments: list[str]) -> Any:
    if not path.name or not path.is_file():
        problem = f"there is no file {path}" if path.name else f"{name!r} has no colon"
        raise LoopwrightError(f"expected FILE.py:FUNCTION, but {problem}.")
    sys.path.insert(0, str(path.absolute().parent))
    args, kwargs = _parsed(arguments)
    try:
        defined = runpy.run_path(str(path), run_name=path.stem)
        if not callable(function := defined.get(name)):
            own = [
                key
                for key, value in defined.items()
                if getattr(value, "__module__", "") == path.stem
            ]
            raise LoopwrightError(
                f"{path} has no function {name!r}. It has: {', '.join(own) or 'none'}."
            )
        if isinstance(function, lw.autotune.Template):
            return function.task(*args, **kwargs)
        made = function(*args, **kwargs)
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}: " if frames else ""
        kind = "" if isinstance(error, LoopwrightError) else f"{type(error).__name__}: "
        raise LoopwrightError(f"{place}{kind}{error}") from error
    is_scheduled = (
        isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], lw.te.Schedule)
    )
    return made[1] if is_scheduled else made


def _parsed(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = [], {}
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key.strip().isidentifier():
            kwargs[key.strip()] = _literal(value)
        else:
            args.append(_literal(word))
    return args, kwargs


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
