"""Gives vectorized loops wide loads and stores, of up to 16 bytes. A GPU has no wide arithmetic.

    for n in vectorized(4):           A.lanes[0:4] = A[i:i + 4]
        B[i + n] = A[i + n] * 2   ->  for n in unrolled(4): B.lanes[n] = A.lanes[n] * 2
                                      B[i:i + 4] = B.lanes[0:4]

A wide access must be aligned. This pass proves that of its offset, under a run-time test of the
symbolic sizes if need be, and the launch aligns each argument. Any other access stays scalar.
A load that is padded with zeros is wide too, if all its lanes are inside or all are outside.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from math import gcd

from loopwright import ir
from loopwright.ir import arith
from loopwright.ir.expr import TRUE, ZERO, Expr, Op, Source, as_int
from loopwright.ir.linear import Linear, slack
from loopwright.ir.scope import Scope
from loopwright.ir.stmt import Function, Stmt, block, branch
from loopwright.ir.visit import accesses, allocated, is_check, loads, replace_nodes, unconditional
from loopwright.passes.gpu.launches import has_role
from loopwright.passes.guards import steady_version
from loopwright.passes.simplify import map_scoped, simplified
from loopwright.passes.vector_widths import split_into_vectors
from loopwright.target import Target

_MAX_LANES = 16


def widen_accesses(function: Function, target: Target) -> Function:
    """Replaces each vectorized loop by aligned wide copies around scalar arithmetic."""
    sizes = [x for x in (*function.params, *function.sizes) if isinstance(x, ir.Var)]

    def visit(stmt: Stmt, scope: Scope) -> Stmt:
        if not has_role(stmt, ir.Role.KERNEL):
            return map_scoped(stmt, scope, visit)
        private = {x for x in allocated(stmt) if x.memory is ir.Memory.PRIVATE}
        return _Widener(private, sizes, target.vector_bytes).visit(stmt, scope)

    return replace(function, body=visit(function.body, Scope.of_shapes(function.buffers)))


def known_factor(expr: Expr, factors: Mapping[ir.Var, int]) -> int:
    """Returns a number that always divides `expr`, given `factors` that divide its variables."""
    form = Linear.of(expr)
    parts = [form.constant]
    for atom, c in form.terms.items():
        match atom:
            case ir.Var():
                c *= factors.get(atom, 1)
            case ir.Apply(Op.MUL, (a, b)):
                c *= known_factor(a, factors) * known_factor(b, factors)
            case ir.Apply(Op.MIN | Op.MAX | Op.MOD, (a, b)) | ir.Select(_, a, b):
                c *= gcd(known_factor(a, factors), known_factor(b, factors))
            case ir.Apply(Op.FLOORDIV, (a, ir.Const(_, int(divisor)))) if divisor:
                whole, rest = divmod(known_factor(a, factors), divisor)
                c *= 1 if rest else whole
        parts.append(c)
    return gcd(*parts)


class _Widener:
    def __init__(self, private: Set[Source], sizes: list[ir.Var], most_bytes: int) -> None:
        self._private, self._sizes, self._most_bytes = private, sizes, most_bytes

    def visit(self, stmt: Stmt, scope: Scope) -> Stmt:
        stmt = map_scoped(stmt, scope, self.visit)
        if not (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED):
            return stmt
        inside = list(ir.statements(stmt.body))
        stores = [x for x in inside if isinstance(x, ir.Store)]
        if len(stores) != 1 or any(isinstance(x, ir.For) for x in inside):
            return _scalar(stmt)
        if (as_int(stmt.extent) or _MAX_LANES + 1) > _MAX_LANES:
            lanes = self._most_bytes // min(x.type.bytes for x in accesses(stores[0]))
            return self.visit(simplified(split_into_vectors(stmt, lanes), scope), scope)
        guarded = self._versioned(stmt)
        if version := steady_version(stmt, scope):
            steady = self._versioned(version[1])
            if self._gain(steady) > self._gain(guarded):
                return branch(version[0], steady, guarded)
        return guarded

    def _versioned(self, loop: Stmt) -> Stmt:
        """Widens `loop`, with a version for symbolic sizes that are multiples of its lanes."""
        if not isinstance(loop, ir.For) or not isinstance(loop.body, ir.Store):
            return _scalar(loop)
        used = {var for x in accesses(loop.body) for var in x.variables}
        factors = {size: as_int(loop.extent) or 1 for size in self._sizes if size in used}
        proved = self._widened(loop, loop.body, {})
        if_aligned = self._widened(loop, loop.body, factors) if factors else proved
        if self._gain(if_aligned) <= self._gain(proved):
            return proved
        is_aligned = arith.all_of((x % n).equal(0) for x, n in factors.items())
        return branch(is_aligned, if_aligned, proved)

    def _widened(self, loop: ir.For, store: ir.Store, factors: Mapping[ir.Var, int]) -> Stmt:
        output, lanes = ir.Load(store.target, store.indices), as_int(loop.extent) or 0
        certain = [x for x in unconditional(store.value) if arith.guarded_load(x)]
        widths = {x: n for x in (*certain, output) if (n := self._width(x, loop, factors)) > 1}

        def copies(to: ir.Load, value: Expr, width: int) -> Iterator[Stmt]:
            condition, source = arith.guarded_load(value) or (TRUE, to)
            bases = [Linear.of(x.indices[0]).without(loop.var) for x in (to, source)]
            for start in range(0, lanes, width):
                there, here = (ir.Ramp((base + start).expr(), 1, width) for base in bases)
                wide: Expr = ir.Load(source.source, (here,))
                if condition is not TRUE:
                    zeros = ir.Broadcast(arith.const(0, source.type), width)
                    wide = ir.Select(ir.substitute(condition, {loop.var: ZERO}), wide, zeros)
                yield ir.Store(to.source, (there,), wide)

        if output in widths and store.value in widths:
            return block(copies(output, store.value, min(widths.values())))
        names = {x: next(loads(x)).source.name for x in widths}
        held = {x: ir.Buffer(f"{names[x]}.lanes", x.type, (loop.extent,)) for x in widths}
        lane = {x: ir.Load(buffer, (loop.var,)) for x, buffer in held.items()}
        read = {x: lane[x] for x in certain if x in widths}
        steps = [step for x in read for step in copies(lane[x], x, widths[x])]
        value = replace_nodes(store.value, read)
        result = lane.get(output, output)
        steps.append(_scalar(replace(loop, body=ir.Store(result.source, result.indices, value))))
        steps += copies(output, result, widths[output]) if output in widths else []
        return block(steps, map(ir.Allocation, held.values()))

    @staticmethod
    def _gain(stmt: Stmt) -> int:
        """Returns how many fewer memory accesses `stmt` makes than its scalar form would."""
        own = allocated(stmt)
        touched = (x for inner in ir.statements(stmt) for x in accesses(inner))
        return sum(x.type.lanes - 1 for x in touched if x.source not in own)

    def _width(self, value: Expr, loop: ir.For, factors: Mapping[ir.Var, int]) -> int:
        """Returns how many lanes of a load, which may be padded with zeros, one access can take."""
        found = arith.guarded_load(value)
        if not found or not all(_is_uniform(x, loop, factors) for x in arith.conjuncts(found[0])):
            return 1
        element = found[1]
        if found[0] is not TRUE and any(map(is_check, ir.nodes(element))):
            return 1  # the address is worked out even for padding
        form = Linear.of(offset := element.indices[0])
        if element.source in self._private or offset.reads or form.stride(loop.var) != 1:
            return 1
        start = known_factor(form.without(loop.var).expr(), factors)
        return gcd(start, as_int(loop.extent) or 1, self._most_bytes // element.type.bytes)


def _is_uniform(test: Expr, loop: ir.For, factors: Mapping[ir.Var, int]) -> bool:
    """Whether a test comes out the same in all lanes, as `8 * i + lane < 1000` does in eight."""
    if loop.var not in test.variables:
        return True
    form = slack(test)
    if form is None or (stride := form.stride(loop.var)) not in (1, -1):
        return False
    edge = form.without(loop.var) + int(stride == -1)
    return known_factor(edge.expr(), factors) % (as_int(loop.extent) or 1) == 0


def _scalar(stmt: Stmt) -> Stmt:
    if not (isinstance(stmt, ir.For) and stmt.kind is ir.LoopKind.VECTORIZED):
        return ir.map_parts(stmt, _scalar)
    is_short = (as_int(stmt.extent) or _MAX_LANES + 1) <= _MAX_LANES
    return replace(stmt, kind=ir.LoopKind.UNROLLED if is_short else ir.LoopKind.SERIAL)
