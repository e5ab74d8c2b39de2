"""Joins several lowerings of one program into a kernel that picks among them at each call."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from loopwright.dtypes import FLOAT32
from loopwright.ir import arith
from loopwright.ir.expr import Expr, Op, Source, Var
from loopwright.ir.stmt import Buffer, Function, Stmt, block, branch
from loopwright.ir.tensor import Constant, Tensor
from loopwright.ir.visit import map_accesses, redirect
from loopwright.schedule.lowering.lower import Lowered


def nearest(versions: Sequence[Lowered], sizes: Sequence[Mapping[Var, int]]) -> Lowered:
    """Returns a kernel that runs the version whose `sizes` are nearest, by ratio, to the call's."""
    if len(versions) == 1:
        return versions[0]
    first, distances = versions[0].kernel, list(map(_distance, sizes))
    constants: dict[Tensor, Buffer] = {}
    bodies = [_moved(version, first.buffers, constants) for version in versions]
    body = bodies[-1]
    for n in reversed(range(len(versions) - 1)):
        is_nearest = arith.all_of(distances[n] <= other for other in distances[n + 1 :])
        body = branch(is_nearest, bodies[n], body)
    kernel = replace(first, body=body, constants=tuple(constants.values()))
    prepare = _preparation(versions, constants)
    return replace(versions[0], kernel=kernel, constants=tuple(constants), prepare=prepare)


def _preparation(versions: Sequence[Lowered], wanted: Mapping[Tensor, Buffer]) -> Lowered | None:
    computed = {x: buffer for x, buffer in wanted.items() if not isinstance(x.op, Constant)}
    constants: dict[Tensor, Buffer] = {}
    bodies = [
        _moved(
            version.prepare, [computed[x] for x in version.constants if x in computed], constants
        )
        for version in versions
        if version.prepare
    ]
    outputs = tuple(computed.values())
    function = Function("prepare", outputs, outputs, block(bodies), tuple(constants.values()))
    return Lowered(function, tuple(constants), versions[0].checks) if bodies else None


def _moved(version: Lowered, buffers: Sequence[Buffer], constants: dict[Tensor, Buffer]) -> Stmt:
    """Returns the body of `version` on other buffers, and adds its new constants to `constants`."""
    function = version.kernel
    storage: dict[Source, Buffer] = dict(zip(function.buffers, buffers, strict=True))
    for tensor, buffer in zip(version.constants, function.constants, strict=True):
        storage[buffer] = constants.setdefault(tensor, buffer)
    return map_accesses(function.body, redirect(storage))


def _distance(point: Mapping[Var, int]) -> Expr:
    total: Expr = arith.const(0, FLOAT32)
    for var, size in point.items():
        gap = arith.unary(Op.LOG, abs(arith.cast(var, FLOAT32)) + 1) - math.log(abs(size) + 1)
        total += gap * gap
    return total
