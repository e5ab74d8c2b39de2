"""Decides which stages a program has on a GPU, where recomputing is cheaper than a launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from loopwright.autotune.analysis import rewrites
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.autotune.gpu.scans import tree_factors
from loopwright.ir.expr import ONE, Cast, Expr, Load
from loopwright.ir.prefix import is_prefix_scan
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.lowering.attach_points import AttachPoints
from loopwright.schedule.lowering.lower import foldable
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.online import ONLINE, online
from loopwright.schedule.primitives.scan_body import scans_of_stages
from loopwright.schedule.primitives.tree_scans import tree_of

_MOST_WORK, _MOST_LOADS = 64, 16  # what inlining may cost for each element, repeats included
_SHORT_SCAN, _MANY_COLUMNS = 64, 1 << 14
_TILE = 64  # outputs that share one copy of an operand of a product


class Tree(NamedTuple):
    """A scan that `tree_scan` has rewritten."""

    factors: Sequence[int]
    levels: Sequence[Stage]  # those that one block computes
    host: Stage  # the running totals, or their only reader
    axis: int  # of the host, along which the scan runs


def normalize(s: Schedule, sizes: Sizes, is_online: bool = False) -> list[Tree]:
    """Returns the scans that it has made trees of. `is_online` asks for `online_softmax` too."""
    trees = list(_tree_scans(s, sizes))
    if is_online:
        _join_softmaxes(s, sizes)
    joined = [x for x in s.stages if is_joined(x)]
    rewrites.hoist_operands(
        s, sizes, _is_more_than_widening, [*joined, *(x for y in trees for x in y.levels)]
    )
    _inline(s, sizes, [x.host for x in trees])
    rewrites.merge_epilogues(s, sizes)
    return [_with_reader(s, tree, [x.host for x in trees]) for tree in trees]


def is_joined(stage: Stage) -> bool:
    node = stage.op.reduction if isinstance(stage.op, Compute) else None
    return node is not None and node.combiner is ONLINE


def _tree_scans(s: Schedule, sizes: Sizes) -> Iterator[Tree]:
    """Rewrites each running sum, unless a thread for each column would do as well."""
    scans = scans_of_stages(s.stages)
    for stage in [x for x in s.stages if is_prefix_scan(x.op) and x not in scans]:
        length, *columns = map(sizes, stage.tensors[0].extents)
        update = stage.op.updates[0].op
        terms = (x for x in loads(*update.body) if x.source not in stage.op.states and x.indices)
        is_along = any(update.axis[0] in x.indices[-1].variables for x in terms)
        factors = tree_factors(length - 1)
        is_slow = length > _SHORT_SCAN and (is_along or prod(columns) < _MANY_COLUMNS)
        if is_slow and tree_of(stage, factors):
            *levels, running = (s[x] for x in s.tree_scan(stage.tensors[0], factors))
            count = len(factors) - 1
            befores = levels[len(levels) // 2 :][-count - 1 :]
            yield Tree(factors, [*levels[:count], *befores], running, len(columns))


def _with_reader(s: Schedule, tree: Tree, hosts: Sequence[Stage]) -> Tree:
    """Inlines a tree's running totals into their only reader, if that takes each of them once."""
    expand, scans = Inliner(s.stages, of_scans=False), scans_of_stages(s.stages)
    reads = [
        (stage, load)
        for stage in s.stages
        if not stage.is_inlined
        for load in loads(*expand(stage.name, stage.op.expressions))
        if any(load.source in x.tensors for x in hosts)
    ]
    own = [x for x in reads if x[1].source in tree.host.tensors]
    if len(own) != 1 or sum(stage is own[0][0] for stage, _ in reads) > 1:
        return tree
    ((reader, load),) = own
    op, extents = reader.op, load.source.extents
    if not isinstance(op, Compute) or op.reduction is not None or reader in (*scans, *hosts):
        return tree
    indices = [simplify(i, Scope().over(op.axis)) for i in load.indices]
    numbers = {x: n for n, x in enumerate(op.axis) if x.extent is not ONE}
    is_whole = all(getattr(i, "extent", ONE) is n for i, n in zip(indices, extents, strict=True))
    if not (is_whole and indices[-1] in numbers and numbers.keys() <= set(indices)):
        return tree
    tree.host.compute_inline()
    return tree._replace(host=reader, axis=numbers[indices[-1]])  # type: ignore[index]


def _join_softmaxes(s: Schedule, sizes: Sizes) -> None:
    """Merges each weighted sum of a softmax into its reader, and makes it online."""
    for stage in [x for x in rewrites.reductions_outside_scans(s) if online(x)]:
        reader = stage
        while len(readers := s.readers(reader)) == 1 and reader not in s.output_stages:
            if not rewrites.is_epilogue(reader, readers[0], readers[0].op, sizes):
                break
            s.merge(reader.tensors[0], readers[0].tensors[0])
            reader = readers[0]
        s.online_softmax(reader.tensors[0])


def _inline(s: Schedule, sizes: Sizes, totals: Sequence[Stage]) -> None:
    folded = foldable(AttachPoints(s))

    def should_inline(stage: Stage, evaluations: int, places: int) -> bool:
        if stage.op.reduction is not None or stage in folded or stage in totals:
            return False
        repeats = max(evaluations / sizes.volume(stage.op.axis), places)
        cost, reads = sum(weighted(*stage.op.body).values()), len(list(loads(*stage.op.body)))
        is_cheap = cost * repeats <= _MOST_WORK and reads * repeats <= _MOST_LOADS
        return repeats <= rewrites.FREE_REPEATS or is_cheap or (not cost and reads <= 1)

    def reuse(reader: Stage, load: Load) -> int:
        if load.variables.isdisjoint(getattr(reader.op, "reduce_axis", ())):
            return 1
        return min(sizes.volume(x for x in reader.op.axis if x not in load.variables), _TILE)

    rewrites.inline(s, sizes, should_inline, reuse)


def _is_more_than_widening(value: Expr) -> bool:
    """Whether `value` is more than a cast of a load. Tensor cores need narrow operands uncast."""
    return not (isinstance(value, Cast) and isinstance(value.value, Load))
