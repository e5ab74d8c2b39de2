"""Derivatives of one expression. A branch that is not taken adds nothing, not even a NaN."""

from __future__ import annotations

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import FALSE, TRUE, Apply, Call, Cast, Const, Expr, Load, Op, Select
from loopwright.te import expressions as e
from loopwright.te.derivatives.repeatable import repeatable

Path = tuple[Expr, ...]
"""Conditions, each of which is evaluated only if those before it hold."""


def zero(like: Any) -> Expr:
    return arith.const(0, like.type)


def total(terms: Sequence[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)


def guarded(path: Path, value: Expr, otherwise: Expr | None = None) -> Expr:
    """`value` where the whole path holds, and else `otherwise` or zero."""
    for condition in reversed(path):
        value = arith.select(condition, value, zero(value) if otherwise is None else otherwise)
    return value


def _if_greater(g: Expr, a: Expr, b: Expr) -> Expr:
    """`g` where a > b, and half of it at a tie. The stages for the two sides must agree on that."""
    if not (isinstance(a, Const) or isinstance(b, Const)):
        a, b = repeatable(a), repeatable(b)
    return arith.select(a > b, g, arith.select(a.equal(b), g * 0.5, zero(g)))


def _signed(g: Expr, x: Expr) -> Expr:
    return arith.select(x > 0, g, arith.select(x < 0, -g, zero(g)))


def _by_base(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    """b * a ** (b - 1), but 0 ** 0 is flat in `a`, and that slope has no derivative by `b`."""
    if isinstance(b, Const):
        return g * b * e.power(a, arith.const(b.value - 1, b.type)) if b.value else zero(g)
    is_corner = b.equal(0) & abs(1 / a).equal(math.inf)
    return g * arith.select(is_corner, e.sqrt(b) / (a + 1), b * e.power(a, b - 1))


def _by_exponent(g: Expr, y: Expr, a: Expr, b: Expr) -> Expr:
    """y * log(a). At a = 0, that and its derivatives have the limits of -a ** (just under b)."""
    if isinstance(a, Const) and a.value:
        return g * y * e.log(a)
    under = b * float(np.nextafter(*np.array([1, 0], b.type.numpy)))
    return g * arith.select(a.equal(0) & (b > 0), -e.power(a, under), y * e.log(a))


def _same(g: Expr, *_: Expr) -> Expr:
    return g


# For each operand: from (g, result, *operands), g times the derivative by that operand.
_PARTIALS: dict[Op, tuple[Callable[..., Expr], ...]] = {
    Op.ADD: (_same, _same),
    Op.SUB: (_same, lambda g, y, a, b: -g),
    Op.MUL: (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    Op.DIV: (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    Op.MOD: (_same, lambda g, y, a, b: -g * (a // b)),
    Op.FMOD: (_same, lambda g, y, a, b: -g * e.round((a - y) / b)),
    Op.MAX: (lambda g, y, a, b: _if_greater(g, a, b), lambda g, y, a, b: _if_greater(g, b, a)),
    Op.MIN: (lambda g, y, a, b: _if_greater(g, b, a), lambda g, y, a, b: _if_greater(g, a, b)),
    Op.POWER: (_by_base, _by_exponent),
    Op.NEG: (lambda g, y, x: -g,),
    Op.ABS: (lambda g, y, x: _signed(g, x),),
    Op.ROUNDED: (_same,),
    Op.SQRT: (lambda g, y, x: g * 0.5 / y,),
    Op.EXP: (lambda g, y, x: g * y,),
    Op.EXPM1: (lambda g, y, x: g * e.exp(x),),
    Op.LOG: (lambda g, y, x: g / x,),
    Op.LOG1P: (lambda g, y, x: g / (1 + x),),
    Op.LOG2: (lambda g, y, x: g / x * (1 / math.log(2)),),
    Op.LOG10: (lambda g, y, x: g / x * (1 / math.log(10)),),
    Op.TANH: (lambda g, y, x: g * (1 - y * y),),
    Op.SIGMOID: (lambda g, y, x: g * (y * (1 - y)),),
    Op.ERF: (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * e.exp(-x * x),),
    Op.SIN: (lambda g, y, x: g * e.cos(x),),
    Op.COS: (lambda g, y, x: -g * e.sin(x),),
}


def _parts(node: Expr) -> Sequence[Expr]:
    """The operands through which a small change reaches a node."""
    if not node.type.is_float:
        return ()
    if isinstance(node, Select):
        return node.operands[1:]
    is_smooth = isinstance(node, Cast | Call) or (isinstance(node, Apply) and node.op in _PARTIALS)
    return node.operands if is_smooth else ()


def _through(node: Expr, n: int, g: Expr, result: Expr) -> Expr:
    if isinstance(node, Call):
        raise LoopwrightError(f"the C function {node.function} has no derivative.")
    return _PARTIALS[node.op][n](g, result, *node.operands) if isinstance(node, Apply) else g


def tangents(roots: Sequence[Expr], of_leaf: Callable[[Expr], Expr | None]) -> list[Expr | None]:
    """The tangent of each root, given those of loads and variables. None is zero."""
    found: dict[Expr, Expr | None] = {}
    for node in postorder(roots, _parts):
        if not (given := [found[x] for x in _parts(node)]):
            found[node] = of_leaf(node) if node.type.is_float else None
        elif all(t is None for t in given):
            found[node] = None
        elif isinstance(node, Select):
            found[node] = arith.select(
                node.condition, *(zero(node) if t is None else t for t in given)
            )
        else:
            terms = [_through(node, n, t, node) for n, t in enumerate(given) if t is not None]
            found[node] = arith.cast(total(terms), node.type)
    return [found[x] for x in roots]


def adjoints(
    seeds: Sequence[tuple[Expr, Expr]], is_live: Callable[[Load], bool], stored: Mapping[Expr, Expr]
) -> Iterator[tuple[Load, Path, Expr]]:
    """For each live load: when it counts, and its adjoint then. `seeds` has those of the roots.

    A root that is `stored` is read back and not computed again.
    """
    order, live = list(postorder([root for root, _ in seeds], _parts)), set[Expr]()
    for node in order:
        if (isinstance(node, Load) and is_live(node)) or not live.isdisjoint(_parts(node)):
            live.add(node)
    arrived: dict[Expr, list[tuple[Path, Expr]]] = defaultdict(list)
    for root, seed in seeds:
        arrived[root].append(((), seed))
    for node in (x for x in reversed(order) if x in live):
        path, g = _merged(arrived.pop(node))
        if isinstance(node, Load):
            yield node, path, g
        for n, part in enumerate(_parts(node)):
            if part in live and isinstance(node, Select):
                arrived[part].append(((*path, ~node.condition if n else node.condition), g))
            elif part in live:
                term = _through(node, n, g, stored.get(node, node))
                arrived[part].append((path, arith.cast(term, part.type)))


def _merged(arrivals: Sequence[tuple[Path, Expr]]) -> tuple[Path, Expr]:
    """One path and one adjoint for all, so that the paths through a shared node do not multiply."""
    paths = [path for path, _ in arrivals]
    shared = 0
    while all(len(x) > shared and x[shared] is paths[0][shared] for x in paths):
        shared += 1
    rests = dict.fromkeys(x[shared:] for x in paths)
    adjoint = total([guarded(path[shared:], g) for path, g in arrivals])
    if () in rests or any(len(x) == 1 and (~x[0],) in rests for x in rests):
        return paths[0][:shared], adjoint
    either = functools.reduce(operator.or_, (guarded(x, TRUE, FALSE) for x in rests))
    return (*paths[0][:shared], either), adjoint
