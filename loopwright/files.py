"""Writes files so that no reader sees one half written."""

import os
from contextlib import suppress
from pathlib import Path

from loopwright.errors import LoopwrightError


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Replaces the file as a whole, so a program that has the old one loaded keeps running."""
    temporary = path.with_name(f".loopwright-{os.urandom(8).hex()}")
    try:
        with os.fdopen(
            os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb"
        ) as file:
            file.write(content)
        temporary.replace(path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise LoopwrightError(f"cannot write {path}: {error.strerror}.") from error
