"""Implements `check`, which tests a schedule in the interpreter, and its code against NumPy."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loopwright.driver.artifacts import Constants, KernelArtifact, given_constants, pipeline
from loopwright.driver.backends import emit
from loopwright.driver.building import lower
from loopwright.driver.case import Case
from loopwright.driver.checking_intrinsics import compare
from loopwright.driver.compiled import CompiledModule
from loopwright.driver.inputs import Given
from loopwright.errors import LoopwrightError
from loopwright.ir.interpreter import TooLongError, interpret
from loopwright.ir.program import Argument, Program
from loopwright.ir.visit import invocations
from loopwright.passes import Pass
from loopwright.schedule import Schedule
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.target import Target


@dataclass(frozen=True)
class Checked:
    """The result of a `check` that passed. It says how much was checked."""

    compared: int
    """How many elements of the outputs were compared with the reference."""
    tolerance: float
    """The relative error that was allowed."""
    is_interpreted: bool
    """Whether the interpreter ran to the end, and was not cut short by `steps`."""


def check(
    schedule: Schedule | Intrinsic,
    args: Sequence[Argument] | None = None,
    inputs: Given | None = None,
    target: Target | str | None = None,
    passes: Sequence[Pass] | None = None,
    seed: int = 0,
    steps: float = 200_000,
) -> Checked:
    """Raises an error if the loops of `schedule` misbehave, or if the kernel's answer is wrong.

    The interpreter looks for accesses out of range, reads of unwritten memory and races, for up to
    `steps` loop iterations. It runs the lowered loops and, if you give `passes`, also their result.
    Then the native kernel is compared with a NumPy evaluation of the definition. For a GPU, only
    the lowered loops are interpreted, and the kernel runs only if this machine has the GPU.

    `inputs` maps tensors to arrays, and sizes and scalars to numbers. The rest are generated.

    Given an intrinsic and no `args`, it compares the implementation with the definition, on random
    and extreme inputs. It does that first for each intrinsic of a schedule.
    """
    if not (isinstance(steps, int | float) and isinstance(seed, int) and seed >= 0):
        raise LoopwrightError(f"steps and seed must be numbers, got {steps!r} and {seed!r}.")
    machine = Target(target).best_here
    if isinstance(schedule, Intrinsic):
        if args is not None or passes is not None:
            raise LoopwrightError(
                f"{schedule.name} is an intrinsic, so it takes no args or passes."
            )
        cases = compare(schedule, inputs, machine, seed)
        return Checked(sum(x.compared for x in cases), cases[0].tolerance, False)
    lowered = lower(schedule, args)  # type: ignore[arg-type]
    calls = (
        x for part in (lowered, lowered.prepare) if part for x in invocations(part.kernel.body)
    )
    for routine in dict.fromkeys(x.routine for x in calls):
        if isinstance(routine, Intrinsic):
            compare(routine, None, machine, seed)
    stages = [lowered.kernel, *(step.result for step in pipeline(lowered, machine, passes))]
    code, given = emit(lowered, stages[-1], machine), given_constants(lowered)
    kernel = KernelArtifact(code, Constants.of(lowered, given)).filled([x.array for x in given])
    case = Case.of(Program(args or ()), inputs, seed)

    function = lowered.kernel
    values: dict[Any, Any] = dict(zip(function.params, case.arguments, strict=True))
    constants = map(kernel.data.get, kernel.entry.constants)
    values.update(zip(function.constants, constants, strict=True))
    for var, size in zip(function.sizes, kernel.entry.signature.sizes, strict=True):
        values[var] = case.arguments[size.param].shape[size.dimension]
    is_interpreted = True
    try:
        for version in stages[:1] if passes is None or machine.gpu else (stages[0], stages[-1]):
            interpret(version, values, steps)
            _require_right(case, "interpreted")
    except TooLongError:
        is_interpreted = False
        warnings.warn(
            f"the interpreter stopped after {steps:,} iterations. Check smaller sizes too, "
            "or raise steps=.",
            stacklevel=2,
        )
    if machine.gpu and not machine.runs_here:
        warnings.warn(
            f'no GPU here runs "{machine}", so the kernel was compiled but not run.', stacklevel=2
        )
    else:
        case.poison()
        CompiledModule([[kernel]], machine)(*case.arguments)
        _require_right(case, "native")
    return Checked(case.compared, case.tolerance, is_interpreted)


def _require_right(case: Case, how: str) -> None:
    if problem := case.mismatch():
        raise LoopwrightError(f"the {how} kernel differs from the reference: {problem}.")
