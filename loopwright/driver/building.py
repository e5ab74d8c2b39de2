"""`lower` and `build`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright.codegen.llvm.interface import Entry
from loopwright.codegen.llvm.kernel import emit_kernel
from loopwright.driver.compiled import CompiledModule, Kernel
from loopwright.driver.signatures import signature_of
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import as_int
from loopwright.ir.pipeline import run_passes
from loopwright.ir.program import Argument
from loopwright.ir.stmt import Function
from loopwright.ir.tensor import Constant, Tensor
from loopwright.ir.verify import verify
from loopwright.passes import CPU_PASSES
from loopwright.passes.simplify import simplify
from loopwright.schedule import Lowered, Schedule
from loopwright.schedule.lower import lower as lower_schedule
from loopwright.target import Target

DEFAULT_NAME = "default_function"


@dataclass(frozen=True)
class _Backend:
    passes: Sequence[Callable[[Function, Target], Function]]
    emit: Callable[[Function, str], str]


_LLVM = _Backend(CPU_PASSES, emit_kernel)


def lower(schedule: Schedule, args: Sequence[Argument], name: str = DEFAULT_NAME) -> Lowered:
    """The loops that `schedule` describes, as a function of `args`. The result prints as text."""
    if not isinstance(schedule, Schedule):
        raise LoopwrightError(f"expected a schedule from te.create_schedule, got {schedule!r}.")
    if not isinstance(name, str) or not name:
        raise LoopwrightError(f"a kernel's name must be a string that is not empty, got {name!r}.")
    return _simplified(lower_schedule(schedule, args, name))


def _simplified(lowered: Lowered) -> Lowered:
    prepare = lowered.prepare and _simplified(lowered.prepare)
    return replace(lowered, kernel=simplify(lowered.kernel), prepare=prepare)


def build(
    inputs: Schedule | Lowered | Sequence[Lowered],
    args: Sequence[Argument] | None = None,
    target: Target | str | None = "llvm",
    name: str = DEFAULT_NAME,
) -> CompiledModule:
    """Compiles a schedule and its `args`, or one or more results of `lower`, to native code."""
    machine = Target(target)
    if isinstance(inputs, Lowered):
        functions = [inputs]
    elif (
        isinstance(inputs, list | tuple) and inputs and all(isinstance(x, Lowered) for x in inputs)
    ):
        functions = list(inputs)
    else:
        functions = [lower(inputs, args, name)]  # type: ignore[arg-type]
    names = [function.kernel.name for function in functions]
    if len(set(names)) < len(names):
        raise LoopwrightError(f"the functions of a module need different names, got {names}.")
    kernels = [_compile(x, f"loopwright_kernel{n}", machine) for n, x in enumerate(functions)]
    return CompiledModule(kernels, machine)


def _compile(lowered: Lowered, symbol: str, target: Target) -> Kernel:
    name = lowered.kernel.name
    if lowered.unwritten:
        raise LoopwrightError(
            f"{name} would leave its argument {lowered.unwritten[0]} unwritten, since the schedule "
            "inlines it or attaches it to a loop.\n"
            "  Take it out of the argument list, or call compute_root on its stage."
        )
    if not lowered.kernel.outputs:
        raise LoopwrightError(f"{name} would write nothing: add its output to the argument list.")
    function = run_passes(lowered.kernel, _LLVM.passes, target, verify)
    data = {f"{symbol}_data{n}": array for n, array in enumerate(_constant_values(lowered))}
    entry = Entry(function, signature_of(lowered), symbol, tuple(data))
    return Kernel(entry, _LLVM.emit(function, symbol), data)


def _constant_values(lowered: Lowered) -> list[NDArray[Any]]:
    """Runs the stages that depend only on constants. That happens here, whatever the target."""
    arrays = {tensor: _aligned_array(tensor) for tensor in lowered.constants}
    computed = []
    for tensor, array in arrays.items():
        if isinstance(tensor.op, Constant):
            array[...] = tensor.op.array
        else:
            computed.append(array)
    if lowered.prepare is not None:
        build(lowered.prepare)(*computed)
    return list(arrays.values())


def _aligned_array(tensor: Tensor) -> NDArray[Any]:
    """Starts on a cache line, so that no vector load of a packed panel straddles two."""
    shape = [as_int(extent) or 0 for extent in tensor.extents]
    size = int(np.prod(shape, dtype=np.int64)) * tensor.type.bytes
    try:
        memory = np.zeros(size + 64, np.uint8)
    except MemoryError:
        raise LoopwrightError(f"out of memory for the constant {tensor!r}.") from None
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(tensor.type.numpy).reshape(shape)
