"""Options that several commands take, and checks that fail before minutes of work, not after."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from loopwright.errors import LoopwrightError

Exact = Annotated[
    bool, Option(help="--no-exact allows Winograd, with which a large pixel spoils its neighbours.")
]
Library = Annotated[Path, Option("--output", "-o", help="The .so, .a or .o file to write.")]
ExportTarget = Annotated[
    str, Option(help='"llvm" is this CPU, and "llvm -mcpu=multi" any x86-64 one.')
]
LogToUse = Annotated[Path | None, Option(help="Use this tuning log, not the one in the cache.")]
Compiler = Annotated[str | None, Option(help="The C compiler to link with.")]


def require_separate(inputs: Sequence[Path | None], outputs: Sequence[Path | None]) -> None:
    """Checks that each output's folder exists, and that it replaces no input or other output."""
    taken = {file.resolve(): "is also read" for file in inputs if file}
    for file in filter(None, outputs):
        if use := taken.get(file.resolve()):
            raise LoopwrightError(f"cannot write {file}: it {use}. Name another file.")
        if not file.absolute().parent.is_dir():
            raise LoopwrightError(f"cannot write {file}: there is no folder {file.parent}.")
        if file.is_dir():
            raise LoopwrightError(f"cannot write {file}: it is a folder.")
        taken[file.resolve()] = "is another output too"


def require_exportable(library: Path, names: Sequence[str], target: str, cc: str | None) -> Path:
    """Checks a library's path, its functions' names and its linker. Returns its header's path."""
    from loopwright.codegen.export import header, link
    from loopwright.driver.exporting import header_path, require_library_path
    from loopwright.target import Target

    require_library_path(library)
    for name in names:
        header.require_c_name(name)
    link.compiler(cc, Target(target).cpu.arch)
    return header_path(library)


def require_log(log: Path | None) -> None:
    """Checks that a log to be read exists, since otherwise a typo would ship untuned code."""
    if log and not log.exists():
        raise LoopwrightError(f"there is no log {log}.")
