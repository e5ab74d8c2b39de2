"""The part of a compiled module that runs on a GPU."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically

if TYPE_CHECKING:
    from loopwright.codegen.cuda.nvrtc import Image, Usage

FORMS = ("cu", "cuda", "ptx")


@dataclass(frozen=True, eq=False, repr=False)
class DeviceCode:
    """The kernels of one function."""

    _source: str
    _image: Image

    @property
    def usage(self) -> dict[str, Usage]:
        """For each kernel, by name, its `registers`, `spilled_bytes` and `stack_bytes`."""
        return dict(self._image.usage)

    def get_source(self, fmt: str = "cu") -> str:
        """CUDA C ("cu"), which nvcc compiles as it stands, or PTX ("ptx")."""
        if fmt not in ("", *FORMS):
            raise LoopwrightError(f'unknown source format {fmt!r}. Use "cu" or "ptx".')
        return self._image.ptx if fmt == "ptx" else self._source

    def save(self, path: str | os.PathLike[str], fmt: str = "") -> None:
        """Writes a .cu, .ptx or .cubin file, by `fmt` or the suffix."""
        form = fmt or Path(path).suffix[1:]
        if form not in ("cubin", *FORMS):
            raise LoopwrightError(f"cannot save as {str(path)!r}. Name a .cu, .ptx or .cubin file.")
        content = self._image.cubin if form == "cubin" else self.get_source(form).encode()
        write_atomically(Path(path), content, 0o666)

    def __repr__(self) -> str:
        kernels = (f"{name}: {x.registers} registers" for name, x in self.usage.items())
        return f"<DeviceCode {'; '.join(kernels)}>"
