"""Links objects and constant data into a shared library, with the system's C compiler."""

from __future__ import annotations

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from loopwright.errors import LoopwrightError


def link(
    objects: Sequence[bytes],
    data: Mapping[str, NDArray[Any]],
    exports: Sequence[str],
    cc: str | None,
) -> bytes:
    """The bytes of a library in which only `exports` are visible."""
    compiler = _compiler(cc)
    with tempfile.TemporaryDirectory(prefix="loopwright-") as temporary:
        folder = Path(temporary)
        inputs = [f"part{n}.o" for n in range(len(objects))]
        for name, image in zip(inputs, objects, strict=True):
            (folder / name).write_bytes(image)
        assembly = ['.section .note.GNU-stack,"",%progbits', ".section .rodata"]
        for symbol, array in data.items():
            array.tofile(folder / symbol)
            assembly += [f".globl {symbol}", ".balign 64", f"{symbol}:"]
            assembly += [f'.incbin "{symbol}"' if array.size else ".byte 0"]
        (folder / "data.s").write_text("\n".join(assembly) + "\n")
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};\n")
        command = [*compiler, "-shared", "-o", "library", *inputs, "data.s"]
        command += ["-Wl,--version-script=exports,--no-undefined,--as-needed", "-lm", "-pthread"]
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", check=False
        )
        if result.returncode or not (folder / "library").exists():
            raise LoopwrightError(f"{compiler[0]} could not link the library:\n{result.stderr}")
        return (folder / "library").read_bytes()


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
    program, *flags = shlex.split(cc or os.environ.get("CC", "")) or ["cc"]
    if (found := shutil.which(program)) is None:
        raise LoopwrightError(
            f"exporting a library needs a C compiler to link it, and {program} was not found.\n"
            "  Install gcc or clang, or name one with cc= or the CC environment variable."
        )
    return [str(Path(found).absolute()), *flags]
