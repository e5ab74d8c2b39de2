"""The index algebra against brute force in Python's own integers."""

import itertools
import operator

from hypothesis import given
from hypothesis import strategies as st

from loopwright import te
from loopwright.ir import Apply, Const, Op, Select, Var, arith
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.schedule.lowering.domain import Loop

VARIABLES = x, y, z = [te.var(name) for name in "xyz"]
MEANINGS = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.FLOORDIV: lambda a, b: a // b if b else 0,
    Op.MOD: lambda a, b: a % b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: operator.not_,
}


def value(expr, point):
    match expr:
        case Var():
            return point[expr]
        case Const():
            return expr.value
        case Select(condition, then, otherwise):
            return value(then if value(condition, point) else otherwise, point)
    return MEANINGS[expr.op](*(value(operand, point) for operand in expr.operands))


def applied(ops, *operands):
    return st.builds(Apply, st.sampled_from(ops), st.tuples(*operands))


def comparisons(indices):
    return applied([Op.LT, Op.LT, Op.LE, Op.EQ, Op.NE], indices, indices)


def grown(indices):
    by_a_number = applied([Op.FLOORDIV, Op.MOD, Op.MUL], indices, numbers)
    digits = st.builds(lambda e, n, m: e // n * m + e % n, indices, st.integers(1, 6), numbers)
    return st.one_of(
        by_a_number,
        by_a_number,
        digits,
        applied([Op.ADD, Op.SUB], indices, indices),
        applied([Op.MIN, Op.MAX, Op.MUL, Op.FLOORDIV, Op.MOD, Op.AND], indices, indices),
        st.builds(Select, comparisons(indices), indices, indices),
    )


numbers = st.integers(-8, 12).map(te.const)
sums = st.builds(lambda a, b, c, d: x * a + y * b + z * c + d, *[st.integers(-4, 8)] * 4)
indices = st.recursive(st.sampled_from(VARIABLES) | sums | numbers, grown, max_leaves=6)
conditions = comparisons(indices) | applied([Op.AND, Op.OR], *[comparisons(indices)] * 2)
boxes = st.tuples(*[st.tuples(st.integers(-5, 3), st.integers(1, 6))] * 3)


def points_in(box):
    ranges = (range(begin, begin + extent) for begin, extent in box)
    return [dict(zip(VARIABLES, at, strict=True)) for at in itertools.product(*ranges)]


def scope_of(box):
    scope = Scope()
    for var, (begin, extent) in zip(VARIABLES, box, strict=True):
        scope = scope.loop(var, te.const(extent), te.const(begin))
    return scope


@given(indices | conditions, boxes, st.lists(conditions, max_size=2))
def test_simplifying_keeps_the_value_wherever_the_guards_hold(expr, box, guards):
    guard = arith.all_of(guards)
    simple = simplify(expr, scope_of(box).assume(guard))
    for point in points_in(box):
        assert not value(guard, point) or value(simple, point) == value(expr, point)


@given(indices, boxes, st.lists(conditions, max_size=2))
def test_bounds_hold_every_value(expr, box, guards):
    guard = arith.all_of(guards)
    low, high = scope_of(box).assume(guard).bounds(Linear.of(expr))
    for point in points_in(box):
        assert not value(guard, point) or low <= value(expr, point) <= high


@given(indices, boxes)
def test_extremes_over_loops_hold_for_each_value_of_the_rest(expr, box):
    box = (box[0], *((0, extent) for _, extent in box[1:]))
    scope = Scope().loop(x, te.const(box[0][1]), te.const(box[0][0]))
    loops = [Loop(None, var, te.const(box[n][1]), None) for n, var in ((1, y), (2, z))]
    low, high = (find(Linear.of(expr), loops, scope) for find in (least, greatest))
    for point in points_in(box):
        assert not low or value(low.expr(), {x: point[x]}) <= value(expr, point)
        assert not high or value(high.expr(), {x: point[x]}) >= value(expr, point)
