"""Replaces each vectorized loop by one run of its body on vectors.

The loop's variable becomes a ramp, and whatever depends on it becomes a vector. A condition that
depends on it becomes a mask, which `If` and `Select` accept as they are. A buffer that is allocated
in the loop gets a copy for each lane.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from loopwright import ir
from loopwright.dtypes import FLOAT64, INDEX, INT32
from loopwright.ir import arith
from loopwright.ir.expr import COMPARISONS, ZERO, Expr, Op, Source, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.piecewise import is_piecewise
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves, simplify
from loopwright.ir.stmt import NOTHING, Function, Stmt, block
from loopwright.ir.visit import (
    all_nodes,
    is_division,
    map_parts,
    nodes,
    rebuild,
    substitute,
    unconditional,
)
from loopwright.passes.simplify import iteration, map_scoped
from loopwright.target import Target

_MAX_RUNS = 4  # a load that needs more contiguous runs than this is left as a gather


def vectorize(function: Function, target: Target) -> Function:
    """Turns each vectorized loop into statements on vectors."""

    def visit(stmt: Stmt, scope: Scope) -> Stmt:
        if isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED:
            return _Vectorizer(stmt, scope).stmt(stmt.body)
        if isinstance(stmt, ir.For) and (count := _copies_with_patterns(stmt)):
            return block(visit(iteration(stmt, n), scope) for n in range(count))
        return map_scoped(stmt, scope, visit)

    return replace(function, body=visit(function.body, Scope.of_shapes(function.buffers)))


def _copies_with_patterns(loop: ir.For) -> int:
    """Returns the extent of an unrolled loop that should be written out first, or else 0.

    That is one on which the pattern of a vector's lanes depends, as in `A[(loop * 8 + lane) // 3]`
    or `A[max(loop * 8 + lane - 1, 0)]`. Each copy then has a fixed pattern, and needs no gather.
    """
    if loop.kind is not ir.LoopKind.UNROLLED:
        return 0
    inner = [x for x in ir.statements(loop) if isinstance(x, ir.For) and x.kind.is_expanded]
    lanes = {x.var for x in inner if x.kind is ir.LoopKind.VECTORIZED}
    fixed = {x.var for x in inner}
    patterns = (x.variables for x in all_nodes(loop) if is_piecewise(x) or is_division(x))
    is_worth_it = any(loop.var in used and used & lanes and used <= fixed for used in patterns)
    return (as_int(loop.extent) or 0) * is_worth_it


class _Vectorizer:
    def __init__(self, loop: ir.For, scope: Scope) -> None:
        lanes = as_int(loop.extent)
        assert lanes, "fit_vectors leaves only constant extents"
        self._lanes = lanes
        self._var, self._scope = loop.var, scope.inside(loop)
        self._is_masked = False
        self._widened: dict[Source, ir.Buffer] = {}

    def stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case ir.Store(target, (offset,), value):
                element, value = self._element(target, self.expr(offset)), self.expr(value)
                (offset,) = element.indices
                if offset.type.lanes != value.type.lanes:
                    offset, value = self._vector(offset), self._vector(value)
                return ir.Store(element.source, (offset,), value)
            case ir.If(condition) if not self._is_masked and self.expr(condition).type.lanes > 1:
                self._is_masked = True
                stmt = map_parts(stmt, self.stmt, self.expr)
                self._is_masked = False
                return stmt
            case ir.Prefetch():
                return NOTHING
            case ir.For(kind=ir.LoopKind.PARALLEL):
                stmt = replace(stmt, kind=ir.LoopKind.SERIAL)
            case ir.Block(body, allocations):
                widened = [self._widen(allocation.buffer) for allocation in allocations]
                return block(map(self.stmt, body), map(ir.Allocation, widened))
        return map_parts(stmt, self.stmt, self.expr)

    def _widen(self, buffer: ir.Buffer) -> ir.Buffer:
        wide = replace(buffer, extents=(*buffer.extents, index(self._lanes)))
        return self._widened.setdefault(buffer, wide)

    def expr(self, root: Expr) -> Expr:
        done: dict[Expr, Expr] = {self._var: ir.Ramp(ZERO, 1, self._lanes)}
        certain = () if self._is_masked else list(unconditional(root))
        loads = (x for x in certain if isinstance(x, ir.Load) and x.source not in self._widened)
        for load in loads:
            if (vector := _as_shuffled_loads(load, self._var, self._lanes)) is not None:
                done[load] = vector
        masked = self._under_masks(root).difference(certain)
        for node in nodes(root):
            if node not in done:
                done[node] = self._node(node, [done[x] for x in node.operands])
                if node in masked and self._is_in_range(node):
                    done[node] = self._in_every_lane(node, done[node])
        return done[root]

    def _under_masks(self, root: Expr) -> set[Expr]:
        """Returns the loads in the branches of selects whose lanes may disagree."""
        selects = (x for x in nodes(root) if isinstance(x, ir.Select))
        arms = (
            arm for x in selects if self._var in x.condition.variables for arm in x.operands[1:]
        )
        return {x for x in nodes(*arms) if isinstance(x, ir.Load) and self._var in x.variables}

    def _is_in_range(self, load: Expr) -> bool:
        assert isinstance(load, ir.Load)
        is_plain = not load.indices[0].reads and load.source not in self._widened
        size = arith.product(load.source.extents)
        return is_plain and proves(self._scope, arith.in_range(load.indices, [size]))

    def _in_every_lane(self, load: Expr, vector: Expr) -> Expr:
        """Returns a load that ignores the mask, as the operands of a `Shuffle` do by definition.

        Most CPUs have no masked load of narrow types.
        """
        assert isinstance(load, ir.Load)
        shuffled = _as_shuffled_loads(load, self._var, self._lanes)
        vector = self._vector(vector) if shuffled is None else shuffled
        return ir.Shuffle(vector, vector, tuple(range(self._lanes)))

    def _node(self, node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, ir.Load):
            return self._element(node.source, operands[0])
        if all(operand.type.lanes == 1 for operand in operands):
            return rebuild(node, operands)
        match node, operands:
            case ir.Apply(op), [a, b] if (linear := _on_ramps(op, a, b, self._lanes)) is not None:
                return linear
            case ir.Cast(dtype), [ir.Ramp(base, stride)] if dtype is INT32 and abs(stride) < 2**31:
                return ir.Ramp(arith.cast(base, dtype), stride, self._lanes)
            case ir.Cast(dtype), [ir.Ramp() as ramp] if dtype.is_float and _is_short_index(ramp):
                exact = _in_float64(ramp)
                return exact if dtype is FLOAT64 else node.with_operands([exact])
            case ir.Select(), [condition, a, b]:
                return ir.Select(condition, self._vector(a), self._vector(b))
        return node.with_operands([self._vector(operand) for operand in operands])

    def _element(self, source: Source, offset: Expr) -> ir.Load:
        if source not in self._widened:
            return ir.Load(source, (offset,))
        wide, lanes = self._widened[source], self._lanes
        if offset.type.lanes == 1:
            return ir.Load(wide, (ir.Ramp(offset * lanes, 1, lanes),))
        scaled = ir.Apply(Op.MUL, (offset, ir.Broadcast(index(lanes), lanes)))
        return ir.Load(wide, (ir.Apply(Op.ADD, (scaled, ir.Ramp(ZERO, 1, lanes))),))

    def _vector(self, value: Expr) -> Expr:
        return ir.Broadcast(value, self._lanes) if value.type.lanes == 1 else value


def _is_short_index(ramp: ir.Ramp) -> bool:
    return ramp.base.type is INDEX and abs(ramp.stride) * ramp.lanes < 2**31


def _in_float64(ramp: ir.Ramp) -> Expr:
    """Converts a ramp of indices, exactly up to 2**53. Few CPUs can convert a vector of int64."""
    steps = ir.Cast(
        FLOAT64.vector(ramp.lanes), ir.Ramp(ir.Const(INT32, 0), ramp.stride, ramp.lanes)
    )
    return ir.Apply(Op.ADD, (ir.Broadcast(arith.cast(ramp.base, FLOAT64), ramp.lanes), steps))


def _on_ramps(op: Op, a: Expr, b: Expr, lanes: int) -> Expr | None:
    """Returns `a op b` in terms of a ramp, so that contiguous accesses stay visible, or None."""
    are_linear = all(isinstance(x, ir.Ramp) or x.type is INDEX for x in (a, b))
    if a.type.scalar is not INDEX or not are_linear:
        return None
    (x, s), (y, t) = ((v.base, v.stride) if isinstance(v, ir.Ramp) else (v, 0) for v in (a, b))
    if op in (Op.ADD, Op.SUB):
        return ir.Ramp(arith.binary(op, x, y), s + t if op is Op.ADD else s - t, lanes)
    if op is Op.MUL and (factor := as_int(a) or as_int(b)):
        return ir.Ramp(x * y, (s + t) * factor, lanes)
    if op in COMPARISONS and (reach := abs(s - t) * lanes + 1) < 2**31:
        # The lanes differ by little, so with the gap clamped the mask can be computed in 32 bits.
        gap = arith.cast(arith.maximum(arith.minimum(y - x, reach), -reach), INT32)
        return ir.Apply(op, (ir.Ramp(ir.Const(INT32, 0), s - t, lanes), ir.Broadcast(gap, lanes)))
    return None


def _as_shuffled_loads(load: ir.Load, var: ir.Var, lanes: int) -> Expr | None:
    """Returns a load whose lanes follow a fixed pattern as contiguous loads and shuffles, or None.

    With `x` a multiple of 8, the lanes of `A[(x + lane) // 2]` are four neighbours, each twice.
    Such indices come from upsampling, interleaving and reshaping, and would otherwise be gathers.
    Each contiguous run starts and ends at an element that some lane reads, so it stays in range.
    """
    (offset,) = load.indices
    if offset.reads or Linear.of(offset).stride(var) is not None:
        return None
    scope = Scope()
    in_each_lane = (substitute(offset, {var: index(n)}) for n in range(lanes))
    offsets = [Linear.of(simplify(x, scope)) for x in in_each_lane]
    if any(other.terms != offsets[0].terms for other in offsets):
        return None
    is_one_vector = isinstance(load.source, ir.Buffer) and as_int(load.source.size) == lanes
    if is_one_vector and not offsets[0].terms:
        whole = ir.Load(load.source, (ir.Ramp(ZERO, 1, lanes),))
        return ir.Shuffle(whole, whole, tuple(x.constant for x in offsets))
    runs: dict[int, list[int]] = defaultdict(list)  # each run's lanes, by its first offset
    for lane in sorted(range(lanes), key=lambda n: offsets[n].constant):
        at = offsets[lane].constant
        runs[next((start for start in runs if at - start < lanes), at)].append(lane)
    if len(runs) > min(_MAX_RUNS, lanes // 2):
        return None

    result: Expr | None = None
    for start, members in runs.items():
        first, length = offsets[members[0]].expr(), offsets[members[-1]].constant - start + 1
        part: Expr = ir.Broadcast(ir.Load(load.source, (first,)), lanes)
        if length > 1:
            # LLVM loads an odd number of lanes one by one, so take two halves that overlap.
            half = 1 << length.bit_length() - 1
            ramps = (ir.Ramp(first + n, 1, half) for n in (0, length - half))
            low, high = (ir.Load(load.source, (ramp,)) for ramp in ramps)
            places = (offsets[n].constant - start if n in members else 0 for n in range(lanes))
            picks = (n + (2 * half - length) * (n >= half) for n in places)
            part = ir.Shuffle(low, high, tuple(picks))
        blend = tuple(n + lanes * (n in members) for n in range(lanes))
        result = part if result is None else ir.Shuffle(result, part, blend)
    return result
