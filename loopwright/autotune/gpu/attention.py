"""The rule for attention: a sum that `online_softmax` has rewritten, whose scores are a product.

It is one kernel. A block keeps some rows of queries, and goes through the keys and the values a
tile at a time. Each warp has its rows' scores and sums in registers.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple, TypeVar

from loopwright.autotune.analysis.loops import fuse, reorder
from loopwright.autotune.analysis.sketch import Knobs, Replay
from loopwright.autotune.analysis.stage import ProgramAnalysis, StageAnalysis
from loopwright.autotune.analysis.work import weighted
from loopwright.autotune.gpu.copies import (
    Threads,
    bind_blocks,
    copy_lanes,
    fetch_together,
    shared_copy,
    whole_tiles,
)
from loopwright.autotune.gpu.estimate import Launch, Work, matrix_work
from loopwright.autotune.gpu.operands import Operand, Product, operand_of
from loopwright.autotune.gpu.rule import X, Y
from loopwright.ir.expr import Axis, Expr, as_int
from loopwright.ir.masks import unmasked
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads
from loopwright.schedule import Stage
from loopwright.schedule.intrinsics.wmma import MatrixProduct
from loopwright.schedule.primitives.online import ONLINE
from loopwright.target.gpus import Gpu

_T = TypeVar("_T")
_WIDEST = 256  # of a head
_MOST_UNROLLED = 4096  # multiply-adds of one thread for a tile of values, with no tensor cores
_CACHED_BYTES = 16 << 20  # of the keys and values of the heads that should run at once


class Attention(NamedTuple):
    analysis: StageAnalysis
    rows: int  # the axes of the queries, and of the values' columns
    columns: int
    values: Operand
    scores: Product
    queries_side: int  # which side of `scores` has the queries
    is_masked: bool

    @staticmethod
    def of(program: ProgramAnalysis, stage: Stage) -> Attention | None:
        """Recognizes a stage that the rule can schedule, along with the stage of its scores."""
        analysis, node = StageAnalysis(program, stage, stage.op), stage.op.reduction
        if node is None or node.combiner is not ONLINE:
            return None
        masks, (score, _, value) = unmasked(node)
        if not (found := _scores(program, stage, score, node.axes[0])):
            return None
        (scores, side, queries), axes = found, list(enumerate(stage.op.axis))
        rows = [n for n, x in axes if x is queries and x not in value.variables]
        columns = [n for n, x in axes if x not in score.variables and analysis.extents[n] > 1]
        packable = (x for x, can in zip(analysis.operands, analysis.can_pack, strict=True) if can)
        stored = [x for x in packable if x.loads[0].astype(value.type) is value]
        if not (rows and stored and len(columns) == 1) or columns[0] in analysis.symbolic:
            return None
        if not all(16 <= n <= _WIDEST for n in (analysis.extents[columns[0]], scores.shape[2])):
            return None
        values = operand_of(analysis, stored[0], 1, (columns[0],), analysis.reduce_axes)
        return Attention(analysis, rows[0], columns[0], values, scores, side, bool(masks))

    def queries_first(self, pair: Sequence[_T]) -> tuple[_T, _T]:
        return pair[self.queries_side], pair[1 - self.queries_side]

    def rules(self, gpu: Gpu) -> Iterator[AttentionRule]:
        for smallest in self.scores.intrinsics(gpu):
            dtype, rule = smallest.types[0], AttentionRule(self, gpu, smallest)
            is_long = self.analysis.extents[self.rows] >= smallest.rows
            if self.values.access.tensor.type is dtype and dtype.is_float and is_long and rule.fits:
                yield rule


def _scores(
    program: ProgramAnalysis, stage: Stage, score: Expr, keys: Axis
) -> tuple[Product, int, Expr] | None:
    """Finds the product that only `stage` reads. Returns it, its side of queries, and their index.

    Any other axis of a side is taken for a batch: it has the heads that share their keys.
    """
    read = {x: program.schedule[x.source] for x in loads(score)}  # type: ignore[index]
    own = [x for x, its in read.items() if program.readers[its] == [stage] and _is_reduction(its)]
    if len(own) != 1:
        return None
    indices, producer = own[0].indices, read[own[0]]
    if producer in program.schedule.output_stages or producer not in program.stages:
        return None
    scores = Product.of(StageAnalysis(program, producer, producer.op))
    if not scores or len(scores.depth) != 1 or scores.depth[0] in scores.analysis.symbolic:
        return None
    scores = scores.with_sides((scores.sides[0][-1:], scores.sides[1][-1:]))
    sides = [indices[n] for (n,) in scores.sides]
    batch = (x for n, x in enumerate(indices) if (n,) not in scores.sides)
    if not any(x is keys for x in sides) or any(x.variables & set(sides) for x in batch):
        return None
    side = int(sides[0] is keys)
    return scores, side, sides[side]


def _is_reduction(stage: Stage) -> bool:
    return isinstance(stage.op, Compute) and stage.op.reduction is not None


class AttentionPlan(NamedTuple):
    workers: int  # warps, or groups of four
    rows: int  # of each worker
    keys: int  # in a tile
    stages: int


class AttentionRule:
    def __init__(self, attention: Attention, gpu: Gpu, smallest: MatrixProduct) -> None:
        self._attention, self._gpu, self._smallest = attention, gpu, smallest
        analysis = attention.analysis
        self._queries, self._keys = analysis.extents[attention.rows], analysis.extents[-1]
        widths = attention.scores.shape[2], analysis.extents[attention.columns]
        self._depth, self._width = (ceil(n / 16) * 16 for n in widths)
        size = smallest.types[0].bytes
        self._line_bytes = (self._depth + self._width) * size  # a key and a value
        self._least = AttentionPlan(workers=1, rows=smallest.rows, keys=16, stages=1)
        self.knobs: Knobs = {
            "workers": (1, 2) if smallest.is_by_group else (4, 8, 2, 1),
            "rows": (64,) if smallest.is_by_group else (16, 32),
            "keys": (64, 128, 32) if smallest.uses_tensor_cores else (32, 16, 64),
            "stages": (2, 3),
        }

    def plan(self, choice: Mapping[str, Any]) -> AttentionPlan:
        queries, keys = (ceil(n / 16) * 16 for n in (self._queries, self._keys))
        rows, keys = min(choice["rows"], queries), min(choice["keys"], keys)
        workers = min(choice["workers"], ceil(queries / rows))
        plan = AttentionPlan(workers, rows, keys, choice["stages"] if keys < self._keys else 1)
        while not self._has_room(plan):
            if plan.keys > 16:
                plan = plan._replace(keys=ceil(plan.keys / 32) * 16)
            elif plan.workers > 1:
                plan = plan._replace(workers=ceil(plan.workers / 2), stages=min(plan.stages, 2))
            else:
                return self._least
        return plan

    @property
    def fits(self) -> bool:
        return self._has_room(self._least)

    def _has_room(self, plan: AttentionPlan) -> bool:
        steps = plan.rows * plan.keys * self._width // self._smallest.threads
        is_short = self._smallest.uses_tensor_cores or steps <= _MOST_UNROLLED
        return is_short and self._shared_bytes(plan) <= self._gpu.shared_bytes

    def launches(self, plan: AttentionPlan) -> list[Launch]:
        attention, threads = self._attention, self._smallest.threads
        analysis, node = attention.analysis, attention.analysis.op.reduction
        assert node is not None
        heads = analysis.elements // (self._queries * analysis.extents[attention.columns])
        blocks = heads * ceil(self._queries / (plan.workers * plan.rows))
        rounds = ceil(self._keys / plan.keys / (1 + attention.is_masked))
        first, second = (matrix_work(x, self._gpu) for x in self._intrinsics(plan))
        scores, sums = (plan.rows * n // threads for n in (plan.keys, self._width))
        each = 12 + sum(weighted(unmasked(node)[1][0]).values())
        tile = plan.keys * self._line_bytes
        fetching = 6 * tile / 16 / threads / plan.workers
        pieces = 1 + self._smallest.uses_tensor_cores
        work = Work(*(x + pieces * y for x, y in zip(first, second, strict=True)))
        spare = 24 + first.registers + 1.6 * max(scores + sums - 96, 0)
        step = scores * each + sums + work.instructions + fetching + 200
        launch = Launch(
            blocks,
            threads * plan.workers,
            instructions=rounds * step + 10 * sums,
            round_trips=3 + rounds / (1 + 2 * (plan.stages - 1)),
            cache_bytes=blocks * rounds * tile,
            memory_bytes=4 * analysis.output.size,
            registers=ceil(1.25 * scores + sums + spare),
            shared_bytes=self._shared_bytes(plan),
            wavefronts=rounds * (work.wavefronts + fetching),
            matrix_cycles=rounds * plan.workers * work.matrix_cycles,
            barriers=rounds * 3 * (1 + self._smallest.is_by_group * plan.workers),
            takes_turns=True,
            unevenness=1 + attention.is_masked,
        )
        return [launch]

    def apply(self, stage: Stage, plan: AttentionPlan, replay: Replay) -> None:
        attention, s = self._attention, replay.schedule
        rows, columns = (stage.op.axis[n] for n in (attention.rows, attention.columns))
        batch = [x for x in stage.op.axis if x is not rows and x is not columns]
        block, rows = whole_tiles(stage, rows, plan.rows, 16)
        block, worker = stage.split(block, plan.workers)
        once, columns = whole_tiles(stage, columns, self._width, 16)
        step, keys = whole_tiles(stage, stage.op.reduce_axis[0], plan.keys, 16)
        indexed = attention.analysis.indexed_by(attention.values.access)
        used = [x for n, x in enumerate(stage.op.axis) if n in indexed and x in set(batch)]
        layout = [columns, keys] if attention.values.along_depth else [keys, columns]
        tensor = replay.tensor(attention.values.access.tensor)
        values = shared_copy(s, stage, tensor, [*used, once, step, *layout])
        # The blocks of a few heads take turns, so that the longest rows of them all start first.
        *outer, fast = [*batch, once] if not attention.is_masked else [once, *batch]
        reorder(stage, [*outer, block, fast, worker, step, rows, columns, keys])
        heads = _CACHED_BYTES // (self._keys * self._line_bytes)
        bind_blocks(stage, outer, block, fast, max(heads, 1))
        stage.bind(worker, Y)
        first, second = self._intrinsics(plan)
        stage.tensorize(rows, second.intrinsic)
        scores = replay.stages[attention.scores.analysis.stage]
        queries, own_keys = self._schedule_scores(scores, first, replay)
        scores.compute_at(stage, step)
        operands = attention.queries_first(attention.scores.operands)
        for copy, operand, where, rank in (
            (queries, operands[0], worker, 3),
            (own_keys, operands[1], step, 2),
            (values, attention.values, step, 2),
        ):
            copy.compute_at(stage, where)
            copy.swizzle()
            fetch_together(copy, rank, self._threads(plan), self._lanes(copy, operand, plan))
            if where is step and plan.stages > 1:
                copy.pipeline(plan.stages)

    def _schedule_scores(self, stage: Stage, product: MatrixProduct, replay: Replay) -> list[Stage]:
        """Tensorizes the scores, and returns the copies of the queries and of the keys."""
        scores, ordered = self._attention.scores, self._attention.queries_first
        sides: list[Axis] = [stage.op.axis[n] for (n,) in ordered(scores.sides)]
        batch = [(n, x) for n, x in enumerate(stage.op.axis) if x not in set(sides)]
        tiled = [whole_tiles(stage, sides[n], product[2 + n], 16) for n in range(2)]  # type: ignore[arg-type]
        once, depth = whole_tiles(stage, fuse(stage, stage.op.reduce_axis), product.depth, 16)
        copies = []
        for operand, (block, inside) in zip(ordered(scores.operands), tiled, strict=True):
            used = [x for n, x in batch if n in scores.analysis.indexed_by(operand.access)]
            layout = [inside, depth] if operand.along_depth else [depth, inside]
            tensor = replay.tensor(operand.access.tensor)
            copies.append(
                shared_copy(replay.schedule, stage, tensor, [*used, once, block, *layout])
            )
        (down, rows), (across, keys) = tiled
        stage.reorder(*(x for _, x in batch), down, across, once, rows, keys, depth)
        stage.tensorize(rows, product.intrinsic)
        stage.set_scope("local")
        return copies

    def _intrinsics(self, plan: AttentionPlan) -> tuple[MatrixProduct, MatrixProduct]:
        """Returns the products that give the scores, and that add up the values."""
        rows = self._smallest._replace(rows=plan.rows)
        return (
            rows._replace(columns=plan.keys, depth=self._depth),
            rows._replace(columns=self._width, depth=plan.keys),
        )

    def _threads(self, plan: AttentionPlan) -> Threads:
        return [(Y, plan.workers), (X, self._smallest.threads)]

    def _lanes(self, copy: Stage, operand: Operand, plan: AttentionPlan) -> int:
        rows, columns = (as_int(n) or 1 for n in copy.tensors[0].extents[-2:])
        return copy_lanes(operand.lanes, columns, rows * columns, self._threads(plan))

    def _shared_bytes(self, plan: AttentionPlan) -> int:
        queries = plan.workers * plan.rows * self._depth * self._smallest.types[0].bytes
        return queries + plan.stages * plan.keys * self._line_bytes + 2048
