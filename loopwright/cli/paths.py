"""Checks the files that a command names, so that it fails before minutes of work, not after."""

from collections.abc import Sequence
from pathlib import Path

from loopwright.errors import LoopwrightError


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


def require_exportable(library: Path, names: Sequence[str], target: str, cc: str | None) -> None:
    """Checks a library's path and its functions' names, and that a C compiler can link it."""
    from loopwright.codegen.export import header, link
    from loopwright.driver.exporting import require_library_path
    from loopwright.target import Target

    require_library_path(library)
    for name in names:
        header.require_c_name(name)
    link.compiler(cc, Target(target).cpu.arch)


def require_log(log: Path | None) -> None:
    """Checks that a log to be read exists, since otherwise a typo would ship untuned code."""
    if log and not log.exists():
        raise LoopwrightError(f"there is no log {log}.")
