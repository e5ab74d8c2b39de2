"""Joins several lowerings of one program into a kernel that picks among them at each call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce

from loopwright.dtypes import FLOAT32, INDEX
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Op, Source, Var
from loopwright.ir.stmt import Buffer, Function, Stmt, block, branch
from loopwright.ir.tensor import Compute, Constant, Tensor, operations
from loopwright.ir.visit import map_accesses, redirect, rewrite_loads
from loopwright.schedule.lowering.lower import Lowered

Points = Sequence[Mapping[Var, int]]
"""The values of the symbolic sizes that one version is meant for."""


def nearest(versions: Sequence[Lowered], points: Sequence[Points]) -> Lowered:
    """Returns a kernel that runs the version with the point nearest, by ratio, to the call's sizes.

    Versions that compute a constant in the same way, such as by packing it alike, share one copy.
    """
    if len(versions) == 1:
        return versions[0]
    first, constants = versions[0].kernel, _Constants()
    distances = [reduce(arith.minimum, map(_distance, own)) for own in points]
    bodies = [_moved(version, first.buffers, constants) for version in versions]
    body = bodies[-1]
    for n in reversed(range(len(versions) - 1)):
        is_nearest = arith.all_of(distances[n] <= other for other in distances[n + 1 :])
        body = branch(is_nearest, bodies[n], body)
    kernel = replace(first, body=body, constants=tuple(constants.buffers.values()))
    prepare = _preparation(versions, constants)
    return replace(versions[0], kernel=kernel, constants=tuple(constants.buffers), prepare=prepare)


class _Constants:
    """The constants of a joined function. Tensors that have the same definition count as one."""

    def __init__(self) -> None:
        self.buffers: dict[Tensor, Buffer] = {}
        self._firsts: dict[Tensor, Tensor] = {}
        self._by_definition: dict[object, Tensor] = {}
        self._axes: list[Var] = []  # stand in for any stage's own, so that bodies compare

    def first(self, tensor: Tensor) -> Tensor:
        """Returns the first tensor that was seen with the definition of this one."""
        for op in operations([tensor.op]) if tensor not in self._firsts else ():
            for output in (x for x in op.outputs if x not in self._firsts):
                definition: object = output
                if isinstance(op, Compute):
                    self._axes += (Var(INDEX, "i") for _ in op.axis[len(self._axes) :])
                    element = op.at(self._axes[: len(op.axis)], output.value_index)
                    sources: dict[Source, Source] = {x: self._firsts[x] for x in op.input_tensors}
                    definition = rewrite_loads(element, redirect(sources)), *output.extents
                self._firsts[output] = self._by_definition.setdefault(definition, output)
        return self._firsts[tensor]


def _preparation(versions: Sequence[Lowered], wanted: _Constants) -> Lowered | None:
    """Joins the functions that compute the constants, leaving out those that add nothing."""
    computed = {x: own for x, own in wanted.buffers.items() if not isinstance(x.op, Constant)}
    constants, bodies, done = _Constants(), [], set[Tensor]()
    for version in versions:
        own = [wanted.first(x) for x in version.constants if not isinstance(x.op, Constant)]
        if version.prepare and not done.issuperset(own):
            bodies.append(_moved(version.prepare, [computed[x] for x in own], constants))
            done.update(own)
    outputs, given = tuple(computed.values()), constants.buffers
    function = Function("prepare", outputs, outputs, block(bodies), tuple(given.values()))
    return Lowered(function, tuple(given), versions[0].checks) if bodies else None


def _moved(version: Lowered, buffers: Sequence[Buffer], constants: _Constants) -> Stmt:
    """Returns the body of `version` on other buffers, and adds its new constants to `constants`."""
    function = version.kernel
    storage: dict[Source, Buffer] = dict(zip(function.buffers, buffers, strict=True))
    for tensor, buffer in zip(version.constants, function.constants, strict=True):
        storage[buffer] = constants.buffers.setdefault(constants.first(tensor), buffer)
    return map_accesses(function.body, redirect(storage))


def _distance(point: Mapping[Var, int]) -> Expr:
    total: Expr = arith.const(0, FLOAT32)
    for var, size in point.items():
        gap = arith.unary(Op.LOG, abs(arith.cast(var, FLOAT32)) + 1) - math.log(abs(size) + 1)
        total += gap * gap
    return total
