"""Runs the user's FILE.py:FUNCTION, with arguments from the command line."""

import ast
import runpy
import sys
import traceback
from pathlib import Path
from typing import Any

import loopwright as lw
from loopwright.errors import LoopwrightError


def defined_by(path: Path, name: str, arguments: list[str]) -> tuple[Any, Any]:
    """The function's own schedule or None, and then its tensors or the task of a template."""
    if not path.name or not path.is_file():
        problem = f"there is no file {path}" if path.name else f"{name!r} has no colon"
        raise LoopwrightError(f"expected FILE.py:FUNCTION, but {problem}.")
    sys.path.insert(0, str(path.absolute().parent))
    args, kwargs = parsed(arguments)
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
            return None, function.task(*args, **kwargs)
        made = function(*args, **kwargs)
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}: " if frames else ""
        kind = "" if isinstance(error, LoopwrightError) else f"{type(error).__name__}: "
        raise LoopwrightError(f"{place}{kind}{error}") from error
    is_scheduled = (
        isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], lw.te.Schedule)
    )
    return made if is_scheduled else (None, made)


def parsed(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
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


def require_separate(inputs: list[Path | None], outputs: list[Path | None]) -> None:
    """Checked before the work, and not after it."""
    written = [file.resolve() for file in outputs if file]
    read = {file.resolve() for file in inputs if file}
    if len(read.union(written)) < len(read) + len(written):
        raise LoopwrightError("the source, the log, the library and the report need a file each.")
    for file in filter(None, outputs):
        if not file.absolute().parent.is_dir():
            raise LoopwrightError(f"cannot write {file}: there is no folder {file.parent}.")
