"""What tracing takes for granted about a model's sizes. The compiled graph checks it in each run.

A model may add `float[n]` to `float[m]`, which works if n is m or if either is 1. Tracing assumes
that n is m, and from then on writes n for m.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Node, Value, as_node
from loopwright.graph.ops.pointwise import cast
from loopwright.graph.ops.sizes import of_sizes, requiring
from loopwright.graph.ops.views import SLICE, reshape, sliced
from loopwright.graph.passes.size_arithmetic import entries, is_small_integer
from loopwright.ir.sizes import (
    Atom,
    Condition,
    Dim,
    Symbol,
    equal,
    is_nonnegative,
    polynomial,
    size_of,
    substitute,
)


@dataclass
class Assumptions:
    """The assumptions of one graph or region."""

    equalities: Mapping[Atom, Dim] = field(default_factory=dict)  # what to write for each atom
    conditions: dict[Condition, None] = field(default_factory=dict)

    def assume(self, condition: Condition | bool) -> None:
        if condition is False:
            raise LoopwrightError("its sizes can never fit.")
        if isinstance(condition, Condition):
            self.conditions[condition] = None

    def unify(self, a: Dim, b: Dim) -> bool:
        """Assumes that `a` is `b`. Returns whether that gives some atom another form."""
        condition, choices = equal(substitute(a - b, self.equalities), 0), []
        gap = condition.slack if isinstance(condition, Condition) else 0
        for monomial, c in polynomial(gap).items():
            if len(monomial) == abs(c) == 1:
                value = size_of(atom := monomial[0]) - gap * c
                if substitute(value, {atom: 0}) == value:
                    choices.append((atom, value))
        if not choices:
            return False
        atom, value = max(choices, key=_preference)
        self.assume(condition)
        rewritten = {x: substitute(old, {atom: value}) for x, old in self.equalities.items()}
        self.equalities = {**rewritten, atom: value}
        return True

    def applied(self, x: Any) -> Any:
        """Applies the equalities to the shape of a value, or to the sizes that it holds."""
        if isinstance(x, list):
            return list(map(self.applied, x))
        if not isinstance(x, Node):
            return x
        if is_small_integer(x) and None not in (held := tuple(entries(x).ravel().tolist())):
            new = substitute(held, self.equalities)
            return x if new == held else cast(reshape(of_sizes(new), x.shape), x.dtype)
        if (shape := substitute(x.shape, self.equalities)) == x.shape:
            return x
        if x.primitive is SLICE:  # unlike a reshape that changes the form of a size, this fuses
            return sliced(
                self.applied(x.operands[0]), substitute(x.params["spans"], self.equalities)
            )
        return reshape(x, shape)

    def attached(self, x: Value) -> Value:
        """Returns an output that makes its graph check the conditions."""
        return requiring(as_node(x), self.conditions) if self.conditions else x


def _preference(choice: tuple[Atom, Dim]) -> tuple[Any, ...]:
    """Ranks what to get rid of: a size from data, then a term, then a sum's own name."""
    atom, value = choice
    latest = max(x.serial for x in size_of(atom).symbols)
    return latest, not isinstance(atom, Symbol), is_nonnegative(value), atom.key
