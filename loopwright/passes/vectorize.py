"""Replaces each vectorized loop by one run of its body on vectors.

The loop's variable becomes a ramp, and whatever depends on it becomes a vector. A condition that
depends on it becomes a mask, which `If` and `Select` accept as they are. A buffer that is allocated
in the loop gets a copy for each lane.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from loopwright.dtypes import INDEX, INT32
from loopwright.ir import arith
from loopwright.ir.expr import (
    COMPARISONS,
    ZERO,
    Apply,
    Broadcast,
    Cast,
    Const,
    Expr,
    Load,
    Op,
    Ramp,
    Select,
    Shuffle,
    Source,
    Var,
    as_int,
    index,
)
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import (
    NOTHING,
    Allocation,
    Block,
    Buffer,
    For,
    Function,
    If,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    block,
)
from loopwright.ir.visit import map_parts, nodes, rebuild, substitute, unconditional
from loopwright.target import Target

_MAX_RUNS = 4  # a load that needs more contiguous runs than this is left as a gather


def vectorize(function: Function, target: Target) -> Function:
    """Turns each vectorized loop into statements on vectors."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, For) and stmt.kind is LoopKind.VECTORIZED:
            return _Vectorizer(stmt).stmt(stmt.body)
        return map_parts(stmt, visit)

    return replace(function, body=visit(function.body))


class _Vectorizer:
    def __init__(self, loop: For) -> None:
        lanes = as_int(loop.extent)
        assert lanes, "fit_vectors leaves only constant extents"
        self._lanes = lanes
        self._var = loop.var
        self._is_masked = False
        self._widened: dict[Source, Buffer] = {}

    def stmt(self, stmt: Stmt) -> Stmt:
        match stmt:
            case Store(target, (offset,), value):
                element, value = self._element(target, self.expr(offset)), self.expr(value)
                (offset,) = element.indices
                if offset.type.lanes != value.type.lanes:
                    offset, value = self._vector(offset), self._vector(value)
                return Store(element.source, (offset,), value)
            case If(condition) if not self._is_masked and self.expr(condition).type.lanes > 1:
                self._is_masked = True
                stmt = map_parts(stmt, self.stmt, self.expr)
                self._is_masked = False
                return stmt
            case Prefetch():
                return NOTHING
            case For(kind=LoopKind.PARALLEL):
                stmt = replace(stmt, kind=LoopKind.SERIAL)
            case Block(body, allocations):
                widened = [self._widen(allocation.buffer) for allocation in allocations]
                return block(map(self.stmt, body), map(Allocation, widened))
        return map_parts(stmt, self.stmt, self.expr)

    def _widen(self, buffer: Buffer) -> Buffer:
        wide = replace(buffer, extents=(*buffer.extents, index(self._lanes)))
        return self._widened.setdefault(buffer, wide)

    def expr(self, root: Expr) -> Expr:
        done: dict[Expr, Expr] = {self._var: Ramp(ZERO, 1, self._lanes)}
        certain = () if self._is_masked else unconditional(root)
        for load in (x for x in certain if isinstance(x, Load) and x.source not in self._widened):
            if (vector := _as_shuffled_loads(load, self._var, self._lanes)) is not None:
                done[load] = vector
        for node in nodes(root):
            if node not in done:
                done[node] = self._node(node, [done[x] for x in node.operands])
        return done[root]

    def _node(self, node: Expr, operands: list[Expr]) -> Expr:
        if isinstance(node, Load):
            return self._element(node.source, operands[0])
        if all(operand.type.lanes == 1 for operand in operands):
            return rebuild(node, operands)
        match node, operands:
            case Apply(op), [a, b] if (linear := _on_ramps(op, a, b, self._lanes)) is not None:
                return linear
            case Cast(dtype), [Ramp(base, stride)] if dtype is INT32 and abs(stride) < 2**31:
                return Ramp(arith.cast(base, dtype), stride, self._lanes)
            case Select(), [condition, a, b]:
                return Select(condition, self._vector(a), self._vector(b))
        return node.with_operands([self._vector(operand) for operand in operands])

    def _element(self, source: Source, offset: Expr) -> Load:
        if source not in self._widened:
            return Load(source, (offset,))
        lanes = self._lanes
        if offset.type.lanes == 1:
            return Load(self._widened[source], (Ramp(offset * lanes, 1, lanes),))
        scaled = Apply(Op.MUL, (offset, Broadcast(index(lanes), lanes)))
        return Load(self._widened[source], (Apply(Op.ADD, (scaled, Ramp(ZERO, 1, lanes))),))

    def _vector(self, value: Expr) -> Expr:
        return Broadcast(value, self._lanes) if value.type.lanes == 1 else value


def _on_ramps(op: Op, a: Expr, b: Expr, lanes: int) -> Expr | None:
    """Applies `op` to linear indices, keeping them ramps so that contiguous accesses show."""
    are_linear = all(isinstance(x, Ramp) or x.type is INDEX for x in (a, b))
    if a.type.scalar is not INDEX or not are_linear:
        return None
    (x, s), (y, t) = ((v.base, v.stride) if isinstance(v, Ramp) else (v, 0) for v in (a, b))
    if op in (Op.ADD, Op.SUB):
        return Ramp(arith.binary(op, x, y), s + t if op is Op.ADD else s - t, lanes)
    if op is Op.MUL and (factor := as_int(a) or as_int(b)):
        return Ramp(x * y, (s + t) * factor, lanes)
    if op in COMPARISONS and (reach := abs(s - t) * lanes + 1) < 2**31:
        # The lanes differ by little, so with the gap clamped the mask can be computed in 32 bits.
        gap = arith.cast(arith.maximum(arith.minimum(y - x, reach), -reach), INT32)
        return Apply(op, (Ramp(Const(INT32, 0), s - t, lanes), Broadcast(gap, lanes)))
    return None


def _as_shuffled_loads(load: Load, var: Var, lanes: int) -> Expr | None:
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
    runs: dict[int, list[int]] = defaultdict(list)  # each run's lanes, by its first offset
    for lane in sorted(range(lanes), key=lambda n: offsets[n].constant):
        at = offsets[lane].constant
        runs[next((start for start in runs if at - start < lanes), at)].append(lane)
    if len(runs) > min(_MAX_RUNS, lanes // 2):
        return None

    result: Expr | None = None
    for start, members in runs.items():
        first, length = offsets[members[0]].expr(), offsets[members[-1]].constant - start + 1
        part: Expr = Broadcast(Load(load.source, (first,)), lanes)
        if length > 1:
            run = Load(load.source, (Ramp(first, 1, length),))
            picks = (offsets[n].constant - start if n in members else 0 for n in range(lanes))
            part = Shuffle(run, run, tuple(picks))
        blend = tuple(n + lanes * (n in members) for n in range(lanes))
        result = part if result is None else Shuffle(result, part, blend)
    return result
