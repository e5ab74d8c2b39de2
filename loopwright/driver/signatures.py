"""Describes a function to the runtime, which knows nothing of the IR."""

from __future__ import annotations

from loopwright.dtypes import INDEX
from loopwright.ir.expr import Var, as_int, size_variable
from loopwright.ir.stmt import Buffer, Function
from loopwright.runtime.signature import Param, Signature, Size
from loopwright.schedule import Lowered


def signature_of(lowered: Lowered, device: str = "cpu") -> Signature:
    """The arguments, sizes and run-time checks of the kernel, as plain data."""
    function = lowered.kernel
    params = tuple(_param(param, function) for param in function.params)
    sizes = tuple(_size(var, function) for var in function.sizes)
    return Signature(function.name, params, sizes, lowered.checks, device)


def _param(param: Buffer | Var, function: Function) -> Param:
    if isinstance(param, Var):
        is_size = any(param in n.variables for buffer in function.buffers for n in buffer.extents)
        return Param(
            param.name, "int64" if is_size and param.type is INDEX else param.dtype, None, False
        )
    shape = tuple(str(n) if (size := as_int(n)) is None else size for n in param.extents)
    return Param(param.name, param.type.name, shape, param in function.outputs)


def _size(var: Var, function: Function) -> Size:
    return next(
        Size(var.name, position, dimension)
        for position, param in enumerate(function.params)
        if isinstance(param, Buffer)
        for dimension, extent in enumerate(param.extents)
        if size_variable(extent) is var
    )
