"""Analyses each stage of a program from its index expressions: axes, accesses, work and reuse.

Nothing here looks at an operator's name or tag.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import groupby
from math import gcd, lcm, prod

from loopwright.autotune.analysis.access import Access, Dimension, accesses
from loopwright.autotune.analysis.dot import dot_of
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.mask import Mask
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.dtypes import INDEX
from loopwright.ir.expr import ONE, Apply, Axis, Const, Expr, Load, Op, Select, Var, as_int
from loopwright.ir.linear import Linear
from loopwright.ir.masks import unmasked
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import combine, loads, nodes, substitute
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable
from loopwright.schedule.primitives.inline import Inliner

_LONGEST_CASE, _MOST_CASES = 8, 64
_WIDENING = 0.8  # multiply-adds for each vector, since other ports can do it

Work = Counter[frozenset[int]]
"""The cost of a stage's arithmetic, keyed by the set of axes that it depends on."""


class ProgramAnalysis:
    """Which stages of a normalized schedule run in a call, and which read which."""

    def __init__(self, s: Schedule, machine: Machine, sizes: Sizes) -> None:
        self.schedule, self.machine, self.sizes = s, machine, sizes
        self.points = AttachPoints(s)
        self.folded = foldable(self.points) - {s[op] for op in s.outputs}  # computed at build time
        self.constants = {tensor for stage in self.folded for tensor in stage.tensors}
        self.inline = Inliner(s.stages, of_scans=False)
        self.stages: dict[Stage, StageAnalysis] = {}  # each reader comes before its producers
        self.readers: dict[Stage, list[Stage]] = defaultdict(list)
        for stage in reversed(s.stages):
            if stage.is_inlined or stage in self.folded or stage.attach_point:
                continue  # so far only `skip_masked` has attached any, on its slow path
            body = self.inline(stage.name, stage.op.expressions)
            if isinstance(stage.op, Compute):
                op = Compute(stage.name, stage.op.axis, tuple(body))
                self.stages[stage] = StageAnalysis(self, stage, op)
            for producer in dict.fromkeys(s[load.source] for load in loads(*body)):  # type: ignore[index]
                self.readers[producer].append(stage)


class StageAnalysis:
    """What the rules know about one stage. Axes are numbered, the spatial ones first.

    `op` is the stage's definition, usually with the stages that it reads inlined.
    """

    def __init__(self, program: ProgramAnalysis, stage: Stage, op: Compute) -> None:
        machine, sizes = program.machine, program.sizes
        self.program, self.stage, self.op, self.machine = program, stage, op, machine
        self.scan = program.points.scans.get(stage)  # the scan that runs it at each step, if any
        self.is_update = stage in program.schedule.updates
        self.tensors = stage.tensors
        node = op.reduction
        self.axes = (*op.axis, *op.reduce_axis)
        lengths = (*(axis.extent for axis in op.axis), *(node.extents if node is not None else ()))
        self.extents = tuple(map(sizes, lengths))
        self.symbolic = {n for n, length in enumerate(lengths) if as_int(length) is None}
        self.rank = len(op.axis)
        self.elements = prod(self.extents[: self.rank])
        self.reduce_axes = tuple(range(self.rank, len(self.axes)))
        self.cases = tuple(n for n, axis in enumerate(op.axis) if axis in case_axes(op))

        # A reduce range is ragged if it depends on other axes or on data. If it is read from data,
        # the axes that it depends on are pinned: they cannot be tiled. So is a CPU's time axis.
        ends = [*node.begins, *node.extents] if node is not None else []
        self.has_data_range = any(x.reads for x in ends)
        self.is_ragged = self.has_data_range or any(self._positions(x.variables) for x in ends)
        self.is_ordered = node is not None and node.combiner.is_float_product  # term by term
        self.is_one_pass = self.is_ragged or self.is_ordered  # its reduce loops stay as they are
        units = (n for n in self.reduce_axes if lengths[n] is ONE)
        self.trivial = () if self.is_ragged else tuple(units)  # reduce axes with one iteration
        self.dot = dot_of(op, machine.target)
        self.grouped = self.dot.group if self.dot else ()  # the reduce axes that it replaces
        self.pinned = {n for x in ends if x.reads for n in self._positions(x.variables)}
        self.pinned |= {0} if self.scan and not machine.target.gpu else set()

        terms = () if node is None else node.values if machine.target.gpu else unmasked(node)[1]
        inner = [x for x in loads(*terms) if not x.variables.isdisjoint(op.reduce_axis)]
        outer = [x for x in loads(*op.body) if x not in set(inner)]
        self.operands = accesses(inner, self.axes, sizes)  # read at each step of the reduction
        self.others = accesses(outer, self.axes, sizes)  # read once for each element
        (self.output,) = accesses([Load(self.tensors[0], op.axis)], self.axes, sizes)
        self.final_work = self._work(op.body)  # done once for each element
        self.step_work: Work = Counter()  # done at each step of the reduction
        if node is not None:
            self.step_work = self._work(combine(node.combiner, node.combiner.left, terms))
        if self.dot:
            self.step_work = Work({self._positions(self.axes): self.dot.intrinsic.cost.slots})
            along = self.dot.lane_axes.union(self.reduce_axes)
            self.step_work[along] += _WIDENING * self.dot.vectors * self.dot.is_widened  # type: ignore[assignment]
        self.step_cost, self.final_cost = self.step_work.total(), self.final_work.total()
        self.periods, self.distinct_loads = cache(self._periods), cache(self._distinct_loads)
        self.mask = Mask(node, self.axes, self.extents, sizes)
        self.accesses = [*self.operands, *self.others, self.output]
        self.accumulators = len(terms)  # 0 with no reduction, 1 for a sum, 2 for an argmax
        types = (x.type for x in nodes(*op.body) if x.type is not INDEX)
        self.element_bytes = max((4 if x.is_half else x.bytes for x in types), default=4)
        self.lanes = (
            self.dot.lanes if self.dot else machine.target.vector_bytes // self.element_bytes
        )

    def length(self, dimension: Dimension) -> int:
        return prod(map(self.extents.__getitem__, dimension))

    @cached_property
    def spatial(self) -> list[int]:
        """The spatial axes that are worth tiling."""
        fixed = {*self.cases, *self.pinned}
        return [n for n in range(self.rank) if self.extents[n] > 1 and n not in fixed]

    @cached_property
    def reduced(self) -> list[Dimension]:
        """The reduce axes, fused where possible, in the memory order of the largest operand."""
        axes = [n for n in self.reduce_axes if n not in (*self.trivial, *self.grouped)]
        if self.is_one_pass or not self.operands:
            return [(axis,) for axis in axes]
        by_size = sorted(self.operands, key=lambda x: (-x.volume(self.extents), x.strides))
        axes.sort(key=lambda n: [-abs(x.strides[n]) for x in by_size])
        # A symbolic axis that is guessed to be 1, such as a batch, shows no stride. It goes first.
        return self.runs(sorted(axes, key=lambda n: self.extents[n] > 1))

    @cached_property
    def depth(self) -> Dimension:
        """The reduce dimension to block, like a matmul's k: the longest, or the last if ragged."""
        if self.is_one_pass and self.reduced:
            return self.reduced[-1]
        return max(reversed(self.reduced), key=self.length, default=())

    @cached_property
    def window(self) -> list[Dimension]:
        """The reduce dimensions other than the depth, such as the taps of a convolution."""
        return [x for x in self.reduced if x != self.depth]

    @cached_property
    def separable(self) -> list[int]:
        """The axes along which this stage's scan can be split into independent blocks.

        The stage must be the scan's only update. It must have no operand to pack either, since
        that could add a copy stage to the body, and such a scan cannot be split.
        """
        return [] if any(self.can_pack) else self.independent

    @cached_property
    def independent(self) -> list[int]:
        """The axes along which a thread can run all the steps of this stage's scan on its own."""
        is_only = self.scan is not None and self.scan.op.updates == self.tensors
        return self.program.points.separate(self.scan) if self.scan and is_only else []

    def indexed_by(self, access: Access) -> frozenset[int]:
        """Returns the axes that appear in the indices of `access`."""
        return self._positions(access.loads[0].variables)

    def _periods(self, access: Access) -> dict[Dimension, int]:
        """Maps each axis with an index like `i // 2` to the length of its repeating pattern."""
        parts = list(nodes(*access.plain[0].indices))
        periods = {n: 1 for n in access.irregular if access.strides[n] == 1}
        for x in parts:
            if isinstance(x, Apply) and x.op not in (Op.ADD, Op.SUB, Op.MUL):
                divisor = x.op in (Op.FLOORDIV, Op.MOD) and as_int(x.operands[1])
                for n in self._positions(x.variables).intersection(periods):
                    periods[n] = lcm(periods[n], divisor or 0)
        is_data = any(x.reads for x in parts)
        return {(n,): period for n, period in periods.items() if period and not is_data}

    @cached_property
    def periodic_vectors(self) -> list[int]:
        """The widths of a tile, in vectors, that make every tile meet the same pattern."""
        periods = (n for x in self.accesses for n in self.periods(x).values())
        return sorted({n // gcd(n, self.lanes) for n in periods if n <= _LONGEST_CASE} - {1})

    def _distinct_loads(self, access: Access, axis: int, count: int) -> int:
        """Counts the different loads of `access` in `count` neighbouring iterations of an axis."""
        var = self.axes[axis]
        shifted = (substitute(x, {var: var + n}) for x in access.plain for n in range(count))
        return len({tuple(Linear.of(i).expr() for i in x.operands) for x in shifted})

    def fusable(self, axes: Sequence[int]) -> Dimension:
        """Returns the longest tail of `axes` that fuses with no division by a symbolic size."""
        symbolic = [n for n, axis in enumerate(axes) if axis in self.symbolic]
        return tuple(axes[max(symbolic, default=0) :])

    def runs(self, axes: Sequence[int]) -> list[Dimension]:
        """Groups neighbouring `axes` that every access steps through as if they were one axis."""
        runs: list[Dimension] = []
        for axis in axes:
            if runs and self._continues(runs[-1][-1], axis):
                runs[-1] += (axis,)
            else:
                runs.append((axis,))
        return runs

    @cached_property
    def families(self) -> list[Dimension]:
        """Sets of spatial axes that index the same operands, like an image's rows and columns."""

        def users(axis: int) -> list[bool]:
            return [operand.uses((axis,)) for operand in self.operands]

        groups = [tuple(group) for _, group in groupby(sorted(self.spatial, key=users), users)]
        return [x for group in groups for x in (group, group[-2:]) if self.has_reuse and len(x) > 1]

    @cached_property
    def has_reuse(self) -> bool:
        """Whether neighbouring outputs share an operand."""
        return any(not x.uses((axis,)) for x in self.operands for axis in self.spatial)

    @cached_property
    def is_transpose(self) -> bool:
        """Whether it copies a tensor's columns to rows, with or without work on each element."""
        reads = (x for x in self.others if not x.irregular and self.rank > 1)
        return any(
            abs(x.strides[self.rank - 1]) >= self.lanes and 1 in map(abs, x.strides) for x in reads
        )

    @cached_property
    def can_pack(self) -> list[bool]:
        """For each operand, whether it is reused and can be copied into a tiled layout."""
        return [
            bool(self.depth)
            and not self.is_ragged
            and (
                any(not x.uses((axis,)) for axis in self.spatial)
                or self.fills_lanes(x)
                or x in self.encoded
            )
            and self.is_alone(x)
            and 0 not in map(as_int, x.tensor.extents)  # packing an empty tensor drops the load
            for x in self.operands
        ]

    @cached_property
    def encoded(self) -> list[Access]:
        """The constant operands, the largest first, if narrow weights are decoded from them."""
        weights = [x for x in self.operands if x.tensor in self.program.constants]
        types = [x.tensor.type for x in weights]
        is_encoded = any(x.is_half or not x.is_float for x in types) and not self.machine.target.gpu
        return sorted(weights, key=lambda x: -x.size) if is_encoded else []

    def fills_lanes(self, access: Access) -> bool:
        """Whether an intrinsic reads a vector of the operand, which `pack` must then lay out."""
        return self.dot is not None and access.tensor in self.dot.before_lanes

    def is_alone(self, access: Access) -> bool:
        """Whether `pack`, given the axes of `access`, would pick out only that load.

        It would not for a gather, or if another load of the tensor uses a subset of those axes.
        """
        load, own = access.loads[0], set(self.axes)
        rivals = (x for x in loads(*self.op.body) if x.source is load.source and x is not load)
        is_data = any(index.reads for index in load.indices)
        return not is_data and not any(x.variables & own <= load.variables for x in rivals)

    def _continues(self, outer: int, inner: int) -> bool:
        """Whether two axes can run as one loop: in every access, `outer` steps over all of `inner`.

        An axis that is also used in a condition or a clamp cannot, since partitioning could not
        remove that then. It still can for `outer`, which is worth it if `inner` fills no vector,
        as the channels of a pixel do not.
        """
        is_short = self.extents[inner] < self.lanes
        return (
            inner not in self.symbolic
            and inner not in self.tested
            and (outer not in self.tested or (is_short and inner < self.rank))
            and all(
                x.irregular.isdisjoint((outer, inner))
                and x.strides[outer] == x.strides[inner] * self.extents[inner]
                for x in self.accesses
            )
        )

    @cached_property
    def tested(self) -> frozenset[int]:
        """The axes that are used outside an index, such as in a condition, or are clamped."""
        values = (x for x in nodes(*self.op.body) if x.type is not INDEX)
        used = (y for x in values if not isinstance(x, Load) for y in x.operands if y.type is INDEX)
        tested = self._positions(var for index in used for var in index.variables)
        return tested | self.edged

    @cached_property
    def edged(self) -> frozenset[int]:
        """The axes along which some index is clamped, mirrored or wrapped."""
        return frozenset().union(*(x.edged for x in self.accesses))

    def _positions(self, variables: Iterable[Var]) -> frozenset[int]:
        given = set(variables)
        return frozenset(n for n, axis in enumerate(self.axes) if axis in given)

    def _work(self, roots: Sequence[Expr]) -> Work:
        node, work = self.op.reduction, Work()
        for part, weight in weighted(*roots).items():
            is_total = node is not None and not part.variables.isdisjoint(node.combiner.left)
            work[self._positions(self.axes if is_total else part.variables)] += weight  # type: ignore[assignment]
        return work


def case_axes(op: Compute) -> set[Axis]:
    """Returns the short axes that only select among expressions, as in `select(c == 0, a, b)`.

    Unrolling them removes the selects.
    """
    found = set()
    for node in nodes(*op.body) if op.reduction is None else ():
        match node:
            case Select(Apply(Op.EQ, (Axis() as axis, Const()))) if axis in set(op.axis):
                found.add(axis)
    lengths = [as_int(axis.extent) or _MOST_CASES for axis in found]
    is_short = max(lengths, default=0) <= _LONGEST_CASE and prod(lengths) <= _MOST_CASES
    return found if is_short else set()
