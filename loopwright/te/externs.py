"""Defines `te.extern`, a stage that a C function computes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from loopwright import dtypes
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Operand, Reduce
from loopwright.ir.stmt import CFunction
from loopwright.ir.tensor import Extern, Tensor
from loopwright.ir.verify import is_c_name
from loopwright.ir.visit import nodes
from loopwright.te.tensors import Shape, placeholder

LibraryPath = str | os.PathLike[str] | None


def extern(
    shape: Shape,
    inputs: Sequence[Tensor | Operand],
    function: str | None = None,
    name: str = "extern",
    *,
    dtype: object = None,
    library: LibraryPath = None,
    fcompute: object = None,
) -> Tensor:
    """Defines a tensor that a C function writes: `void f(T *out, const A *a, ..., scalars...)`.

    The arrays are whole, dense and row-major. The function must write all of `out` and nothing
    else, and give the same result for the same arguments.

    Args:
        shape: The shape of the result.
        inputs: The tensors that it reads, and then any scalars. A symbolic size or an int is passed
            as an `int64_t`, a Python float as a `float`, and any other scalar in its own type.
        function: The name of the C function.
        name: The name of the result.
        dtype: The type of the result. The default is that of the first tensor, or else float32.
        library: The shared library that has the function. By default, it is loaded already.
        fcompute: TVM's lambda, which is refused with an error that shows what to write.
    """
    if fcompute is not None or not isinstance(function, str):
        raise LoopwrightError(
            f"te.extern takes the name of a C function, got {fcompute or function!r}.\n"
            '  Write te.extern(shape, [A, B, n], "f", library="libf.so") to call\n'
            "  void f(float *out, const float *a, const float *b, int64_t n)."
        )
    if not isinstance(inputs, list | tuple):
        raise LoopwrightError(
            f"the inputs of {name} must be a list such as [A, n], got {inputs!r}."
        )
    tensors = tuple(x for x in inputs if isinstance(x, Tensor))
    if any(isinstance(x, Tensor) for x in inputs[len(tensors) :]):
        raise LoopwrightError(f"the inputs of {name} must list its tensors before its scalars.")
    if isinstance(dtype, list | tuple) or _is_several(shape):
        raise LoopwrightError(f"te.extern has one output, so {name} takes one shape and one dtype.")
    default = tensors[0].type if tensors else dtypes.FLOAT32
    like = placeholder(shape, default if dtype is None else dtype, name)
    code = c_function(function, library)
    scalars = tuple(_scalar(x, name) for x in inputs[len(tensors) :])
    return Extern(name, like.type, like.extents, code.name, code.library, tensors, scalars).output(
        0
    )


def c_function(name: str, library: LibraryPath) -> CFunction:
    """Checks a user's C function. The library need not exist before the build."""
    if not isinstance(name, str) or not is_c_name(name):
        raise LoopwrightError(f"{name!r} cannot be the name of a C function.")
    if library is None:
        return CFunction(name, "")
    path = os.fspath(library) if isinstance(library, os.PathLike) else library
    if not isinstance(path, str) or not path or "\0" in path:
        raise LoopwrightError(f"library must be the path of a shared library, got {library!r}.")
    return CFunction(name, str(Path(path).absolute()))


def _is_several(shape: object) -> bool:
    return isinstance(shape, list | tuple) and any(isinstance(x, list | tuple) for x in shape)


def _scalar(given: Tensor | Operand, name: str) -> Expr:
    if not arith.is_operand(given):
        raise LoopwrightError(
            f"each input of {name} must be a tensor or a scalar, got {type(given).__name__}.\n"
            "  Wrap an array in te.constant."
        )
    value = arith.convert(given)
    if value.reads or any(isinstance(x, Axis | Reduce) for x in nodes(value)):
        raise LoopwrightError(
            f"the scalar `{value}` of {name} depends on an axis or on data. Pass a tensor instead."
        )
    if value.type.is_half:
        raise LoopwrightError(f"{name} cannot take a scalar {value.dtype}. Convert it to float32.")
    return value
