"""Links objects and constant data into a library or one object, with the system's C compiler."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from loopwright.errors import LoopwrightError


class Parts(NamedTuple):
    """What goes into an export. Only `exports` are visible from outside it."""

    objects: Sequence[bytes]
    data: Mapping[str, NDArray[Any]]
    exports: Sequence[str]
    libraries: Sequence[str]  # the paths of shared libraries that it calls


def shared_library(parts: Parts, cc: str | None) -> bytes:
    with _workshop(parts) as (folder, inputs):
        (folder / "exports").write_text(f"{{ global: {'; '.join(parts.exports)}; local: *; }};\n")
        for library in parts.libraries:
            inputs += [library, "-Xlinker", f"-rpath={Path(library).parent}"]
        link_shared(folder / "output", [*inputs, "-Wl,--version-script=exports"], cc, folder)
        return (folder / "output").read_bytes()


def object_file(parts: Parts, cc: str | None) -> bytes:
    """One object, which can be linked beside others since its runtime is local to it."""
    compiler = _compiler(cc)
    with _workshop(parts) as (folder, inputs):
        _run([*compiler, "-r", "-nostdlib", "-o", "output", *inputs], folder)
        objcopy = _run([*compiler, "-print-prog-name=objcopy"], folder).strip()
        _run([objcopy, *(f"--keep-global-symbol={x}" for x in parts.exports), "output"], folder)
        return (folder / "output").read_bytes()


def link_shared(output: Path, inputs: Sequence[str], cc: str | None, folder: Path) -> None:
    flags = ["-Wl,--no-undefined,--as-needed", "-lm", "-ldl", "-pthread"]
    _run([*_compiler(cc), "-shared", "-o", str(output), *inputs, *flags], folder)
    if not output.exists():
        raise LoopwrightError(f"{_compiler(cc)[0]} could not link the library: it wrote nothing.")


@contextmanager
def _workshop(parts: Parts) -> Iterator[tuple[Path, list[str]]]:
    """A temporary folder with the objects and the data in it, and the names of those files."""
    with tempfile.TemporaryDirectory(prefix="loopwright-") as temporary:
        folder = Path(temporary)
        inputs = [f"part{n}.o" for n in range(len(parts.objects))]
        for name, image in zip(inputs, parts.objects, strict=True):
            (folder / name).write_bytes(image)
        assembly = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
        for symbol, array in parts.data.items():
            array.tofile(folder / symbol)
            assembly += [f".globl {symbol}", ".balign 64", f"{symbol}:"]
            assembly += [f'.incbin "{symbol}"' if array.size else ".byte 0"]
        (folder / "data.s").write_text("\n".join(assembly) + "\n")
        yield folder, [*inputs, "data.s"]


def _run(command: Sequence[str], folder: Path) -> str:
    try:
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
    except OSError as error:
        raise LoopwrightError(f"cannot run {command[0]}: {error.strerror}.") from error
    if result.returncode:
        raise LoopwrightError(f"{command[0]} could not link the library:\n{result.stderr}")
    return result.stdout


def require_not_in_libc(name: str) -> None:
    """A library that defined `free` or `exp` would replace it for the whole program."""
    if hasattr(ctypes.CDLL("libm.so.6"), name):  # the look-up goes on into libc
        raise LoopwrightError(
            f"the C library already defines {name}. Build the kernel with another name=."
        )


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
        if temporary.exists():
            temporary.unlink()
        raise LoopwrightError(f"cannot write {path}: {error.strerror}.") from error


def _compiler(cc: str | None) -> list[str]:
    if not isinstance(cc, str | None):
        raise LoopwrightError(f"cc must be the command of a C compiler, got {cc!r}.")
    program, *flags = shlex.split(cc or os.environ.get("CC", "")) or ["cc"]
    if (found := shutil.which(program)) is None:
        raise LoopwrightError(
            f"exporting a library needs a C compiler to link it, and {program} was not found.\n"
            "  Install gcc or clang, or name one with cc= or the CC environment variable."
        )
    return [str(Path(found).absolute()), *flags]
