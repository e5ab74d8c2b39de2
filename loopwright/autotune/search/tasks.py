"""Checks a user's task, sizes and inputs, and turns them into the spaces to search."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.search.space import RuleSpace, Space
from loopwright.autotune.search.templates import Template, TemplateSpace, TemplateTask
from loopwright.autotune.search.versions import typical_sizes
from loopwright.driver import lower
from loopwright.driver.inputs import Given, converted
from loopwright.errors import LoopwrightError
from loopwright.ir.expr import Var
from loopwright.ir.program import Argument, Program
from loopwright.schedule import create_schedule

Tunable = Sequence[Argument] | TemplateTask
SizeList = Sequence[Mapping[Any, int]] | Mapping[Any, int | Sequence[int]]


def spaces_of(
    task: Tunable,
    machine: Machine,
    sizes: SizeList | None,
    inputs: Given,
    exact: bool,
    learned: bool = True,
) -> list[tuple[Space, Given]]:
    """Returns a space and its inputs for each set of sizes. Other tasks' entries are ignored."""
    if isinstance(task, Template):
        raise LoopwrightError(f"give the template its arguments, as in {task.name}.task(...).")
    template = TemplateSpace(task, machine) if isinstance(task, TemplateTask) else None
    program = template.program if template else Program(task)  # type: ignore[arg-type]
    if program.outputs and not template:
        lower(create_schedule(program.outputs), program.args)  # fail now, not in every trial
    own = {*program.args, *program.sizes}
    if isinstance(inputs, Mapping):  # keys may be names, as they must be for a template
        named = {x.name: x for x in (*program.sizes, *program.args)}
        inputs = {named.get(key, key): value for key, value in inputs.items()}
        inputs = {key: value for key, value in inputs.items() if key in own}
    given = converted(inputs, own.difference(program.outputs))
    is_open = program.sizes and program.outputs and given.keys().isdisjoint(program.sizes)
    if is_open := is_open and not (template or machine.target.gpu or _lists_any(sizes, program)):
        sizes = typical_sizes(program, machine)
    points = _points(program, sizes, given)
    if template:
        if len(points) > 1:
            raise LoopwrightError("a template is tuned at one size. Make a task for each.")
        template.sizes = points[0]
    borders = [_borders(x, points) if is_open else () for x in points]
    spaces = (
        template or RuleSpace(program, machine, x, exact, y, learned)
        for x, y in zip(points, borders, strict=True)
    )
    return [(x, dict([*given.items(), *x.sizes.items()])) for x in spaces]


def _borders(point: dict[Var, int], points: Sequence[dict[Var, int]]) -> list[dict[Var, int]]:
    """Returns sizes at the edge of those that are nearest to `point`, and that no tile divides."""

    def volume(sizes: dict[Var, int]) -> int:
        return math.prod(sizes.values())

    def between(own: int, other: int) -> int:
        middle = math.isqrt(own * other)
        if own == other:
            return own
        odd = middle | 1
        return max(odd - 2, own) if own < other else odd

    ordered = sorted(points, key=volume)
    n = ordered.index(point)
    neighbours = ordered[max(n - 1, 0) : n] + ordered[n + 1 : n + 2]
    return [{var: between(size, other[var]) for var, size in point.items()} for other in neighbours]


def _lists_any(sizes: SizeList | None, program: Program) -> bool:
    """Whether `sizes` has a key of this program. A malformed value counts, to be refused."""
    listed = [sizes] if isinstance(sizes, Mapping) else sizes or ()
    if not isinstance(listed, list | tuple) or not all(isinstance(x, Mapping) for x in listed):
        return True
    return any(var in x or var.name in x for x in listed for var in program.sizes)


def _points(program: Program, sizes: SizeList | None, given: Given) -> list[dict[Var, int]]:
    """Returns the sets of sizes to tune at. A size may be keyed by its variable or by its name."""
    if isinstance(sizes, Mapping):
        lines = (np.atleast_1d(np.asarray(line, object)) for line in sizes.values())
        sizes = [dict(zip(sizes, values, strict=True)) for values in itertools.product(*lines)]
    is_list = isinstance(sizes, list | tuple | None)
    if not is_list or not all(isinstance(x, Mapping) for x in sizes or ()):
        raise LoopwrightError(
            f"sizes must be a list such as [{{n: 64}}, {{n: 4096}}], got {sizes!r}."
        )
    points = {}
    for listed in sizes or [{}]:
        point = {}
        for var in program.sizes:
            default = given[var].item() if var in given else None
            size = listed.get(var, listed.get(var.name, default))
            if size is None:
                raise LoopwrightError(
                    f"cannot time a program without a size for {var.name}.\n"
                    f"  List the sizes to tune at, as in sizes={{{var.name}: [64, 4096]}}, "
                    f"or with --size {var.name}=64 on the command line."
                )
            if not (isinstance(size, numbers.Integral) and int(size) >= 0):
                raise LoopwrightError(f"{var.name} must be an integer from 0 up, got {size!r}.")
            point[var] = int(size)
        points[tuple(point.values())] = point
    return list(points.values())


def require_used(programs: Sequence[Program], inputs: Given | None, sizes: SizeList | None) -> None:
    """Raises if `inputs` or `sizes` has a key that belongs to none of the programs."""
    known = {key for x in programs for arg in (*x.args, *x.sizes) for key in (arg, arg.name)}
    for keys in (inputs or {}, *([sizes] if isinstance(sizes, Mapping) else sizes or ())):
        if strays := [key for key in keys if key not in known]:
            raise LoopwrightError(f"{strays[0]!r} is not an input or a symbolic size of any task.")
