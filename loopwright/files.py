"""Writes files so that no reader sees one half written."""

import os
from contextlib import suppress
from pathlib import Path

from loopwright.errors import LoopwrightError


def as_path(given: object) -> Path:
    """A path from a user's argument, or an error that shows the argument."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise LoopwrightError(f"expected the path of a file, got {given!r}.")
    return Path(given)


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Replaces the file as a whole, so a program that has the old one loaded keeps running."""
    file = Path(os.path.realpath(as_path(path)))  # a link stays one
    temporary = file.parent / f".loopwright-{os.urandom(8).hex()}"
    try:
        if file.exists() and not (file.is_file() or file.is_dir()):
            raise LoopwrightError(f"cannot write {path}: it is not a regular file.")
        with os.fdopen(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as out:
            out.write(content)
        temporary.replace(file)
    except OSError as error:
        raise LoopwrightError(f"cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()
