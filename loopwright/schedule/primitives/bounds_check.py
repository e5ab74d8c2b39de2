"""Checks that no load of an operation goes out of range, before any primitive is applied.

Most loads are proved to be in range. One that is proved to go out of range is an error. One that
depends only on symbolic sizes becomes a requirement on them, tested once for each call. Any other
gets `checked` indices, which are tested at run time. Primitives and lowering keep loads in range,
so the check is never repeated.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from loopwright.dtypes import INDEX
from loopwright.ir import Apply, Axis, Expr, Load, Op, Select, Var, arith
from loopwright.ir.dag import Recursion, run
from loopwright.ir.expr import FALSE, TRUE, ZERO, AxisRange, Reduce, are_same, as_int
from loopwright.ir.extremes import greatest, least
from loopwright.ir.linear import Linear
from loopwright.ir.piecewise import bounds_by_cases
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.tensor import Loops, Operation, Scan, Scatter, Tensor
from loopwright.ir.visit import extents_indexed_by, loads, nodes, rebuild, substitute, unconditional

_MAX_CORNERS = 256  # tried in the search for a point that is out of range


@dataclass
class BoundsCheck:
    """The result of the check. `op` is safe to run if `faults` is empty and `requires` holds."""

    op: Operation
    faults: list[str] = field(default_factory=list)
    requires: list[Expr] = field(default_factory=list)
    checks: list[str] = field(default_factory=list)  # descriptions of the loads tested at run time


class _Limit(NamedTuple):
    """The range that an index must be in, and the reason to give in an error."""

    begin: Expr
    extent: Expr
    reason: str


@dataclass(frozen=True, eq=False)
class _Context:
    """The axes around a subexpression, and the conditions under which it is evaluated."""

    scope: Scope
    ranges: tuple[AxisRange, ...] = ()
    condition: Expr = TRUE

    @property
    def depends_on_sizes_alone(self) -> bool:
        is_fixed = self.condition.variables.isdisjoint(r.var for r in self.ranges)
        return is_fixed and not self.condition.reads

    def over(self, var: Axis, begin: Expr, extent: Expr) -> _Context:
        scope = self.scope.loop(var, simplify(extent, self.scope), simplify(begin, self.scope))
        return _Context(scope, (*self.ranges, AxisRange(var, begin, extent)), self.condition)

    def assume(self, test: Expr) -> _Context:
        scope = self.scope.assume(simplify(test, self.scope))
        return _Context(scope, self.ranges, self.condition & test)


def check_bounds(op: Operation, scan: Scan | None = None) -> BoundsCheck:
    """Checks the loads of `op`. If `op` is in the body of a scan, pass that as `scan`."""
    if not isinstance(op, Loops):
        return BoundsCheck(op)
    # Picking and tuning schedule an operation many times, so it keeps the result.
    known: dict[Scan | None, BoundsCheck] = vars(op).setdefault("_bounds_checks", {})
    if scan not in known:
        known[scan] = _BoundsChecker(op, scan).run()
    return replace(known[scan])


class _BoundsChecker:
    def __init__(self, op: Loops, scan: Scan | None) -> None:
        self._op, self._scan = op, scan
        self._result = BoundsCheck(op)
        self._done: dict[tuple[Expr, Scope, Expr | None], Expr] = {}
        self._tested_at_ends: set[tuple[Expr, Expr]] = set()  # (reduce axis, extent)
        self._root = _Context(Scope())
        for axis in op.axis:
            span = scan.scan_axis if scan and axis is op.axis[0] else axis
            self._root = self._root.over(axis, span.begin, span.extent)

    def run(self) -> BoundsCheck:
        op, body = self._op, [run(self._visit(value, self._root)) for value in self._op.body]
        if isinstance(op, Scatter):
            body[1:] = self._checked_indices(Load(op.output(0), op.body[1:]), body[1:], self._root)
        self._require_exact()
        if not are_same(body, op.body):
            self._result.op = replace(op, body=tuple(body))
        return self._result

    def _require_exact(self) -> None:
        """Reports a product of indices that can overflow 64 bits, since proofs assume none does."""
        scope = self._root.scope
        for axis in self._op.reduce_axis:
            scope = scope.loop(axis, axis.extent, axis.begin)
        for node in nodes(*self._op.body):
            if not (isinstance(node, Apply) and node.op is Op.MUL and node.type is INDEX):
                continue
            if not node.reads and 2**62 <= max(map(abs, scope.bounds(Linear.of(node)))) < math.inf:
                self._result.faults.append(
                    f"in {self._op.name}, `{node}` can outgrow the 64 bits of an index, "
                    "whose limit is 2**62.\n"
                    "  Convert an operand with .astype('int64') or the like, to make it wrap."
                )
                return

    def _visit(self, node: Expr, context: _Context) -> Recursion[Expr]:
        context = self._root if isinstance(node, Reduce) else context
        key = (node, context.scope, context.condition if context.depends_on_sizes_alone else None)
        if not node.reads or key in self._done:
            return self._done.get(key, node)
        if isinstance(node, Select) and self._needs_no_guards(node, context):
            return node
        operands = []
        limits = self._walked(node) if isinstance(node, Reduce) else []
        for operand, where in zip(node.operands, _operand_contexts(node, context), strict=True):
            operands.append((yield self._visit(operand, where)))
        if isinstance(node, Load):
            operands = self._checked_indices(node, operands, context)
        for limit in limits:  # the ends of the only range
            operands[:2] = _checked_range(operands[0], operands[1], limit)
        self._done[key] = rebuild(node, operands)
        return self._done[key]

    def _walked(self, node: Reduce) -> list[Expr]:
        """Returns the extents that the one axis of a reduction indexes, if its range is data.

        Testing the two ends of the range against those spares a test of each term.
        """
        if len(node.axes) > 1 or self._scan or not (node.begins[0] + node.extents[0]).reads:
            return []
        limits = list(dict.fromkeys(extents_indexed_by(node.axes[0], unconditional(*node.values))))
        self._tested_at_ends.update((node.axes[0], limit) for limit in limits)
        return limits

    def _needs_no_guards(self, node: Select, context: _Context) -> bool:
        """Whether every load is in range under any condition, so no branch needs a visit."""
        is_plain = self._scan is None and self._op.reduction is None
        return is_plain and all(proves(context.scope, arith.in_bounds(x)) for x in loads(node))

    def _checked_indices(
        self, load: Load, indices: Sequence[Expr], context: _Context
    ) -> list[Expr]:
        source = load.source
        shape = f"{source.name} has shape {source.extents}"
        limits = [_Limit(ZERO, extent, shape) for extent in source.extents]
        if self._scan and isinstance(source, Tensor):
            now, first = self._op.axis[0], self._scan.scan_axis.begin
            if source in self._scan.states:
                limits[0] = _Limit(ZERO, now, f"{source.name} has only the rows before {now.name}")
            elif source.op in self._scan.body_ops:
                rows = f"{source.name} has only the rows from {first} to {now.name}"
                limits[0] = _Limit(first, now + 1 - first, rows)
        pairs = zip(indices, limits, strict=True)
        return [self._limit(load, index, limit, context) for index, limit in pairs]

    def _limit(self, load: Load, index: Expr, limit: _Limit, context: _Context) -> Expr:
        """Returns `index`, wrapped in `checked` unless it is known to be within `limit`."""
        offset, (begin, extent, reason) = index - limit.begin, limit
        inside = arith.in_range([offset], [extent])
        if proves(context.scope, inside) or any(
            proves(Scope(), r.extent <= 0) for r in context.ranges
        ):
            return index
        if all(bounds_by_cases(x, context.scope)[0] >= 0 for x in (offset, extent - 1 - offset)):
            return index  # such as a mirror that is written with selects
        if (check := f"`{load}` in {self._op.name}, where {reason}") not in self._result.checks:
            self._result.checks.append(check)
        if (index, extent) in self._tested_at_ends:
            return index
        if (point := _counterexample(inside, load, context)) is not None:
            element = simplify(substitute(load, point), Scope())
            at = ", ".join(f"{var.name} = {value}" for var, value in point.items())
            verb = "writes" if load.source in self._op.outputs else "reads"
            self._result.faults.append(
                f"{self._op.name} {verb} `{load}` out of range: {f'at {at} ' * bool(at)}that is "
                f"{element}, and {reason}.\n"
                "  Correct the index, or guard it with te.if_then_else."
            )
        elif (requirement := _requirement(offset, extent, context)) is not None:
            self._result.requires.append(requirement)
            return index
        return Apply(Op.CHECKED, (offset, extent)) + begin


def _checked_range(begin: Expr, extent: Expr, limit: Expr) -> list[Expr]:
    """Returns a range's begin and extent, which fail the call unless it is empty or in `limit`."""
    first, last = (Apply(Op.CHECKED, (end, limit)) for end in (begin, begin + extent - 1))
    return [arith.select(extent > 0, value, ZERO) for value in (first, last - first + 1)]


def _operand_contexts(node: Expr, context: _Context) -> list[_Context]:
    """Returns the context in which each operand of `node` is evaluated."""
    if isinstance(node, Select):
        return [context, context.assume(node.condition), context.assume(~node.condition)]
    if isinstance(node, Reduce):
        outside = []
        for axis, begin, extent in node.ranges:
            outside.append(context)
            context = context.over(axis, begin, extent)
        return [*outside, *outside, *[context] * (len(node.operands) - 2 * len(outside))]
    return [context] * len(node.operands)


def _counterexample(claim: Expr, load: Load, context: _Context) -> dict[Var, Expr] | None:
    """Returns axis values, at the ends of their ranges, for which `load` runs and `claim` fails."""
    corners = itertools.product((False, True), repeat=len(context.ranges))
    for ends in itertools.islice(corners, _MAX_CORNERS):
        point: dict[Var, Expr] = {}
        reached = context.condition
        for (var, begin, extent), last in zip(context.ranges, ends, strict=True):
            point[var] = simplify(substitute(begin + extent - 1 if last else begin, point), Scope())
            if extent.reads or as_int(extent) is not None or extent.variables & point.keys():
                reached &= extent > 0
        if simplify(substitute(~reached | claim, point), Scope()) is FALSE:
            return {var: value for var, value in point.items() if var in load.variables}
    return None


def _requirement(index: Expr, extent: Expr, context: _Context) -> Expr | None:
    """Returns the exact condition on symbolic sizes for `index` to be in range, if there is one."""
    axes = {r.var for r in context.ranges}
    is_box = not any(e.reads or e.variables & axes for r in context.ranges for e in r[1:])
    if not context.depends_on_sizes_alone or not is_box or index.reads or extent.variables & axes:
        return None
    shifted = substitute(index, {r.var: r.var + r.begin for r in context.ranges})
    form = Linear.of(shifted)
    if any(form.stride(var) is None for var in axes):
        return None
    low, high = least(form, context.ranges, Scope()), greatest(form, context.ranges, Scope())
    assert low and high
    is_reached = context.condition & arith.all_of(r.extent > 0 for r in context.ranges)
    return simplify(~is_reached | ((low.expr() >= 0) & (high.expr() < extent)), Scope())
