"""Defines `te.extend`, which gives a tensor a value at every index, as `numpy.pad` would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.dag import postorder
from loopwright.ir.expr import ZERO, Axis, Expr, Load, Operand, sorted_variables
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.tensor import Tensor

EdgeMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


@dataclass(frozen=True, eq=False)
class Extended:
    """What `te.extend` returns. `E[i, j]` and `E(i, j)` read an element, at any integers."""

    tensor: Tensor
    mode: EdgeMode
    value: Expr

    __iter__ = None  # or Python would iterate by indexing, which never ends
    hint_as_operand = " Read an element of it, as in A[i, j]."

    def __call__(self, *indices: object) -> Expr:
        element = self.tensor(*indices)
        scope = _scope_of(element)
        pairs = list(zip(element.operands, self.tensor.extents, strict=True))
        if self.mode != "constant":
            return Load(self.tensor, tuple(_folded(i, n, self.mode, scope) for i, n in pairs))
        tests = (arith.in_range([i], [n]) for i, n in pairs)
        inside = arith.all_of(test for test in tests if not proves(scope, test))
        return arith.select(inside, element, self.value)

    def __getitem__(self, indices: object) -> Expr:
        return self(*indices) if isinstance(indices, tuple) else self(indices)

    def __repr__(self) -> str:
        return f"extend({self.tensor.name}, {self.mode!r})"


def extend(tensor: Tensor, mode: EdgeMode = "constant", value: Operand = 0) -> Extended:
    """Returns a view of `tensor` that can be read at any indices. It is not a stage.

    The modes are those of `numpy.pad`. Around `a b c`, they give:

        "constant"   0 0 | a b c | 0 0, or `value`
        "edge"       a a | a b c | c c
        "reflect"    c b | a b c | b a
        "symmetric"  b a | a b c | c b
        "wrap"       b c | a b c | a b
    """
    if not isinstance(tensor, Tensor):
        raise LoopwrightError(f"te.extend takes a tensor, got {tensor!r}.")
    if not isinstance(mode, str) or mode not in get_args(EdgeMode):
        raise LoopwrightError(f"mode must be one of {', '.join(get_args(EdgeMode))}, got {mode!r}.")
    if mode != "constant" and any(n is ZERO for n in tensor.extents):
        raise LoopwrightError(f"{tensor!r} has no element for mode {mode!r} to repeat.")
    return Extended(tensor, mode, arith.cast(arith.convert(value, tensor.type), tensor.type))


def _folded(i: Expr, n: Expr, mode: EdgeMode, scope: Scope) -> Expr:
    """Maps `i` into [0, n). Regions and loop partitioning recognise exactly these forms."""
    if proves(scope, arith.in_range([i], [n])):
        return i
    if mode == "wrap":
        return i % n
    if mode != "edge":
        repeats = int(mode == "symmetric")  # whether the mirror image repeats the end
        period, far = (simplify(2 * n - 2 + x, Scope()) for x in (2 * repeats, repeats))
        if proves(scope, (i <= far) & (-repeats - i <= far)):
            distance = arith.maximum(i, -repeats - i)
        else:  # one reflection may not be enough
            distance = i % arith.maximum(period, 1)
        i = arith.minimum(distance, far - distance)
        if proves(scope, arith.in_range([i], [n])):
            return i
    return arith.minimum(arith.maximum(i, 0), n - 1)


def _scope_of(expr: Expr) -> Scope:
    """Returns the scope in which each axis that `expr` uses is in its range."""

    def axes_in(*parts: Expr) -> list[Axis]:
        return [x for part in parts for x in sorted_variables(part) if isinstance(x, Axis)]

    scope = Scope()
    for axis in postorder(axes_in(expr), lambda x: axes_in(x.begin, x.extent)):
        scope = scope.loop(axis, axis.extent, axis.begin)
    return scope
