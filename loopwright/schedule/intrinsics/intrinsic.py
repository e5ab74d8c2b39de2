"""An intrinsic as data. Those that users declare and those that are built in are alike."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from loopwright.ir.evaluate import Array
from loopwright.ir.expr import Axis, Expr, Load, as_int
from loopwright.ir.ranges import Range
from loopwright.ir.reference import Reference
from loopwright.ir.stmt import CFunction
from loopwright.ir.tensor import Compute, Tensor
from loopwright.ir.visit import combine


class Cost(NamedTuple):
    """What one use of an intrinsic takes from a register tile."""

    slots: float = 1  # its time, in vector multiply-adds
    registers: int = 2  # the vectors that it needs for itself


@dataclass(frozen=True, eq=False, repr=False)
class Intrinsic:
    """Code that computes `output` from `inputs`, each a dense tile in row-major order.

    If `output` is a reduction, the code combines its terms into the tile that it is given.
    """

    name: str
    inputs: tuple[Tensor, ...]
    output: Tensor
    implementation: CFunction | str | None  # text is LLVM IR, or an LLVM intrinsic; None is WMMA
    features: tuple[str, ...] = ()  # that the CPU must have, under LLVM's names
    ranges: Mapping[Tensor, Range] = field(default_factory=dict)  # that inputs must keep to
    cost: Cost = field(default_factory=Cost)

    @property
    def definition(self) -> Compute:
        assert isinstance(self.output.op, Compute)
        return self.output.op

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The definition's spatial axes, and then its reduce axes."""
        return (*self.definition.axis, *self.definition.reduce_axis)

    @property
    def term(self) -> Expr:
        """What the definition evaluates at each point of `axes`."""
        node = self.definition.reduction
        return self.definition.body[0] if node is None else node.values[0]

    @property
    def tiles(self) -> tuple[Tensor, ...]:
        """The output, and then the inputs, which is the order of a call."""
        return (self.output, *self.inputs)

    @property
    def accumulates(self) -> bool:
        return self.definition.reduction is not None

    def evaluate(self, before: Array | None, inputs: Sequence[Array]) -> Array:
        """Returns the output tile by the definition, given what it held `before`."""
        reference = Reference(dict(zip(self.inputs, inputs, strict=True)))
        reference.run(op := self.definition)
        if op.reduction is None:
            return reference.arrays[self.output]
        held = Tensor("held", self.output.type, self.output.extents, op, 0)
        pair = ([Load(x, op.axis)] for x in (held, self.output))
        total = Compute("total", op.axis, tuple(combine(op.reduction.combiner, *pair)))
        after = Reference({held: before, self.output: reference.arrays[self.output]})
        after.run(total)
        return after.arrays[total.output(0)]

    def __repr__(self) -> str:
        return f"<Intrinsic {self.name}>"


def shape_of(tile: Tensor) -> tuple[int, ...]:
    return tuple(as_int(extent) or 0 for extent in tile.extents)
