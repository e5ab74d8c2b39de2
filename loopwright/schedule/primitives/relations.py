"""Splits and fuses: the relations that derive a stage's loops from its axes.

A relation turns its `old` axes into its `new` ones. It gives the extents of the new ones, and
converts values in both directions. A split that does not divide its loop overshoots, so converting
back also gives guards. Values here count from 0, whatever an axis's `begin`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loopwright.ir import arith
from loopwright.ir.expr import ONE, ZERO, Axis, Expr, as_int, index

Values = Mapping[Axis, Expr]


@dataclass(frozen=True, slots=True, eq=False)
class Split:
    """A split: old = outer * (extent of inner) + inner. `size` is the extent of one of the two."""

    old: tuple[Axis]
    new: tuple[Axis, Axis]
    size: int
    sizes_inner: bool

    def extents(self, extents: Values) -> Sequence[Expr]:
        return split_extents(extents[self.old[0]], self.size, self.sizes_inner)

    def forward(self, values: Values, extents: Values) -> Sequence[Expr]:
        value, step = values[self.old[0]], extents[self.new[1]]
        return value // step, value % step

    def backward(self, values: Values, extents: Values) -> Sequence[Expr]:
        outer, inner = self.new
        return (values[outer] * extents[inner] + values[inner],)


@dataclass(frozen=True, slots=True, eq=False)
class Fuse:
    """A fuse: the new axis counts through the old ones in row-major order."""

    old: tuple[Axis, ...]
    new: tuple[Axis]

    def extents(self, extents: Values) -> Sequence[Expr]:
        return (arith.product(extents[axis] for axis in self.old),)

    def forward(self, values: Values, extents: Values) -> Sequence[Expr]:
        return (arith.ravel((values[x] for x in self.old), (extents[x] for x in self.old)),)

    def backward(self, values: Values, extents: Values) -> Sequence[Expr]:
        return arith.unravel(values[self.new[0]], [extents[axis] for axis in self.old])


Relation = Split | Fuse


def split_extents(extent: Expr, size: int, sizes_inner: bool) -> tuple[Expr, Expr]:
    """Returns the extents of the outer and inner loop. Neither exceeds a constant `extent`."""
    if (known := as_int(extent)) is not None:
        size = max(min(size, known), 1)
    other = arith.ceildiv(extent, size)
    return (other, index(size)) if sizes_inner else (index(size), ONE if other is ZERO else other)


def all_extents(relations: Sequence[Relation], roots: Values) -> dict[Axis, Expr]:
    """Returns the extent of every axis that derives from `roots`, which maps axes to extents."""
    extents = dict(roots)
    for relation in relations:
        if all(axis in extents for axis in relation.old):
            extents.update(zip(relation.new, relation.extents(extents), strict=True))
    return extents


def forward(relations: Sequence[Relation], roots: Values, extents: Values) -> dict[Axis, Expr]:
    """Returns the value of every axis that derives from `roots`, which maps axes to values."""
    values = dict(roots)
    for relation in relations:
        if all(axis in values for axis in relation.old):
            values.update(zip(relation.new, relation.forward(values, extents), strict=True))
    return values


def backward(
    relations: Sequence[Relation], known: Values, extents: Values
) -> tuple[dict[Axis, Expr], list[Expr]]:
    """Returns the value of every axis that those in `known` determine, and the guards needed.

    Each split gets a guard of its own. One on the root alone would not do: if 30 is split by 7 and
    the inner part by 3, then inner values 7 and 8 are in range for the root, but count twice.
    """
    values, guards = dict(known), []
    for relation in reversed(relations):
        if all(axis in values for axis in relation.new):
            values.update(zip(relation.old, relation.backward(values, extents), strict=True))
            if isinstance(relation, Split):
                guards.append(values[relation.old[0]] < extents[relation.old[0]])
    return values, guards
