"""`te.decl_tensor_intrin`, with which users declare an intrinsic of their own."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from loopwright.errors import LoopwrightError
from loopwright.ir.expr import as_int
from loopwright.ir.stmt import CFunction
from loopwright.ir.tensor import Compute, Operation, Placeholder, Tensor
from loopwright.ir.verify import is_c_name
from loopwright.schedule.intrinsics.intrinsic import Intrinsic


def decl_tensor_intrin(
    op: Operation | Tensor | Sequence[Tensor],
    implementation: str,
    name: str = "tensor_intrin",
    *,
    library: str | os.PathLike[str] | None = None,
    features: Sequence[str] = (),
    ranges: Mapping[Tensor, tuple[int, int]] | None = None,
) -> Intrinsic:
    """Declares code that does the work of a small `te.compute`, for `tensorize` on a CPU.

    Args:
        op: The definition, which reads only placeholders and has fixed shapes. A list such as
            `[a, b, c]` also gives the order of the inputs. By default it is that of first use.
        implementation: The name of an LLVM intrinsic or of a C function, or the text of LLVM IR.
        name: What printed loops and errors call it.
        library: The shared library that has the C function. By default, it is loaded already.
        features: What the CPU must have, such as `["avx2"]`.
        ranges: The least and the greatest value for which the code is right, for integer inputs.
    """
    given = list(op) if isinstance(op, list | tuple) else None
    output = given[-1] if given else op.output(0) if isinstance(op, Operation) else op
    if not isinstance(output, Tensor) or not isinstance(output.op, Compute):
        raise LoopwrightError(f"{name} must be defined by a te.compute, got {op!r}.")
    inputs = tuple(given[:-1]) if given else output.op.input_tensors
    if set(inputs) != set(output.op.input_tensors) or len(set(inputs)) != len(inputs):
        read = ", ".join(x.name for x in output.op.input_tensors)
        raise LoopwrightError(f"list each input of {output.name} once, before it: {read}.")
    for tensor in inputs:
        if not isinstance(tensor.op, Placeholder):
            raise LoopwrightError(f"{name} reads {tensor.name}, which is not a placeholder.")
    for axis in (*output.op.axis, *output.op.reduce_axis):
        if not as_int(axis.extent) or as_int(axis.begin) != 0:
            raise LoopwrightError(f"{axis.name} of {name} must run from 0 to a fixed extent.")
    code: CFunction | str = implementation
    if is_c_name(implementation):
        code = CFunction(implementation, "" if library is None else str(Path(library).absolute()))
    return Intrinsic(name, inputs, output, code, tuple(features), dict(ranges or {}))
