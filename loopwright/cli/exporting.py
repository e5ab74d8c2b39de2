"""The `loopwright export` command, which compiles kernels into a C library."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import loopwright as lw
from loopwright.cli import options
from loopwright.cli.definitions import defined_by
from loopwright.cli.options import Compiler, Exact, ExportTarget, Library, LogToUse
from loopwright.errors import LoopwrightError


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

    wanted, chosen = _split(definitions), lw.target.Target(target)
    header = options.require_exportable(output, list(wanted), target, cc)
    options.require_separate([log, *(path for path, _, _ in wanted.values())], [output, header])
    options.require_log(log)
    picker, functions = Picker(chosen, Log(log), threads, exact, strict), []
    for name, (path, function, arguments) in wanted.items():
        with chosen:
            schedule, made = defined_by(path, function, arguments)
        if isinstance(made, TemplateTask):
            functions.append(picker.template_requests(made, name))
        elif schedule is None:
            functions.append(picker.requests(made, name))
        else:
            request = BuildRequest.of_schedule(schedule, made, name)
            functions.append([request] * len(chosen.variants))
    picker.build(functions).export_library(output, cc)
    words = {"record": "tuned", "model": "not tuned"}
    machines = [x.gpu.name if x.gpu else x.cpu.name for x in chosen.variants]
    for name in wanted:
        pairs = zip(picker.origins.get(name, ()), machines, strict=False)
        states = ", ".join(f"{words[origin]} for {machine}" for origin, machine in pairs)
        print(f"{name}: {states or 'its own schedule'}")
    print(f"wrote {output} and {header}")


def _split(words: list[str]) -> dict[str, tuple[Path, str, list[str]]]:
    """Maps each kernel's name to its FILE.py, its FUNCTION, and the words that follow those."""
    found: dict[str, tuple[Path, str, list[str]]] = {}
    for word in words:
        if match := re.fullmatch(r"(?:(\w+)=)?(.+\.py):(\w+)", word, re.DOTALL | re.IGNORECASE):
            if (name := match[1] or match[3]) in found:
                raise LoopwrightError(
                    f"two kernels would be named {name}. Write NAME={match[2]}:{match[3]} for one."
                )
            found[name] = Path(match[2]), match[3], (arguments := list[str]())
        elif found:
            arguments.append(word)
        else:
            raise LoopwrightError(f"expected FILE.py:FUNCTION, got {word!r}.")
    return found
