"""`lower` and `build`."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from loopwright.codegen.llvm.interface import Entry
from loopwright.driver.backends import Kernel, backend_of
from loopwright.driver.compiled import CompiledModule
from loopwright.driver.signatures import signature_of
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import size_variable
from loopwright.ir.pipeline import Step, run_passes
from loopwright.ir.program import Argument
from loopwright.ir.stmt import Function
from loopwright.ir.tensor import Constant
from loopwright.ir.verify import verify
from loopwright.passes import Pass
from loopwright.passes.gpu.legality import unbound
from loopwright.passes.readiness import require_unbound
from loopwright.passes.simplify import simplify
from loopwright.runtime.ndarray import aligned_zeros
from loopwright.schedule import Lowered, Schedule
from loopwright.schedule.lower import lower as lower_schedule
from loopwright.target import Target

DEFAULT_NAME = "default_function"


def lower(
    schedule: Schedule,
    args: Sequence[Argument],
    name: str = DEFAULT_NAME,
    simple_mode: bool = False,
) -> Lowered:
    """The loops that `schedule` describes, as a function of `args`. The result prints as text.

    `simple_mode` changes nothing: the loops are always as simple as they can be.
    """
    if not isinstance(schedule, Schedule):
        raise LoopwrightError(f"expected a schedule from te.create_schedule, got {schedule!r}.")
    if not isinstance(name, str) or not name:
        raise LoopwrightError(f"a kernel's name must be a string that is not empty, got {name!r}.")
    return _simplified(lower_schedule(schedule, args, name))


def _simplified(lowered: Lowered) -> Lowered:
    prepare = lowered.prepare and _simplified(lowered.prepare)
    return replace(lowered, kernel=simplify(lowered.kernel), prepare=prepare)


def build(
    inputs: Schedule | Lowered | Function | Sequence[Lowered | Function],
    args: Sequence[Argument] | None = None,
    target: Target | str | None = None,
    target_host: Target | str | None = None,
    name: str = DEFAULT_NAME,
    passes: Sequence[Pass] | None = None,
) -> CompiledModule:
    """Compiles a schedule and its `args`, or results of `lower` or `ir.parse`, to native code.

    The default target is this CPU. `passes` replaces the target's pipeline.
    """
    machine, functions = Target(target, target_host), lowered_functions(inputs, args, name)
    kernels = [
        _compile(x, f"loopwright_kernel{n}", machine, passes) for n, x in enumerate(functions)
    ]
    return CompiledModule(kernels, machine)


def lowered_functions(inputs: Any, args: Sequence[Argument] | None, name: str) -> list[Lowered]:
    listed = inputs if isinstance(inputs, list | tuple) and inputs else [inputs]
    if not all(isinstance(x, Lowered | Function) for x in listed):
        return [lower(inputs, args, name)]  # type: ignore[arg-type]
    if not isinstance(args, list | tuple | None):
        raise LoopwrightError(f"expected no arguments, got {args!r}. Name the target with target=.")
    functions = [x if isinstance(x, Lowered) else _from_function(x) for x in listed]
    names = [function.kernel.name for function in functions]
    if len(set(names)) < len(names):
        raise LoopwrightError(f"the functions of a module need different names, got {names}.")
    return functions


def _from_function(function: Function) -> Lowered:
    verify(function)
    if function.constants:
        raise LoopwrightError(f"the text of {function.name} has no values for its constants.")
    bound = {size_variable(extent) for buffer in function.buffers for extent in buffer.extents}
    for size in function.sizes:
        if size not in bound:
            raise LoopwrightError(f"no extent of an argument of {function.name} is {size.name}.")
    return Lowered(function, (), ("the indices in checked(), and the assertions",))


def _compile(
    lowered: Lowered, symbol: str, target: Target, passes: Sequence[Pass] | None
) -> Kernel:
    function = lowered.kernel
    for step in pipeline(lowered, target, passes):
        function = step.result
    return emit(lowered, function, symbol, target)


def pipeline(
    lowered: Lowered, target: Target, passes: Sequence[Pass] | None
) -> Iterator[Step[Function]]:
    """Runs the passes, and gives the function after each."""
    function = lowered.kernel
    if lowered.unwritten:
        raise LoopwrightError(
            f"{function.name} would leave its argument {lowered.unwritten[0]} unwritten, since the "
            "schedule inlines it or attaches it to a loop.\n"
            "  Take it out of the argument list, or call compute_root on its stage."
        )
    if not function.outputs:
        raise LoopwrightError(
            f"{function.name} would write nothing: add its output to the argument list."
        )
    if passes is not None and not (isinstance(passes, list | tuple) and all(map(_is_pass, passes))):
        raise LoopwrightError(f"passes must be a list of f(function, target), got {passes!r}.")
    backend = backend_of(target)
    if not target.gpu:
        require_unbound(function, target)
    # The standard pipeline is checked once, at its end. Any other is checked after each pass.
    check = verify if passes is not None else lambda _: None
    for step in run_passes(function, backend.passes if passes is None else passes, target, check):
        function = step.result
        yield step
    verify(function)
    if function.params != lowered.kernel.params or function.constants != lowered.kernel.constants:
        raise LoopwrightError("a pass may not change the parameters of a function.")
    backend.require_ready(function, target)


def _is_pass(step: Any) -> bool:
    try:
        inspect.signature(step).bind("function", "target")
    except (TypeError, ValueError):
        return False
    return True


def emit(lowered: Lowered, function: Function, symbol: str, target: Target) -> Kernel:
    """`function` is what the passes made of `lowered`."""
    data = {f"{symbol}_data{n}": array for n, array in enumerate(constant_values(lowered))}
    signature = signature_of(lowered, "cuda" if target.gpu else "cpu")
    return backend_of(target).emit(Entry(function, signature, symbol, tuple(data)), data, target)


def constant_values(lowered: Lowered) -> list[NDArray[Any]]:
    """Runs the stages that depend only on constants. That happens here, whatever the target."""
    arrays = {tensor: aligned_zeros(tensor.shape, tensor.type) for tensor in lowered.constants}
    computed = []
    for tensor, array in arrays.items():
        if isinstance(tensor.op, Constant):
            array[...] = tensor.op.array
        else:
            computed.append(array)
    if lowered.prepare is not None:
        prepare = replace(lowered.prepare, kernel=unbound(lowered.prepare.kernel))
        build(prepare, target="llvm")(*computed)
    return list(arrays.values())
