"""Defines `te.scatter`, which writes at indices that are computed or read from data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loopwright.dtypes import INDEX
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load, Operand, Reduce, Var
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.tensor import Scatter, Tensor, copy_of
from loopwright.ir.visit import nodes, substitute
from loopwright.te.tensors import Shape, axes_for, checked_body

Combine = Callable[[Expr, Expr], Operand]


def scatter(
    base: Tensor,
    shape: Shape,
    fscatter: Callable[..., Sequence[object]],
    combiner: Combine | None = None,
    name: str = "scatter",
) -> Tensor:
    """Returns a copy of `base` with one update for each point of `shape`, in row-major order.

    `fscatter(i, j, ...)` gives `(indices, value)`. The element at those indices becomes `value`,
    or `combiner(element, value)`. A histogram of `X` is

        te.scatter(zeros, X.shape, lambda i: (X[i], 1), te.sum)
    """
    if not isinstance(base, Tensor):
        raise LoopwrightError(f"te.scatter starts from a tensor, got {base!r}.")
    if combiner is not None and not callable(combiner):
        raise LoopwrightError(f"the combiner of {name} must be a function, got {combiner!r}.")
    axes = axes_for(shape, fscatter, name)
    body = checked_body(name, axes, _update(fscatter(*axes), base, name), keep=False)

    old, new = Var(base.type, "old"), Var(base.type, "new")
    combined = arith.cast(arith.convert(combiner(old, new) if combiner else new), base.type)
    if any(isinstance(node, Load | Axis | Reduce) for node in nodes(combined)):
        raise LoopwrightError(f"the combiner of {name} may not use a tensor or an axis.")

    free = _determined(axes, body[1:])
    marked = {x: Axis(INDEX, x.name, x.begin, x.extent, x not in free) for x in axes}
    body = tuple(substitute(value, marked) for value in body)
    start = copy_of(base, name)
    return Scatter(name, tuple(marked.values()), body, (start,), old, new, combined).output(0)


def _update(given: object, base: Tensor, name: str) -> list[Expr]:
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise LoopwrightError(f"the function of {name} must give (indices, value), got {given!r}.")
    indices, value = given
    element = base(*indices) if isinstance(indices, list | tuple) else base(indices)
    return [arith.cast(arith.convert(value, base.type), base.type), *element.operands]


def _determined(axes: Sequence[Axis], indices: Sequence[Expr]) -> set[Var]:
    """Returns the axes whose values follow from the indices, so their iterations cannot collide.

    With j in [0, 4), `i * 4 + j` determines i, because j spans less than one step of i. With i
    known, it determines j too.
    """
    scope = Scope().over(axes)
    unknown: set[Var] = set(axes)
    for _ in axes:
        for form in map(Linear.of, indices):
            varying = Linear({x: c for x, c in form.terms.items() if x.variables & unknown})
            for atom, step in varying.terms.items():
                low, high = scope.bounds(varying.without(atom))
                if isinstance(atom, Axis) and high - low < abs(step):
                    unknown.discard(atom)
    return {axis for axis in axes if axis not in unknown}
