"""Writes files atomically, and turns a failure to write into a clear error."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from loopwright.errors import LoopwrightError


def as_path(given: object) -> Path:
    """Converts a user's argument to a path, or raises an error that shows the argument."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise LoopwrightError(f"expected the path of a file, got {given!r}.")
    return Path(given)


def write_atomically(path: Path, content: bytes, mode: int) -> None:
    """Replaces the file as a whole, so a program that has the old one loaded keeps running."""
    write_together((path, content, mode))


def write_together(*files: tuple[Path, bytes, int]) -> None:
    """Writes each (path, content, mode) atomically, replacing no file until all are written."""
    with ExitStack() as cleanup:
        staged = []
        for path, content, mode in files:
            file = Path(os.path.realpath(as_path(path)))  # write through a symlink, and keep it
            temporary = file.parent / f".loopwright-{os.urandom(8).hex()}"
            cleanup.callback(_remove, temporary)
            with _writing(path):
                if file.exists() and not file.is_file():
                    kind = "Is a directory" if file.is_dir() else "it is not a regular file"
                    raise LoopwrightError(f"cannot write {path}: {kind}.")
                flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                with os.fdopen(os.open(temporary, flags, mode), "wb") as out:
                    out.write(content)
            staged.append((path, temporary, file))
        for path, temporary, file in staged:
            with _writing(path):
                temporary.replace(file)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a temporary folder, then deletes it. Wrap writes to it in `writing_temporaries`."""
    with writing_temporaries():
        folder = tempfile.TemporaryDirectory(prefix="loopwright-", ignore_cleanup_errors=True)
    with folder as name:
        yield Path(name)


@contextmanager
def writing_temporaries() -> Iterator[None]:
    """Turns a failure to write, as on a full disk, into an error that suggests TMPDIR."""
    try:
        yield
    except OSError as error:
        place = f" in {tempfile.tempdir}" if tempfile.tempdir else ""
        raise LoopwrightError(
            f"cannot write temporary files{place}: {error.strerror or error}.\n"
            "  Make room there, or name another folder in TMPDIR."
        ) from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoopwrightError(f"cannot write {path}: {error.strerror}.") from error


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
