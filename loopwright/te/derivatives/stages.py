"""What both directions need to know of stages: reductions, scatters, and how to make new ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.dtypes import INDEX, INT64
from loopwright.errors import LoopwrightError
from loopwright.ir import arith
from loopwright.ir.expr import Axis, Expr, Load, Op, Reduce, plain_op
from loopwright.ir.tensor import Compute, Scatter, Tensor, spatial_axis
from loopwright.ir.visit import rewrite, substitute
from loopwright.te import reductions
from loopwright.te.scatters import scatter
from loopwright.te.tensors import compute, own_body


def listed(tensors: Any, what: str) -> list[Tensor]:
    """A float tensor or a sequence of them, as a list. `what` names it in the error."""
    items = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
    for x in items:
        if not isinstance(x, Tensor):
            raise LoopwrightError(f"{what} must be a tensor or a list of tensors, got {x!r}.")
        if not x.type.is_float:
            raise LoopwrightError(f"a derivative needs floats, and {x.name} is {x.dtype}.")
    return items


def require_alike(seeds: Sequence[Tensor], tensors: Sequence[Tensor], what: str) -> None:
    """Refuses `seeds` unless each has the shape and the type of its tensor."""
    if len(seeds) != len(tensors):
        raise LoopwrightError(f"expected a {what} for each of {len(tensors)} tensors.")
    for seed, x in zip(seeds, tensors, strict=True):
        is_same = seed.ndim == x.ndim and all(map(operator.is_, seed.extents, x.extents))
        if not is_same or seed.type is not x.type:
            raise LoopwrightError(f"the {what} of {x!r} must be of its shape and type: {seed!r}.")


def stage(axes: Sequence[Axis], value: Expr, name: str) -> Tensor:
    """`value` over new axes in place of `axes`."""

    own = tuple(spatial_axis(x.name, x.extent) for x in axes)
    body = own_body(name, own, [substitute(value, dict(zip(axes, own, strict=True)))], keep=True)
    return Compute(name, own, body).output(0)


def filled(like: Tensor, number: int, name: str, dtype: Any = None) -> Tensor:
    """A tensor of the shape of `like`, with `number` everywhere."""
    value = arith.const(number, dtype or like.type)
    return compute(like.shape, lambda *_: value, name)  # type: ignore[no-any-return]


def scattered(
    base: Tensor, axes: Sequence[Axis], update: Sequence[Expr], combiner: Any, name: str
) -> Tensor:
    """`update` is (value, *indices), at each point of `axes`."""

    def at(*index: Axis) -> tuple[list[Expr], Expr]:
        value, *indices = (substitute(x, dict(zip(axes, index, strict=True))) for x in update)
        return indices, value

    return scatter(base, [x.extent for x in axes], at, combiner, name)


def apart(op: Compute) -> tuple[Compute, Compute | None]:
    """A stage that is only the reduction of `op`, and one for the rest if there is any."""
    node = op.reduction
    assert node is not None
    results = tuple(node.result(n) for n in range(len(node.values)))
    if len(op.body) == len(results) and all(map(operator.is_, op.body, results)):
        return op, None
    pure = Compute(f"{op.name}.{node.combiner.name}", op.axis, results)

    def read(x: Expr) -> Expr:
        return Load(pure.output(x.index), op.axis) if isinstance(x, Reduce) else x

    return pure, op.mapped(lambda value: rewrite(value, read))


def summed(node: Reduce, term: Expr) -> Expr:
    """The sum of another term over the same ranges."""
    combiner = reductions.sum.combiner(False, term.type)
    return Reduce(combiner, node.axes, node.begins, node.extents, (term,), 0)


def winners(op: Compute, n: int) -> tuple[Expr, Expr]:
    """For a maximum or a minimum: whether a term attains it, and how many do."""
    node = op.reduction
    assert node is not None
    wins = node.values[n].equal(Load(op.output(n), op.axis))
    ties = stage(op.axis, summed(node, arith.cast(wins, node.values[n].type)), f"{op.name}.ties")
    return wins, arith.maximum(ties(*op.axis), 1)


Weigh = Callable[[Expr], Expr]


def scatter_weights(op: Scatter) -> tuple[Weigh, Weigh]:
    """How much an old element counts, at the axes of the start, and how much an update does."""
    (start,), (value, *indices), result = op.starts, op.body, op.output(0)
    kind, nothing = plain_op(op.combined, op.old, op.new), arith.const(0, result.type)
    if kind is Op.ADD:
        return (lambda g: g), (lambda g: g)
    if op.combined is op.new:  # only the last update of each element counts
        turn: Expr = arith.const(0, INDEX)
        for axis in op.axis:
            turn = turn * axis.extent + axis
        own, never = arith.cast(turn, INT64), filled(result, -1, f"{op.name}.never", INT64)
        last = scattered(never, op.axis, (own, *indices), None, f"{op.name}.last")
        return (
            lambda g: arith.select(last(*start.axis) < 0, g, nothing),
            lambda g: arith.select(last(*indices).equal(own), g, nothing),
        )
    if kind is None:
        raise LoopwrightError(
            f"{op.name} has no derivative: that needs a scatter which adds, overwrites, or takes "
            "the maximum or the minimum."
        )
    kept, won = start.body[0].equal(result(*start.axis)), value.equal(result(*indices))
    old = stage(start.axis, arith.cast(kept, result.type), f"{op.name}.kept")
    update = (arith.cast(won, result.type), *indices)
    ties = scattered(old, op.axis, update, reductions.sum, f"{op.name}.ties")
    return (
        lambda g: arith.select(kept, g / ties(*start.axis), nothing),
        lambda g: arith.select(won, g / ties(*indices), nothing),
    )
