"""Implements `lower`, which turns a schedule into loops, and `build`, which compiles them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from loopwright.cache import disk_cached
from loopwright.driver.artifacts import KernelArtifact, given_constants
from loopwright.driver.backends import backend_of
from loopwright.driver.compiled import CompiledModule
from loopwright.driver.in_place import InPlace, Places, places, updating
from loopwright.driver.kernels import signature_of
from loopwright.errors import LoopwrightError
from loopwright.ir import Function, nodes
from loopwright.ir.expr import Expr, Var, size_variable
from loopwright.ir.program import Argument, Program
from loopwright.ir.tensor import Constant
from loopwright.ir.verify import verify
from loopwright.ir.visit import invocations
from loopwright.passes import Pass
from loopwright.passes.simplify import simplify
from loopwright.schedule import Lowered, Schedule
from loopwright.schedule.lowering.lower import lower as lower_schedule
from loopwright.target import Target

DEFAULT_NAME = "default_function"


def lower(
    schedule: Schedule,
    args: Sequence[Argument],
    name: str = DEFAULT_NAME,
    simple_mode: bool = False,
    in_place: InPlace | None = None,
) -> Lowered:
    """Returns the loops that `schedule` describes, as a function of `args` that prints as text.

    `simple_mode` is accepted for TVM's sake and ignored: the loops are always simplified.
    `in_place` is as for `build`.
    """
    if not isinstance(schedule, Schedule):
        raise LoopwrightError(f"expected a schedule from te.create_schedule, got {schedule!r}.")
    if not isinstance(name, str) or not name:
        raise LoopwrightError(f"a kernel's name must be a string that is not empty, got {name!r}.")
    return updating(_simplified(lower_schedule(schedule, args, name)), places(in_place, [args])[0])


def _simplified(lowered: Lowered) -> Lowered:
    prepare = lowered.prepare and _simplified(lowered.prepare)
    return replace(lowered, kernel=simplify(lowered.kernel), prepare=prepare)


def build(
    inputs: Schedule | Lowered | Function | Sequence[Lowered | Function],
    args: Sequence[Argument] | Target | str | None = None,
    target: Target | str | None = None,
    target_host: Target | str | None = None,
    name: str = DEFAULT_NAME,
    passes: Sequence[Pass] | None = None,
    in_place: InPlace | None = None,
) -> CompiledModule:
    """Compiles a schedule and its `args`, or results of `lower` or `ir.parse`, to native code.

    The default target is this CPU. `passes` replaces the target's pipeline. Without it, code
    that was compiled before comes from the cache. `in_place` maps outputs to the inputs that they
    overwrite. A call passes one array for both, in the position of the input. Lowered functions
    take no `args`, so their target may come second.
    """
    if isinstance(args, Target | str):
        if isinstance(inputs, Schedule) or target is not None:
            raise LoopwrightError(f"expected a list of tensors as the arguments, got {args!r}.")
        args, target = None, args
    machine = Target(target, target_host)
    if isinstance(inputs, Schedule):
        requests = [BuildRequest.of_schedule(inputs, args, name)]  # type: ignore[arg-type]
    else:
        requests = list(map(BuildRequest.of_lowered, lowered_functions(inputs, args, name)))
    (pairs,) = places(in_place, [args if isinstance(inputs, Schedule) and args else []])
    requests = [request.updating(pairs) for request in requests]
    module = build_all([requests] * len(machine.variants), machine, passes)
    if args is not None and len(requests) == 1 and not pairs:
        module.arguments = {module.entry_name: tuple(args)}
    return module


class BuildRequest(NamedTuple):
    """A function to build, with a cache key that can be made without lowering it."""

    key: object  # everything that the code depends on, except the target
    given: Sequence[Constant]  # the user's constants, whose values are not in the key
    lower: Callable[[], Lowered]

    @staticmethod
    def of_schedule(schedule: Schedule, args: Sequence[Argument], name: str) -> BuildRequest:
        program, outputs = Program(args), [op.output(0) for op in schedule.outputs]
        known = {x: schedule.own(x) for x in program.outputs}
        own = [known.get(arg, arg) for arg in program.args]  # type: ignore[arg-type]
        everything = Program(list(dict.fromkeys([*own, *outputs])))
        positions = {x: n for n, x in enumerate(everything.args)}
        key = (
            everything.to_json(data=False),
            [[positions[x] for x in group] for group in (own, outputs)],
            [schedule.trace.encode(x) for x in known.values()],
            schedule.trace.steps,
            [stage.writers for stage in schedule.stages],
            [_creation_order(extent) for tensor in program.tensors for extent in tensor.extents],
            name,
        )
        given = [op for op in schedule.bounds_checks if isinstance(op, Constant)]
        return BuildRequest(key, given, lambda: lower(schedule, args, name))

    @staticmethod
    def of_lowered(lowered: Lowered) -> BuildRequest:
        given = given_constants(lowered)
        parts = list(filter(None, (lowered, lowered.prepare)))
        sources = [[type(x.op) for x in part.constants] for part in parts]
        repeats = list(map(given.index, given))
        # The text has only the name of each intrinsic.
        routines = [x.routine.digest for part in parts for x in invocations(part.kernel.body)]
        key = str(lowered), signature_of(lowered), lowered.unwritten, sources, repeats, routines
        return BuildRequest(key, given, lambda: lowered)

    @property
    def arrays(self) -> list[Any]:
        return [x.array for x in self.given]

    def updating(self, pairs: Places) -> BuildRequest:
        key = (self.key, pairs) if pairs else self.key
        return BuildRequest(key, self.given, lambda: updating(self.lower(), pairs))


def _creation_order(extent: Expr) -> list[int]:
    """Returns the order in which the size variables in `extent` were created, for a cache key.

    That order decides their order in a call, but the program's JSON does not record it.
    """
    serials = [node.serial for node in nodes(extent) if isinstance(node, Var)]
    return sorted(range(len(serials)), key=serials.__getitem__)


def build_all(
    requests: Sequence[Sequence[BuildRequest]], target: Target, passes: Sequence[Pass] | None = None
) -> CompiledModule:
    """Builds a module. `requests` has one list of functions for each variant of the target."""
    symbols = (f"loopwright_kernel{n}" for n in itertools.count())
    variants = [
        [cached_artifact(x, next(symbols), variant, passes).filled(x.arrays) for x in own]
        for variant, own in zip(target.variants, requests, strict=True)
    ]
    return CompiledModule(variants, target)


def cached_artifact(
    request: BuildRequest, symbol: str, target: Target, passes: Sequence[Pass] | None = None
) -> KernelArtifact:
    """Compiles one function, or finds it in the disk cache."""

    def compiled() -> KernelArtifact:
        return KernelArtifact.of(request.lower(), request.given, symbol, target, passes)

    if passes is not None:  # no key could cover what a user's passes depend on
        return compiled()
    tools = target.identity, Target("llvm").identity, backend_of(target).tool_version()
    return disk_cached((request.key, symbol, *tools), compiled)


def lowered_functions(inputs: object, args: Sequence[Argument] | None, name: str) -> list[Lowered]:
    """Converts the `inputs` of `build` to a list of lowered functions."""
    listed: Sequence[Any] = inputs if isinstance(inputs, list | tuple) and inputs else [inputs]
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
