"""Expands float functions that have no instruction into arithmetic, or into a call to libm."""

from __future__ import annotations

import operator
from dataclasses import replace
from functools import reduce

from loopwright.ir import arith
from loopwright.ir.expr import TRANSCENDENTALS, Apply, Const, Expr, Op
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.stmt import Function, Section, Stmt
from loopwright.ir.visit import map_expressions, map_parts, rewrite
from loopwright.passes.elementary import EXPANSIONS
from loopwright.passes.elementary.floats import copysign, from_libm
from loopwright.target import Target


def expand_math(function: Function, target: Target) -> Function:
    """Expands each elementary function, power, and float `//` or `%` that the target lacks."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, Section):
            return map_expressions(stmt, lambda e: rewrite(e, _expand_in_kernel))
        return map_parts(stmt, visit, lambda e: rewrite(e, _expand))

    return replace(function, body=visit(function.body))


def _expand_in_kernel(node: Expr) -> Expr:
    """Like `_expand`, but keeps the functions that CUDA has, which use the GPU's hardware."""
    match node:
        case Apply(Op.SIGMOID, (x,)):
            e = Apply(Op.EXP, (arith.minimum(x, 40),))
            return e / (e + 1)
        case Apply(op) if op in TRANSCENDENTALS:
            return node
    return _expand(node)


def _expand(node: Expr) -> Expr:
    if not (isinstance(node, Apply) and node.type.is_float and node.type.lanes == 1):
        return node
    op, x, y = node.op, arith.rounded(node.operands[0]), arith.rounded(node.operands[-1])
    if op in TRANSCENDENTALS:
        return EXPANSIONS[op](*map(arith.rounded, node.operands))
    if op is Op.POWER and isinstance(y, Const) and y.value in (1, 2, 3, 4):
        return arith.rounded(reduce(operator.mul, [x] * int(y.value)))
    if op is Op.POWER:
        return from_libm(FUNCTIONS[op].c, x, y)
    if op in (Op.FLOORDIV, Op.MOD):
        return _divide(x, y)[op is Op.MOD]
    return node


def _divide(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Returns `x // y` and `x % y`, with NumPy's roundings and signs of zero."""
    zero, rest = arith.const(0, x.type), Apply(Op.FMOD, (x, y))
    is_over = (rest != 0) & ((y < 0) ^ (rest < 0))
    remainder = arith.select(is_over, rest + y, rest)
    nearly = (x - rest) / y - arith.cast(is_over, x.type)
    whole = arith.unary(Op.FLOOR, nearly)
    quotient = arith.select(nearly - whole > 0.5, whole + 1, whole)
    quotient = arith.select(nearly.equal(0), copysign(zero, x / y), quotient)
    return (
        arith.select(y.equal(0), x / y, quotient),
        arith.select(rest.equal(0), copysign(zero, y), remainder),
    )
