"""Builds a stage whose innermost loops are replaced by an intrinsic, on a CPU.

    for ko, for i:
        a = registers(int16[2]);  for k: a[k] = A[i, ko * 2 + k]
        b = registers(int16[16]); for lane: b[lane] = int16(B[ko, lane // 2, lane % 2])
        vpmaddwd_8(acc[i, 0], a[0], b[0])

Ordinary loops gather each operand into a dense tile. So an operand may be any expression, and the
passes treat its guards and its vectors like any others. Where the loops would end early, as in the
last step of an odd depth, they run as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, NoReturn

from loopwright.dtypes import INDEX
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Axis,
    Call,
    Combiner,
    Expr,
    Load,
    Var,
    as_int,
    index,
)
from loopwright.ir.extremes import least
from loopwright.ir.linear import at_least_zero, slack
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.stmt import NOTHING, Allocation, Buffer, Invoke, LoopKind, Stmt, block, branch
from loopwright.ir.tensor import Tensor, show_definition
from loopwright.ir.visit import is_check, nodes, rewrite_loads, substitute, unconditional
from loopwright.schedule.intrinsics import matching
from loopwright.schedule.intrinsics.intrinsic import shape_of
from loopwright.schedule.lowering.domain import Domain, Loop
from loopwright.schedule.lowering.nest import Decorate, NestState, assign, nest
from loopwright.schedule.lowering.reduction import MAX_TILE, Reduction, Values
from loopwright.schedule.primitives.relations import Split
from loopwright.schedule.primitives.stage import Stage, names


class Replaced:
    """The loops of a stage that its intrinsic replaces, and the loops `around` them."""

    def __init__(self, stage: Stage, loops: Sequence[Loop]) -> None:
        assert stage.tensorized
        self._stage, (self._axis, self.intrinsic) = stage, stage.tensorized
        start = stage.position(stage.loops_from(self._axis)[0])
        self.around, self.loops = loops[:start], loops[start:]
        points = (x.attach_point for x in stage.schedule.stages if x.attach_point)
        taken = {stage.loops_from(axis)[-1] for parent, axis in points if parent is stage}
        if busy := [x.axis for x in self.loops if x.kind.is_bound or x.axis in taken]:
            self.refuse(f"it replaces {names(busy)}, so nothing can be bound or attached there.")
        self.loops = [replace(x, kind=LoopKind.SERIAL) for x in self.loops]

    def as_axes(self, terms: Values, scope: Scope) -> tuple[list[Axis], list[Expr]]:
        """Returns an axis for each of the loops, and `terms` over those."""
        axes = {x.var: Axis(INDEX, x.var.name, ZERO, x.extent, x.axis.reduces) for x in self.loops}
        return list(axes.values()), [substitute(simplify(x, scope), axes) for x in terms]

    def refuse_mismatch(self, combiner: Combiner | None, terms: Values, advice: str) -> NoReturn:
        wanted = ", ".join(f"{x.name} < {x.extent}" for x in self.intrinsic.axes)
        ranges = ", ".join(f"{x.var.name} < {x.extent}" for x in self.loops)
        done = ", ".join(map(str, terms))
        self.refuse(
            "the loops do not do what the intrinsic does.",
            f"It does {show_definition(self.intrinsic.definition)}, with {wanted}.",
            f"They do {f'{combiner.name}({done})' if combiner else done}, with {ranges}.",
            advice,
        )

    def refuse(self, *lines: str) -> NoReturn:
        call = f"{self._stage.name}.tensorize({self._axis.name}, {self.intrinsic.name})"
        raise ScheduleError(f"{call}: " + "\n  ".join(lines))


class _Invocation(Replaced):
    """A CPU's intrinsic, matched to the loops. Those are then in the order of its axes."""

    def __init__(
        self, stage: Stage, domain: Domain, combiner: Combiner | None, terms: Values, scope: Scope
    ) -> None:
        super().__init__(stage, domain.loops)
        if (count := len(terms) if combiner else len(stage.tensors)) > 1:
            self.refuse(f"{stage.name} computes {count} values at once, and an intrinsic has one.")
        axes, terms = self.as_axes(terms, scope.over(domain.loops))
        found = list(matching.matches(self.intrinsic, axes, combiner, terms[0]))
        if not found:
            self.refuse_mismatch(combiner, terms, self._advice(axes, terms[0]))
        faults = [matching.out_of_range(self.intrinsic, x.operands) for x in found]
        if (fault := faults[0]) and None not in faults:
            (load, (low, high)), allowed = fault, self.intrinsic.ranges
            self.refuse(
                f"{load.source.name} must be in {list(allowed[load.source])}, and "  # type: ignore[index]
                f"`{found[0].operands[load]}` may be anywhere in {[low, high]}.",
                "Bound it with te.min and te.max, or with a mask such as `& 15`.",
            )
        order, operands = found[faults.index(None)]
        self.loops = [self.loops[n] for n in order]
        own = {axis: x.var for axis, x in zip(self.intrinsic.axes, self.loops, strict=True)}
        self.operands = [substitute(self._safe(*pair), own) for pair in operands.items()]
        self._reads = list(operands)
        self._loop_of = dict(zip(self.intrinsic.axes, self.loops, strict=True))

    def _safe(self, read: Load, operand: Expr) -> Expr:
        """Guards an operand that is gathered always, though the definition may not read it."""
        if read in set(unconditional(self.intrinsic.term)):
            return operand
        if any(isinstance(x, Call) or is_check(x) for x in nodes(operand)):
            self.refuse(
                f"`{operand}` may be evaluated only under a condition, and all of "
                f"{read.source.name} is read before the call.",
                "Compute it in a stage of its own.",
            )
        return rewrite_loads(operand, lambda x: arith.guarded([arith.in_bounds(x)], x))

    def _advice(self, axes: Sequence[Axis], term: Expr) -> str:
        def extents(own: Sequence[Axis]) -> list[tuple[bool, str]]:
            return sorted((x.reduces, str(x.extent)) for x in own)

        if extents(axes) != extents(self.intrinsic.axes):
            return "Split and reorder, so that the innermost loops have its extents."
        types = ", ".join(f"{x.name} is {x.dtype}" for x in self.intrinsic.tiles)
        return f"Each operand must fit the type of an input, and use no other of its axes: {types}."

    def where_whole(
        self, at: NestState, call: Callable[[Scope], Stmt], plain: Callable[[], Stmt]
    ) -> Stmt:
        """Builds the `call` if the guards hold in all the replaced loops, and `plain` if not."""
        tests = []
        for guard in at.guards:
            simple = simplify(guard, at.scope.over(self.loops))
            form = None if simple.reads else slack(simple)
            bound = form and least(form, self.loops, at.scope)
            is_fixed = simple.variables.isdisjoint(x.var for x in self.loops) and not simple.reads
            tests.append(simple if is_fixed else at_least_zero(bound) if bound else FALSE)
        is_whole = simplify(arith.all_of(tests), at.scope)
        return branch(
            is_whole, call(at.scope.assume(is_whole)), NOTHING if is_whole is TRUE else plain()
        )

    def invoke(self, output: Load, operands: Values, scope: Scope) -> Stmt:
        """Builds the call on the tile that starts at `output`, after the loops for its inputs."""
        buffers = {x: _flat_buffer(x) for x in self.intrinsic.inputs}
        steps = [
            step
            for tensor, buffer in buffers.items()
            for step in self._gather(tensor, buffer, operands, scope)
        ]
        call = Invoke(self.intrinsic, (output, *(Load(x, (ZERO,)) for x in buffers.values())))
        return block([*steps, call], map(Allocation, buffers.values()))

    def _gather(
        self, tensor: Tensor, buffer: Buffer, operands: Values, scope: Scope
    ) -> Iterator[Stmt]:
        pairs = [x for x in zip(self._reads, operands, strict=True) if x[0].source is tensor]
        size = buffer.extents[0]
        lanes = Loop(self.loops[0].axis, Var(INDEX, "lane"), size, LoopKind.VECTORIZED)
        fill = partial(assign, [Load(buffer, (lanes.var,))])
        if len(pairs) == 1 and (order := matching.dense_order(pairs[0][0])) is not None:
            point: dict[Var, Expr] = {x.var: ZERO for x in self.loops}
            places = arith.unravel(lanes.var, [x.extent for x in order]) if order else ()
            point |= {self._loop_of[x].var: i for x, i in zip(order, places, strict=True)}
            yield nest([lanes], NestState(scope), partial(fill, [substitute(pairs[0][1], point)]))
            return
        yield nest([lanes], NestState(scope), partial(fill, [arith.const(0, buffer.type)]))
        for read, value in pairs:
            own = {axis: loop.var for axis, loop in self._loop_of.items()}
            place = Load(buffer, (substitute(arith.ravel(read.indices, tensor.extents), own),))
            loops = [loop for axis, loop in self._loop_of.items() if axis in read.variables]
            yield nest(loops, NestState(scope), partial(assign, [place], [value]))


def _with_whole_tiles(stage: Stage, domain: Domain) -> Domain:
    """Gives each replaced loop the extent that its split asked for, even if the axis is shorter."""
    splits = (x for x in stage.relations if isinstance(x, Split) and x.sizes_inner)
    asked, replaced = {x.new[1]: index(x.size) for x in splits}, Replaced(stage, domain.loops).loops
    short = {x.var: x for x in replaced if asked.get(x.axis, x.extent) is not x.extent}
    loops = [replace(x, extent=asked[x.axis]) if x.var in short else x for x in domain.loops]
    guards = [*(x.var < x.extent for x in short.values()), *domain.guards]
    return replace(domain, loops=loops, guards=guards)


def _flat_buffer(tile: Tensor) -> Buffer:
    return Buffer(tile.name, tile.type, (index(prod(shape_of(tile))),), is_accumulator=True)


def _in_vectors(loops: Sequence[Loop]) -> list[Loop]:
    """Returns the loops over an output tile, as they run when it is cleared or stored."""
    is_small = prod(as_int(x.extent) or 0 for x in loops) <= MAX_TILE
    rows = (replace(x, kind=LoopKind.UNROLLED if is_small else x.kind) for x in loops[:-1])
    return [*rows, *(replace(x, kind=LoopKind.VECTORIZED) for x in loops[-1:])]


class TensorizedReduction(Reduction):
    """Lowers the reduction of a tensorized stage. The other arguments are those of `Reduction`."""

    def __init__(self, stage: Stage, *rest: Any) -> None:
        super().__init__(*rest)
        self._stage = stage

    def build(self, scope: Scope) -> Stmt:
        self._domain = _with_whole_tiles(self._stage, self._domain)
        call = _Invocation(self._stage, self._domain, self._reduce.combiner, self._terms, scope)
        # With its reduce loops first, the intrinsic's whole output is in the register tile.
        reducing = [x for x in call.loops if x.axis.reduces]
        spatial = _in_vectors([x for x in call.loops if not x.axis.reduces])
        self._call = call
        # A total for each lane would interleave the tiles, and the intrinsic needs them dense.
        around = [
            replace(x, kind=LoopKind.SERIAL)
            if x.axis.reduces and x.kind is LoopKind.VECTORIZED
            else x
            for x in call.around
        ]
        self._domain = replace(self._domain, loops=[*around, *reducing, *spatial])
        return super().build(scope)

    def _tile_start(self, loops: Sequence[Loop]) -> int:
        start = super()._tile_start(loops)
        return len(loops) - len(self._call.loops) if start is None else start

    def _add_terms(
        self, loops: Sequence[Loop], acc: Sequence[Load], state: NestState, decorate: Decorate
    ) -> Stmt:
        call, first = self._call, {x.var: ZERO for x in self._call.loops}
        output = Load(acc[0].source, tuple(substitute(i, first) for i in acc[0].indices))
        around = [x for x in loops if x.var not in first]
        tested, operands = self._guards_and_terms(around, state, call.operands)
        masks = [] if self._can_overhang(state) else self._output_masks

        def invoke(scope: Scope) -> Stmt:
            return call.invoke(output, operands(scope.over(call.loops)), scope)

        def step(at: NestState) -> Stmt:
            waiting = NestState(at.scope, [*at.guards, *masks])
            guards = [*waiting.guards, *(x for x in state.guards if x not in set(tested.guards))]
            plain = partial(
                Reduction._add_terms, self, call.loops, acc, NestState(at.scope, guards), keep
            )
            return call.where_whole(waiting, invoke, plain)

        def keep(loop: Loop, body: Stmt, scope: Scope) -> Stmt:
            return body

        return nest(loops[: -len(call.loops)], tested, step, decorate, later=call.loops)


def tensorized_map(
    stage: Stage, domain: Domain, output: Load, value: Expr, decorate: Decorate, scope: Scope
) -> Stmt:
    """Lowers a tensorized stage that has no reduction."""
    domain = _with_whole_tiles(stage, domain)
    call = _Invocation(stage, domain, None, [value], scope)
    result = replace(_flat_buffer(call.intrinsic.output), extents=call.intrinsic.output.extents)
    store = partial(assign, [output], [Load(result, tuple(x.var for x in call.loops))])

    def invoke(scope: Scope) -> Stmt:
        first = Load(result, (ZERO,) * len(call.loops))
        stores = nest(_in_vectors(call.loops), NestState(scope), store)
        return block([call.invoke(first, call.operands, scope), stores], [Allocation(result)])

    def step(at: NestState) -> Stmt:
        return call.where_whole(
            at, invoke, partial(nest, call.loops, at, partial(assign, [output], [value]))
        )

    return nest(call.around, NestState(scope, domain.guards), step, decorate, later=call.loops)
