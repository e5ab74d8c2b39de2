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
    """Runs `name` in the file `path`. Returns (schedule or None, tensors or a template's task)."""
    if not path.is_file():
        raise LoopwrightError(f"expected FILE.py:FUNCTION, but there is no file {path}.")
    sys.path.insert(0, str(path.absolute().parent))
    args, kwargs = parsed(arguments)
    try:
        function = _function(path, name)
        if isinstance(function, lw.autotune.Template):
            return None, function.task(*args, **kwargs)
        made = function(*args, **kwargs)
    except Exception as error:
        frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
        place = f"{path}, line {frames[-1].lineno}: " if frames else ""
        kind = "" if isinstance(error, LoopwrightError) else f"{type(error).__name__}: "
        raise LoopwrightError(f"{place}{kind}{error}") from error
    match made:
        case [lw.te.Schedule() as schedule, tensors]:
            return schedule, tensors
        case list() | tuple():
            return None, made
    raise LoopwrightError(
        f"{path}:{name} must return its inputs and outputs as a list such as [A, B, C], "
        f"got {made!r}."
    )


def _function(path: Path, name: str) -> Any:
    defined = runpy.run_path(str(path), run_name=path.stem)
    if not callable(function := defined.get(name)):
        own = [key for key, x in defined.items() if getattr(x, "__module__", "") == path.stem]
        raise LoopwrightError(
            f"{path} has no function {name!r}. It has: {', '.join(own) or 'none'}."
        )
    return function


def parsed(words: list[str]) -> tuple[list[Any], dict[str, Any]]:
    """Parses words of the form VALUE or NAME=VALUE. What is not a Python literal is a string."""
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
