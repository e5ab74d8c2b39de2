"""The two kinds of stage that operators are made of: one per element, and one per row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loopwright import te
from loopwright.dtypes import FLOAT64, DType
from loopwright.ir import Axis, Expr, Tensor
from loopwright.ir.expr import Operand
from loopwright.ops._extents import Extent, Index, Shape, product, reduce_axes, replaced, surely
from loopwright.te.reductions import Reducer

Element = Callable[[Index], Expr]

_SHORT_ROW = 1024


def stage(shape: Sequence[Extent], element: Callable[[Index], Operand], name: str) -> Tensor:
    """`te.compute`, for a function that takes its indices as one tuple."""
    made: Tensor = te.compute(tuple(shape), lambda *index: element(index), name=name)
    return made


def reader(x: Tensor, dtype: DType) -> Element:
    """The elements of `x`, as `dtype`."""
    return lambda index: x(*index).astype(dtype)


def over(reducer: Reducer, term: Expr, axes: Sequence[Axis]) -> Expr:
    """`term` reduced over `axes`, of which there may be none."""
    return reducer(term, axis=axes) if axes else term


@dataclass(frozen=True)
class Rows:
    """Divides a shape into rows: the elements whose indices differ only on `axes`."""

    shape: Shape
    axes: Sequence[int]
    keepdims: bool = False

    @property
    def extents(self) -> Shape:
        """The shape of one row."""
        return tuple(size for d, size in enumerate(self.shape) if d in self.axes)

    @property
    def length(self) -> Extent:
        return product(self.extents)

    def of(self, index: Index, kept: int = 0) -> Index:
        """The row that an element is in."""
        if self.keepdims:
            return tuple(kept if d in self.axes else i for d, i in enumerate(index))
        return tuple(i for d, i in enumerate(index) if d not in self.axes)

    def first(self, index: Index) -> Index:
        """The first element of the row that an element is in."""
        return tuple(0 if d in self.axes else i for d, i in enumerate(index))

    def stage(self, value: Callable[[Index, Sequence[Axis]], Expr], name: str) -> Tensor:
        """A value for each row, from an index that runs along it and the reduce axes that do."""
        axes = reduce_axes(self.extents)

        def element(row: Index) -> Expr:
            inner = iter(axes)
            outer = (i for d, i in enumerate(row) if not (self.keepdims and d in self.axes))
            index = (next(inner if d in self.axes else outer) for d in range(len(self.shape)))
            return value(tuple(index), axes)

        return stage(self.of(self.shape, kept=1), element, name)

    def reduce(
        self,
        reducer: Reducer,
        term: Element,
        name: str,
        finish: Callable[[Expr], Expr] = lambda total: total,
    ) -> Tensor:
        return self.stage(lambda i, axes: finish(over(reducer, term(i), axes)), name)

    def mean(self, term: Element, name: str) -> Tensor:
        return self.reduce(te.sum, term, name, lambda total: total / self.length)

    def center(self, term: Element, name: str) -> Tensor:
        """A mean to subtract. Its error is all that is left of a flat row, and a norm scales it up.

        A long row is added up in float64. That would make the norm of a short one 30% slower, so it
        adds up differences from its first element, which costs at most sqrt(length) last places.
        """
        is_short = surely(self.length > 0) and surely(self.length <= _SHORT_ROW)

        def mean(index: Index, axes: Sequence[Axis]) -> Expr:
            value = term(index)
            if not is_short:
                return (over(te.sum, value.astype(FLOAT64), axes) / self.length).astype(value.type)
            pivot = term(self.first(index))
            return pivot + over(te.sum, value - pivot, axes) / self.length

        return self.stage(mean, name)

    def centered(self, term: Element, name: str) -> Element:
        """`term` less the mean of its row, which becomes the stage `name`."""
        mean = self.center(term, name)
        return lambda index: term(index) - mean(*self.of(index))


def squared(term: Element) -> Element:
    return lambda index: term(index) * term(index)


def running(
    combine: Callable[[Expr, Expr], Expr],
    identity: int,
    x: Tensor,
    along: int,
    wide: DType,
    dtype: DType,
    name: str,
) -> Tensor:
    """Each element combined with those before it, in turn and in the type `wide`."""
    # Row t holds the total of the first t terms, so that an empty axis needs no case of its own.
    others = replaced(x.shape, along)
    state = te.placeholder((x.shape[along] + 1, *others), wide, f"{name}.state")

    def step(index: Index) -> Expr:
        last, rest = index[0] - 1, index[1:]
        return combine(state(last, *rest), x(*rest[:along], last, *rest[along:]).astype(wide))

    first = stage((1, *others), lambda _: te.const(identity, wide), f"{name}.init")
    totals = te.scan(first, stage(state.shape, step, f"{name}.step"), state, name=f"{name}.scan")
    return stage(x.shape, lambda i: totals(i[along] + 1, *replaced(i, along)).astype(dtype), name)
