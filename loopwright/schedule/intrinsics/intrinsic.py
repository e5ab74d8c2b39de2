"""An intrinsic as data. Those that users declare and those that are built in are alike."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from loopwright.ir.evaluate import Array
from loopwright.ir.expr import Axis, Expr, Load, as_int
from loopwright.ir.program import Program
from loopwright.ir.ranges import Range
from loopwright.ir.reference import Reference
from loopwright.ir.stmt import CFunction
from loopwright.ir.tensor import Compute, Placeholder, Tensor
from loopwright.ir.visit import combine

LLVM_INTRINSIC = re.compile(r"llvm(\.\w+)+", re.ASCII)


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
    run: int = 0  # if not 0, `SmallSums` with runs of that length need not keep to `ranges`

    @property
    def definition(self) -> Compute:
        assert isinstance(self.output.op, Compute)
        return self.output.op

    @property
    def axes(self) -> tuple[Axis, ...]:
        """The definition's spatial axes, and then its reduce axes."""
        return (*self.definition.axis, *self.definition.reduce_axis)

    @property
    def terms(self) -> int:
        """How many terms it reduces into each output."""
        return prod(as_int(axis.extent) or 0 for axis in self.definition.reduce_axis)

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

    @cached_property
    def step(self) -> Program:
        """One call as a program, of the output before it, the inputs, and the output after it."""
        op, output = self.definition, self.output
        before = Placeholder(output.name, output.type, output.extents).output(0)
        if op.reduction is not None:
            pair = ([Load(x, op.axis)] for x in (before, output))
            output = Compute(op.name, op.axis, tuple(combine(op.reduction.combiner, *pair))).output(
                0
            )
        return Program([before, *self.inputs, output])

    def evaluate(self, shape: Sequence[int], before: Any, inputs: Sequence[Array]) -> Array:
        """Returns the output tile by the definition, given what it held `before`."""
        held, *_, after = self.step.tensors
        given = dict(zip(self.inputs, inputs, strict=True))
        reference = Reference(given | {held: before} if self.accumulates else given)
        for op in self.step.operations:
            reference.run(op)
        return reference.arrays[after]

    @cached_property
    def digest(self) -> str:
        """A hash of all that it is, for traces and cache keys."""
        return hashlib.sha256(self.to_json().encode()).hexdigest()[:32]

    def to_json(self) -> str:
        """Returns it as text for another process. That holds code, so it is never put in a log."""
        code = self.implementation
        return json.dumps(
            {
                "name": self.name,
                "definition": Program([*self.inputs, self.output]).to_json(),
                "code": [code.name, code.library] if isinstance(code, CFunction) else code,
                "features": self.features,
                "ranges": [self.ranges.get(x) for x in self.inputs],
                "cost": self.cost,
            }
        )

    @staticmethod
    def from_json(text: str) -> Intrinsic:
        """Reads what `to_json` wrote. The text must be trusted, as a pickle must."""
        data = json.loads(text)
        *inputs, output = Program.from_json(data["definition"]).tensors
        code = CFunction(*data["code"]) if isinstance(data["code"], list) else data["code"]
        ranges = {x: (own[0], own[1]) for x, own in zip(inputs, data["ranges"], strict=True) if own}
        features, cost = tuple(data["features"]), Cost(*data["cost"])
        return Intrinsic(data["name"], tuple(inputs), output, code, features, ranges, cost)

    def __reduce__(self) -> tuple[Any, ...]:
        return Intrinsic.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"<Intrinsic {self.name}>"


def shape_of(tile: Tensor) -> tuple[int, ...]:
    return tuple(as_int(extent) or 0 for extent in tile.extents)
