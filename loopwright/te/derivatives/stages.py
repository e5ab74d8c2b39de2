"""What forward and reverse mode share: stage builders, and rules for reductions and scatters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from loopwright.dtypes import FLOAT32, INT32, INT64, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Operation, Tensor, arith
from loopwright.ir.expr import Axis, Expr, Load, Op, Reduce, are_same, plain_op
from loopwright.ir.tensor import (
    Compute,
    Extern,
    Scatter,
    copy_of,
    operations,
    spatial_axis,
    top_level_ops,
)
from loopwright.ir.visit import substitute, with_totals
from loopwright.te import reductions
from loopwright.te.derivatives.repeatable import repeatable_stage
from loopwright.te.scatters import Combine, scatter
from loopwright.te.tensors import checked_body, compute


def listed(tensors: object, what: str) -> list[Tensor]:
    """Returns a float tensor, or a sequence of them, as a list. `what` names it in the error."""
    items: list[Any] = list(tensors) if isinstance(tensors, list | tuple) else [tensors]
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
        if not are_same(seed.extents, x.extents) or seed.type is not x.type:
            raise LoopwrightError(f"the {what} of {x!r} must be of its shape and type: {seed!r}.")


def refuse_extern(op: Extern) -> NoReturn:
    raise LoopwrightError(
        f"{op.name} is computed by the C function {op.function}, which has no derivative.\n"
        f"  Differentiate with respect to {op.name}, and write the rest as another te.extern."
    )


def upstream(tensors: Sequence[Tensor]) -> list[Operation]:
    """Returns the operations that `tensors` need, producers first. A scan counts as one."""
    return top_level_ops(operations(x.op for x in tensors))


def distinct(results: Sequence[tuple[Tensor, str]], seeds: Sequence[Tensor]) -> list[Tensor]:
    """Returns the tensors of `results`, copying any seed or repeat so each can be an argument."""
    found: list[Tensor] = []
    for x, name in results:
        found.append(copy_of(x, name).output(0) if x in (*seeds, *found) else x)
    return found


def stage(axes: Sequence[Axis], value: Expr, name: str) -> Tensor:
    """Returns the tensor that holds `value` at each point of `axes`. It gets axes of its own."""
    own = tuple(spatial_axis(x.name, x.extent) for x in axes)
    value = substitute(value, dict(zip(axes, own, strict=True)))
    return Compute(name, own, checked_body(name, own, [value], keep=True)).output(0)


def filled(like: Tensor, number: int, name: str, dtype: DType | None = None) -> Tensor:
    """Returns a tensor of the shape of `like`, filled with `number`."""
    value = arith.const(number, dtype or like.type)
    return compute(like.shape, lambda *_: value, name)


def scattered(
    base: Tensor, axes: Sequence[Axis], update: Sequence[Expr], combiner: Combine | None, name: str
) -> Tensor:
    """Returns a scatter into `base`. `update` gives (value, *indices) at each point of `axes`."""

    def at(*index: Axis) -> tuple[list[Expr], Expr]:
        value, *indices = (substitute(x, dict(zip(axes, index, strict=True))) for x in update)
        return indices, value

    return scatter(base, [x.extent for x in axes], at, combiner, name)


def split_reduction(op: Compute) -> tuple[Compute, Compute | None]:
    """Splits `op` into a stage for its reduction alone, and one for its epilogue if it has one."""
    node = op.reduction
    assert node is not None
    if are_same(op.body, node.results):
        return op, None
    pure = Compute(f"{op.name}.{node.combiner.name}", op.axis, node.results)
    totals = [Load(output, op.axis) for output in pure.outputs]
    return pure, op.mapped(lambda value: with_totals(value, totals))


def summed(node: Reduce, term: Expr) -> Expr:
    """Returns the sum of `term` over the ranges of `node`."""
    combiner = reductions.sum.combiner(False, term.type)
    return Reduce(combiner, node.axes, node.begins, node.extents, (term,), 0)


Weigh = Callable[[Expr], Expr]


def winners(op: Compute, n: int) -> tuple[Expr, Weigh]:
    """Returns (wins, share) for output `n` of `op`, which is a maximum or a minimum.

    `wins` is the condition that a term equals it. `share(g)` divides g among the terms that tie.
    """
    own = repeatable_stage(op)
    node = own.reduction
    assert node is not None
    wins = node.values[n].equal(Load(own.output(n), op.axis))
    ties = stage(op.axis, summed(node, arith.cast(wins, INT32)), f"{op.name}.ties")
    return wins, lambda g: _shared(g, arith.maximum(ties(*op.axis), 1))


def _shared(g: Expr, count: Expr) -> Expr:
    wide = FLOAT32 if g.type.is_half else g.type  # a half cannot hold every count
    return arith.cast(arith.cast(g, wide) / arith.cast(count, wide), g.type)


def scatter_weights(op: Scatter) -> tuple[Weigh, Weigh]:
    """Returns two functions that scale a derivative by an input's effect on a scatter's result.

    The first is for an initial element, at the axes of the start. The second is for an update.
    """
    (start,), (value, *indices), result = op.starts, op.body, op.output(0)
    kind, nothing = plain_op(op.combined, op.old, op.new), arith.const(0, result.type)
    if kind is Op.ADD:
        return (lambda g: g), (lambda g: g)
    if op.combined is op.new:  # only the last update of each element counts
        turn = arith.ravel(op.axis, (axis.extent for axis in op.axis))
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
    same = repeatable_stage(op)
    (value, *indices), result = same.body, same.output(0)
    kept, won = same.starts[0].body[0].equal(result(*start.axis)), value.equal(result(*indices))
    old = stage(start.axis, arith.cast(kept, INT32), f"{op.name}.kept")
    update = (arith.cast(won, INT32), *indices)
    ties = scattered(old, op.axis, update, reductions.sum, f"{op.name}.ties")
    return (
        lambda g: arith.select(kept, _shared(g, ties(*start.axis)), nothing),
        lambda g: arith.select(won, _shared(g, ties(*indices)), nothing),
    )
