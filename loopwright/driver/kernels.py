"""The generated code of one function as plain data, which the cache stores and pickling sends."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import NDArray

from loopwright.codegen.llvm import machine
from loopwright.codegen.llvm.interface import Entry
from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.files import write_atomically
from loopwright.ir.expr import Var, as_int, size_variable
from loopwright.ir.stmt import Buffer, Function
from loopwright.runtime.signature import Param, Signature, Size
from loopwright.schedule import Lowered
from loopwright.target import Target

if TYPE_CHECKING:
    from loopwright.codegen.cuda.nvrtc import Image, Usage

DEVICE_FORMATS = ("cu", "cuda", "ptx")


@dataclass(frozen=True, eq=False, repr=False)
class DeviceCode:
    """The GPU kernels of one function, as in `module.imported_modules`."""

    _source: str
    _image: Image

    @property
    def usage(self) -> dict[str, Usage]:
        """For each kernel, by name, its `registers`, `spilled_bytes` and `stack_bytes`."""
        return dict(self._image.usage)

    def get_source(self, fmt: str = "cu") -> str:
        """Returns CUDA C ("cu"), which nvcc compiles as it stands, or PTX ("ptx")."""
        if fmt not in ("", *DEVICE_FORMATS):
            raise LoopwrightError(f'unknown source format {fmt!r}. Use "cu" or "ptx".')
        return self._image.ptx if fmt == "ptx" else self._source

    def save(self, path: str | os.PathLike[str], fmt: str = "") -> None:
        """Writes a .cu, .ptx or .cubin file, by `fmt` or the suffix."""
        form = fmt or Path(path).suffix[1:]
        if form not in ("cubin", *DEVICE_FORMATS):
            raise LoopwrightError(f"cannot save as {str(path)!r}. Name a .cu, .ptx or .cubin file.")
        content = self._image.cubin if form == "cubin" else self.get_source(form).encode()
        write_atomically(Path(path), content, 0o666)

    def __repr__(self) -> str:
        kernels = (f"{name}: {x.registers} registers" for name, x in self.usage.items())
        return f"<DeviceCode {'; '.join(kernels)}>"


class Kernel(NamedTuple):
    """One function's generated code, and the data that is linked with it."""

    entry: Entry
    source: str  # LLVM IR, not yet optimised
    data: dict[str, NDArray[Any]]  # the arrays that are linked beside the code, by symbol
    calls: tuple[tuple[str, str], ...] = ()  # the name and the library of each C function
    device_code: DeviceCode | None = None
    callees: tuple[Kernel, ...] = ()  # of a sequence; `data` and `calls` include theirs
    native: tuple[object, bytes] | None = None  # LLVM's settings, and the object that they gave

    def compiled_for(self, target: Target, runs_once: bool = False) -> Kernel:
        """Returns the kernel with its object code. If it `runs_once`, that is hardly optimised."""
        code = machine.compile_kernel(self.source, target, runs_once=runs_once)
        return self._replace(native=(machine.settings_for(self.source, target), code))

    def object_code(self, target: Target, is_exported: bool) -> bytes:
        if self.native and self.native[0] == machine.settings_for(self.source, target, is_exported):
            return self.native[1]
        return machine.compile_kernel(self.source, target, is_exported)

    @property
    def parts(self) -> tuple[Kernel, ...]:
        """This kernel and those that it calls. LLVM compiles each of them separately."""
        return (self, *self.callees)


def signature_of(lowered: Lowered, device: str = "cpu") -> Signature:
    """Returns the arguments, sizes and run-time checks of the kernel, as plain data."""
    function = lowered.kernel
    params = tuple(_param(param, lowered) for param in function.params)
    sizes = tuple(_size(var, function) for var in function.sizes)
    return Signature(function.name, params, sizes, lowered.checks, device)


def _param(param: Buffer | Var, lowered: Lowered) -> Param:
    function = lowered.kernel
    if isinstance(param, Var):
        is_size = any(param in n.variables for buffer in function.buffers for n in buffer.extents)
        dtype = "int64" if is_size and param.type is INDEX else param.dtype
        return Param(param.name, dtype, None, False)
    shape = tuple(str(n) if (size := as_int(n)) is None else size for n in param.extents)
    return Param(
        param.name, param.type.name, shape, param in function.outputs, param in lowered.updated
    )


def _size(var: Var, function: Function) -> Size:
    return next(
        Size(var.name, position, dimension)
        for position, param in enumerate(function.params)
        if isinstance(param, Buffer)
        for dimension, extent in enumerate(param.extents)
        if size_variable(extent) is var
    )
