"""Settles which stages a program has, so that the way in which it was written stops mattering."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from loopwright.autotune.analysis.access import accesses
from loopwright.autotune.analysis.machine import Machine
from loopwright.autotune.analysis.stage import case_axes
from loopwright.autotune.analysis.work import Sizes, weighted
from loopwright.dtypes import INDEX
from loopwright.ir.expr import Axis, Const, Expr, Load, Op, as_int
from loopwright.ir.tensor import Compute
from loopwright.ir.visit import loads, nodes
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.primitives import merging
from loopwright.schedule.primitives.inline import Inliner
from loopwright.schedule.primitives.scan_body import scans_of_stages

FREE_REPEATS = 1.25  # times that each element may be computed, whatever it costs
_CHEAP_REPEATS = 3  # and times, if it is cheap
THRIFT = (2, 6)  # what counts as cheap: where inlining always pays, and where it is worth a try
_MOST_DIVISIONS = 2  # deep, in an index; more cost more to simplify and to run than a copy does
_WORTH_HOISTING = 4  # uses of each element
_FEW_OUTPUTS, _LONG = 4096, 1 << 16  # terms in all


Policy = Callable[[Stage, int, int], bool]
"""Whether to inline a stage, given how often it would be evaluated, and in how many places."""


def normalise(s: Schedule, machine: Machine, sizes: Sizes, cheap: int) -> None:
    hoist_operands(s, sizes)
    inline(s, sizes, lambda stage, n, places: _should_inline(stage.op, n, places, sizes, cheap))
    merge_epilogues(s, sizes)
    timed = scans_of_stages(s.stages)
    for stage in _reductions(s):
        if stage not in timed and machine.threads > 1:
            _factor(s, stage, machine, sizes)


def _reductions(s: Schedule) -> list[Stage]:
    return [x for x in s.stages if isinstance(x.op, Compute) and x.op.reduction is not None]


def hoist_operands(
    s: Schedule, sizes: Sizes, is_wanted: Callable[[Expr], bool] = lambda _: True
) -> None:
    """Work on one operand, such as padding or a conversion, is done once and not at each reuse."""
    timed = scans_of_stages(s.stages)
    for stage in (x for x in _reductions(s) if x not in timed):
        for tensor in stage.op.input_tensors:
            while (found := merging.hoisted(stage.op, tensor)) and is_wanted(found[0].body[0]):
                if sizes.volume(stage.loops) < _WORTH_HOISTING * sizes.volume(found[0].axis):
                    break
                s.hoist(tensor, stage.tensors[0])


def inline(
    s: Schedule, sizes: Sizes, policy: Policy, reuse: Callable[[Stage, Load], int] = lambda *_: 1
) -> None:
    """From the outputs back, so that each stage knows how often it would really be evaluated.

    `reuse` says how many of a reader's uses of an element one evaluation would serve.
    """
    evaluations: dict[Stage, int] = defaultdict(int)
    places: dict[Stage, int] = defaultdict(int)
    layers: dict[Stage, int] = defaultdict(int)  # of division, in the indices that it is read at
    for stage in reversed(s.stages):
        is_free = isinstance(stage.op, Compute) and stage not in {*s.output_stages, *s.updates}
        divides = any(
            x.type is INDEX and getattr(x, "op", None) in (Op.FLOORDIV, Op.MOD)
            for x in nodes(*stage.op.expressions)
        )
        is_free = is_free and layers[stage] + divides <= _MOST_DIVISIONS
        if is_free and policy(stage, evaluations[stage], places[stage]):
            stage.compute_inline()
        else:
            evaluations[stage], places[stage], layers[stage] = sizes.volume(stage.loops), 1, 0
        for load in loads(*stage.op.expressions):
            producer = s[load.source]  # type: ignore[index]
            evaluations[producer] += evaluations[stage] // reuse(stage, load)
            places[producer] += places[stage]
            layers[producer] = max(layers[producer], layers[stage] + divides)


def _should_inline(op: Compute, evaluations: int, places: int, sizes: Sizes, cheap: int) -> bool:
    if op.reduction is not None or case_axes(op):
        return False
    repeats, reads = evaluations / sizes.volume(op.axis), list(loads(*op.body))
    if places == 1 and repeats <= FREE_REPEATS:
        return True
    if all(isinstance(value, Load | Const) for value in op.body):
        views = accesses(reads, op.axis, sizes)
        keeps_rows = all(view.strides[-1:] in ((), (0,), (1,)) for view in views)
        return not any(view.irregular for view in views) and (places == 1 or keeps_rows)
    cost = sum(weighted(*op.body).values())
    return 0 < cost <= cheap and len(reads) <= cheap and repeats <= _CHEAP_REPEATS


def merge_epilogues(s: Schedule, sizes: Sizes) -> None:
    """A reduction joins its one reader, if that takes its elements one for one."""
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
        if stage in s.output_stages or len(readers[stage]) != 1:
            continue
        ((reader, op),) = readers[stage].items()
        if not isinstance(op, Compute) or reader.op.reduction is not None or case_axes(op):
            continue
        indices = [i for x in loads(*op.body) if x.source in stage.tensors for i in x.indices]
        is_plain = all(isinstance(index, Axis | Const) for index in indices)
        is_once = sizes.volume(op.axis) <= sizes.volume(stage.op.axis)
        if is_plain and is_once and not merging.obstacle_to_merging(stage, op):
            s.merge(stage.tensors[0], reader.tensors[0])


def _factor(s: Schedule, stage: Stage, machine: Machine, sizes: Sizes) -> None:
    """Too few outputs cannot keep the threads busy, so each takes a part of the terms."""
    op: Compute = stage.op
    outputs, terms = sizes.volume(op.axis), sizes.volume(op.reduce_axis)
    own = {*op.axis, *op.reduce_axis}
    is_box = not any(x.extent.reads or x.extent.variables & own for x in op.reduce_axis)
    if not is_box or outputs > _FEW_OUTPUTS or terms < 64 * outputs or outputs * terms < _LONG:
        return
    counts = range(2 * machine.threads, 16 * machine.threads + 1, machine.threads)
    operands = accesses(loads(*op.body), op.reduce_axis, sizes)
    long = [n for n, axis in enumerate(op.reduce_axis) if sizes(axis.extent) >= counts[0]]
    if long:
        axis = op.reduce_axis[max(long, key=lambda n: sum(abs(x.strides[n]) for x in operands))]
        even = (count for count in counts if (as_int(axis.extent) or 1) % count == 0)
        parts, _ = stage.split(axis, nparts=next(even, counts[0]))
        s.rfactor(stage.tensors[0], parts)
