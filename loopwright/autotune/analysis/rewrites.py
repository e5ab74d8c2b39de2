"""Rewrites that add and remove stages, so that it stops mattering how a program was written.

Each target's `normalize` calls them, with its own policy for inlining.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container

from loopwright.autotune.analysis.stage import case_axes
from loopwright.autotune.analysis.work import Sizes
from loopwright.dtypes import INDEX
from loopwright.ir.expr import Axis, Const, Expr, Load, Op, Source
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads, nodes, substitute
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.primitives import merging
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import scans_of_stages

FREE_REPEATS = 1.25  # how many times inlining may recompute each element, whatever it costs
_MOST_DIVISIONS = 2  # nested in an index; more cost more to simplify and to run than a copy does
_MOST_SIBLINGS = 6
_WORTH_HOISTING = 4  # uses of each element

_Use = tuple[Stage, tuple[Expr, ...]]
"""A stage that is stored, and the indices at which it reads another. Equal uses share a value."""

Policy = Callable[[Stage, int, int], bool]
"""Whether to inline a stage, given how often it would be evaluated, and in how many places."""


def _reductions(s: Schedule) -> list[Stage]:
    """Returns the reductions, but for those that `skip_masked` attaches on its slow path."""
    free = (x for x in s.stages if isinstance(x.op, Compute) and not x.attach_point)
    return [x for x in free if x.op.reduction is not None]


def reductions_outside_scans(s: Schedule) -> list[Stage]:
    scans = scans_of_stages(s.stages)
    return [x for x in _reductions(s) if x not in scans]


def hoist_operands(
    s: Schedule,
    sizes: Sizes,
    is_wanted: Callable[[Expr], bool] = lambda _: True,
    skipped: Container[Stage] = (),
) -> None:
    """Gives work on one operand of a reduction, such as padding, its own stage, so it runs once."""
    for stage in (x for x in reductions_outside_scans(s) if x not in skipped):
        for tensor in stage.op.input_tensors:
            while (found := merging.hoisted(stage.op, tensor)) and is_wanted(found[0].body[0]):
                if sizes.volume(stage.loops) < _WORTH_HOISTING * sizes.volume(found[0].axis):
                    break
                s.hoist(tensor, stage.tensors[0])


def inline(
    s: Schedule, sizes: Sizes, policy: Policy, reuse: Callable[[Stage, Load], int] = lambda *_: 1
) -> None:
    """Inlines the stages that `policy` accepts.

    It goes from the outputs back, so it knows how often each stage would really be evaluated.
    `reuse` says how many of a reader's uses of an element one evaluation would serve.
    """
    uses: dict[Stage, dict[_Use, int]] = defaultdict(dict)  # with how often each is evaluated
    layers: dict[Stage, int] = defaultdict(int)  # how deep divisions nest in its indices
    for stage in reversed(s.stages):
        is_free = isinstance(stage.op, Compute) and stage not in {*s.output_stages, *s.updates}
        divides = any(
            x.type is INDEX and getattr(x, "op", None) in (Op.FLOORDIV, Op.MOD)
            for x in nodes(*stage.op.expressions)
        )
        is_free = is_free and layers[stage] + divides <= _MOST_DIVISIONS
        own = uses[stage]
        if is_free and policy(stage, sum(own.values()), len(own)):
            stage.compute_inline()
        else:
            axes, layers[stage] = getattr(stage.op, "axis", ()), 0
            own = {(stage, axes): sizes.volume(stage.loops)}
        for load in () if stage.attach_point else loads(*stage.op.expressions):
            producer = s[load.source]  # type: ignore[index]
            for (host, indices), count in own.items():
                point = dict(zip(stage.op.axis, indices, strict=True))
                read = tuple(Linear.of(substitute(i, point)).expr() for i in load.indices)
                uses[producer][host, read] = count // reuse(stage, load)
            layers[producer] = max(layers[producer], layers[stage] + divides)


def merge_epilogues(s: Schedule, sizes: Sizes) -> None:
    """Merges each reduction into its only reader, if that reads it element by element."""
    expand = Inliner(s.stages, of_scans=False)
    readers: dict[Stage, dict[Stage, Compute]] = defaultdict(dict)
    for stage in (x for x in s.stages if not x.is_inlined):
        op = stage.op
        if isinstance(op, Compute):
            op = Compute(op.name, op.axis, tuple(expand(op.name, op.body)))
        read = [load.source for load in loads(*expand(op.name, op.expressions))]
        for tensor in (*read, *getattr(op, "updates", ())):
            readers[s[tensor]][stage] = op  # type: ignore[index]
    for stage in sorted(_reductions(s), key=lambda x: -sizes.volume(x.loops)):
        is_host = any(x.attach_point for x in stage.producers())
        if is_host or stage in s.output_stages or len(readers[stage]) != 1:
            continue
        ((reader, op),) = readers[stage].items()
        if is_epilogue(stage, reader, op, sizes):
            s.merge(stage.tensors[0], reader.tensors[0])


def is_epilogue(stage: Stage, reader: Stage, op: object, sizes: Sizes) -> bool:
    """Whether `reader`, whose definition is `op`, reads each element of `stage` once, in place."""
    if not isinstance(op, Compute) or reader.op.reduction is not None or case_axes(op):
        return False
    indices = [i for x in loads(*op.body) if x.source in stage.tensors for i in x.indices]
    is_plain = all(isinstance(index, Axis | Const) for index in indices)
    is_once = sizes.volume(op.axis) <= sizes.volume(stage.op.axis)
    return is_plain and is_once and not merging.obstacle_to_merging(stage, op)


def join_siblings(s: Schedule) -> None:
    """Computes stages together if they read the same tensors, and are read at the same places."""
    expand, scans = Inliner(s.stages, of_scans=False), scans_of_stages(s.stages)
    places: dict[Stage, set[_Use]] = defaultdict(set)
    sources: dict[Stage, set[Source]] = {}
    for stage in (x for x in s.stages if not x.is_inlined):
        reads = list(loads(*expand(stage.name, stage.op.expressions)))
        is_free = stage not in s.output_stages and stage not in scans
        if (
            is_free
            and isinstance(stage.op, Compute)
            and not (stage.op.reduce_axis or case_axes(stage.op))
        ):
            sources[stage] = {load.source for load in reads if load.indices}
        for load in reads:
            places[s[load.source]].add((stage, load.indices))  # type: ignore[index]
    siblings: dict[frozenset[_Use], list[Stage]] = defaultdict(list)
    for stage in sources:
        siblings[frozenset(places[stage])].append(stage)
    for first, *others in siblings.values():
        alike = [x for x in others if sources[x] == sources[first]][: _MOST_SIBLINGS - 1]
        if not merging.obstacle_to_joining(stages := [first, *alike]):
            s.compute_with(*(stage.tensors[0] for stage in stages))
