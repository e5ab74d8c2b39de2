"""Lowers a schedule to loop IR: the kernel, and the program that prepares its constants."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from loopwright.errors import LoopwrightError
from loopwright.ir import html
from loopwright.ir.expr import TRUE, Expr, Source, Var, size_variable
from loopwright.ir.program import Argument, Program
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import Buffer, Function
from loopwright.ir.tensor import Constant, Extern, Placeholder, Tensor
from loopwright.ir.visit import map_accesses, redirect
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.placement import Placement
from loopwright.schedule.primitives.scan_body import outside_error
from loopwright.schedule.primitives.schedule import Schedule
from loopwright.schedule.primitives.stage import Stage


@dataclass(frozen=True, eq=False, repr=False)
class Lowered:
    """A scheduled program as loops. It prints as text, and `build` takes it."""

    kernel: Function
    constants: tuple[Tensor, ...]  # the tensor in each of the kernel's constant buffers
    checks: tuple[str, ...]  # the loads that can be out of range at run time
    prepare: Lowered | None = None  # computes, in order, the constants that are not plain arrays
    unwritten: tuple[str, ...] = ()  # arguments that the schedule inlines or attaches
    updated: tuple[Buffer, ...] = ()  # the outputs that start with the value of an input

    def __repr__(self) -> str:
        return f"{self.prepare}\n\n{self.kernel}" if self.prepare else str(self.kernel)

    def _repr_html_(self) -> str:
        return html.code(repr(self))


def lower(schedule: Schedule, args: Sequence[Argument], name: str) -> Lowered:
    """Lowers `schedule` to a function of `args`. The loops are not simplified yet."""
    program = Program(args)
    own: dict[Argument, Tensor] = {tensor: schedule.own(tensor) for tensor in program.outputs}
    program = Program([own.get(arg, arg) for arg in program.args])
    for result in schedule.bounds_checks.values():
        if result.faults:
            raise LoopwrightError(result.faults[0])
    _require_bound(schedule, program)
    outputs = {tensor: schedule[tensor] for tensor in program.outputs}
    stored = [
        tensor for tensor, stage in outputs.items() if not (stage.attach_point or stage.is_inlined)
    ]
    unwritten = tuple(tensor.name for tensor in outputs if tensor not in stored)
    placement = Placement(schedule)
    for tensor, stage in outputs.items():
        if scan := placement.attach_points.scans.get(stage):
            raise outside_error(tensor.op, scan.op, "it cannot be an argument")

    wanted = [*stored, *(schedule[op].tensors[0] for op in schedule.outputs)]
    folded = foldable(placement.attach_points).difference(schedule[tensor] for tensor in wanted)
    kernel, constants = _function(name, placement, program.args, wanted, folded)
    kernel = replace(kernel, requires=_requirements(schedule, program))

    checks = tuple(check for result in schedule.bounds_checks.values() for check in result.checks)
    prepare = None
    if computed := [tensor for tensor in constants if not isinstance(tensor.op, Constant)]:
        preparation = _function(f"{name}.prepare", placement, computed, computed, set())
        prepare = Lowered(*preparation, checks)
    return Lowered(kernel, constants, checks, prepare, unwritten)


def _function(
    name: str,
    placement: Placement,
    args: Sequence[Argument],
    wanted: Sequence[Tensor],
    folded: set[Stage],
) -> tuple[Function, tuple[Tensor, ...]]:
    """Returns a function that computes the `wanted` tensors, and the constants that it reads."""
    buffers = {arg: _buffer(arg) for arg in args if isinstance(arg, Tensor)}
    written = set(wanted)
    storage = {t: b for t, b in buffers.items() if t in written or isinstance(t.op, Placeholder)}
    body, constants = placement.root(wanted, storage, folded, Scope.of_shapes(buffers))
    for tensor in constants:
        if isinstance(tensor.op, Placeholder):
            raise LoopwrightError(f"{tensor.name} is read, but is not in the argument list.")
    hidden: dict[Source, Buffer] = {tensor: _buffer(tensor) for tensor in constants}
    if hidden:
        body = map_accesses(body, redirect(hidden))
    params = tuple(arg if isinstance(arg, Var) else buffers[arg] for arg in args)
    outputs = tuple(buffer for tensor, buffer in buffers.items() if tensor in written)
    return Function(name, params, outputs, body, tuple(hidden.values())), constants


def _buffer(tensor: Tensor) -> Buffer:
    return Buffer(tensor.name, tensor.type, tensor.extents)


def foldable(attach_points: AttachPoints) -> set[Stage]:
    """Returns the stages that depend only on constants, and so can run during the build.

    A `te.extern` is never one, since its library may be for another machine.
    """
    from_call = set(attach_points.scans)
    from_constant: set[Stage] = set()
    for stage in attach_points.stages:
        producers = stage.producers()
        if (
            stage in from_call
            or isinstance(stage.op, Placeholder | Extern)
            or stage.op.scalars
            or from_call.intersection(producers)
        ):
            from_call.add(stage)
        elif isinstance(stage.op, Constant) or from_constant.intersection(producers):
            from_constant.add(stage)
    return from_constant


def _requirements(schedule: Schedule, program: Program) -> tuple[Expr, ...]:
    scope = Scope.of_shapes(program.tensors)
    conditions = (c for result in schedule.bounds_checks.values() for c in result.requires)
    simple = dict.fromkeys(simplify(condition, scope) for condition in conditions)
    return tuple(condition for condition in simple if condition is not TRUE)


def _require_bound(schedule: Schedule, program: Program) -> None:
    """Refuses a scalar variable that is neither an argument nor an extent of an argument."""
    extents = (size_variable(extent) for tensor in program.tensors for extent in tensor.extents)
    given = {value for value in (*program.args, *extents) if isinstance(value, Var)}
    for op in (*schedule.bounds_checks, *(tensor.op for tensor in program.tensors)):
        for var in op.scalars:
            if var not in given:
                raise LoopwrightError(
                    f"{op.name} uses {var.name}, whose value a call would not give.\n"
                    f"  Add {var.name} to the argument list, or make it an extent of an argument."
                )
