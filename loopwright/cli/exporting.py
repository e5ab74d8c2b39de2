"""The `loopwright export` command, which compiles kernels into a C library."""

import re
from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

import loopwright as lw
from loopwright.cli.definitions import defined_by
from loopwright.cli.options import Compiler, Exact, ExportTarget, Library, LogToUse
from loopwright.cli.paths import require_exportable, require_log, require_separate
from loopwright.errors import LoopwrightError


class _Definition(NamedTuple):
    name: str
    path: Path
    function: str
    arguments: list[str]


def export(
    definitions: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]FILE.py:FUNCTION [ARGUMENTS]...",
            help="Functions that return a kernel's tensors, or a schedule and those, or templates.",
        ),
    ],
    output: Library,
    target: ExportTarget = "llvm",
    log: LogToUse = None,
    threads: Annotated[int | None, Option(help="Take the records for this many threads.")] = None,
    exact: Exact = True,
    strict: Annotated[bool, Option("--strict", help="Fail if a kernel was not tuned.")] = False,
    cc: Compiler = None,
) -> None:
    """Compile kernels, with their best schedules, into one library with a C header.

    For example: loopwright export kernels.py:matmul 512 768 kernels.py:blur -o libmine.so
    """
    from loopwright.autotune.database.records import Log
    from loopwright.autotune.search.picking import Picker
    from loopwright.autotune.search.templates import TemplateTask
    from loopwright.driver.building import BuildRequest
    from loopwright.driver.exporting import header_path

    wanted, chosen = _split(definitions), lw.target.Target(target)
    require_exportable(output, [x.name for x in wanted], target, cc)
    require_separate([log, *(x.path for x in wanted)], [output, header_path(output)])
    require_log(log)
    picker, functions = Picker(chosen, Log(log), threads, exact, strict), []
    for name, path, function, arguments in wanted:
        with chosen:
            schedule, made = defined_by(path, function, arguments)
        if isinstance(made, TemplateTask):
            functions.append(picker.template_requests(made, name))
        elif schedule is None:
            functions.append(picker.requests(made, name))
        else:
            functions.append(
                [BuildRequest.of_schedule(schedule, made, name)] * len(chosen.variants)
            )
    picker.build(functions).export_library(output, cc)
    words = {"record": "tuned", "model": "not tuned"}
    for name, *_ in wanted:
        pairs = zip(chosen.variants, picker.origins.get(name, ()), strict=False)
        states = [
            f"{words[origin]} for {x.gpu.name if x.gpu else x.cpu.name}" for x, origin in pairs
        ]
        print(f"{name}: {', '.join(states) or 'its own schedule'}")
    print(f"wrote {output} and {header_path(output)}")


def _split(words: list[str]) -> list[_Definition]:
    """Splits the command line at each FILE.py:FUNCTION. The words after one are its arguments."""
    found: list[_Definition] = []
    for word in words:
        if match := re.fullmatch(r"(?:(\w+)=)?(.+\.py):(\w+)", word, re.DOTALL | re.IGNORECASE):
            name = match[1] or match[3]
            if any(other.name == name for other in found):
                raise LoopwrightError(
                    f"two kernels would be named {name}. Write NAME={match[2]}:{match[3]} for one."
                )
            found.append(_Definition(name, Path(match[2]), match[3], []))
        elif found:
            found[-1].arguments.append(word)
        else:
            raise LoopwrightError(f"expected FILE.py:FUNCTION, got {word!r}.")
    return found
