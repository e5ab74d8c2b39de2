"""Random schedules. They are as awkward as chance makes them, and nearly all are legal."""

import math

from loopwright import te
from loopwright.ir import Load, nodes
from loopwright.ir.expr import as_int
from loopwright.ir.prefix import is_prefix_scan
from loopwright.ir.tensor import Compute, Loops, Scan, Scatter
from loopwright.schedule.primitives.masking import skipping
from loopwright.schedule.primitives.merging import hoisted, obstacle_to_joining, obstacle_to_merging
from loopwright.schedule.primitives.relations import Fuse
from loopwright.schedule.primitives.scan_body import scans_of_stages
from loopwright.schedule.primitives.scatters import identity_of
from loopwright.schedule.primitives.step_blocks import blocked


def random_schedule(rng, outputs):
    s = te.create_schedule(outputs)
    for stage in scheduled(s):
        for rewrite in (
            (skip_masked, regroup, block_steps, compute_with) if rng.random() < 0.7 else ()
        ):
            rewrite(rng, s, stage)
    for _ in range(rng.choice((1, 3, 6, 10, 16))):
        if stages := scheduled(s):
            rng.choice(RESHAPES)(rng, s, rng.choice(stages))
    for stage in reversed(scheduled(s)):
        if stage not in s.output_stages and stage not in s.updates:
            place(rng, s, stage)
    for stage in scheduled(s):
        for _ in range(rng.randrange(4)):
            rng.choice(FINISHES)(rng, s, stage)
    return s


def scheduled(s):
    return [x for x in s.stages if isinstance(x.op, Loops) and not x.is_inlined]


def is_ragged(stage):
    return any(x.extent.reads for x in stage.loops) or any(
        x.reads for x in getattr(stage.op.reduction, "extents", ())
    )


def split(rng, s, stage):
    if stage.loops:
        how = "nparts" if rng.random() < 0.2 and not is_ragged(stage) else "factor"
        stage.split(rng.choice(stage.loops), **{how: rng.choice((1, 2, 2, 3, 3, 4, 5, 8, 16))})


def fuse(rng, s, stage):
    start = rng.randint(0, len(stage.loops))
    loops = stage.loops[start : start + rng.choice((2, 2, 3))]
    if len({loop.reduces for loop in loops}) < 2:
        stage.fuse(*loops)


def reorder(rng, s, stage):
    is_free = isinstance(stage.op, Compute) and not is_ragged(stage)
    loops = [x for x in stage.loops if is_free or not x.reduces or rng.random() < 0.02]
    stage.reorder(*rng.sample(loops, len(loops)))


def annotate(rng, s, stage):
    if stage.loops:
        loop = rng.choice([*stage.loops, stage.loops[-1]])
        kind = rng.choice(("vectorize", "vectorize", "parallel", "unroll"))
        length = as_int(loop.extent) or math.inf
        is_lanes = kind == "vectorize" and length <= 32 and isinstance(stage.op, Compute)
        if kind == "unroll" or (loop.reduces and not is_lanes):
            kind = "unroll" if length <= 4 else None
        if kind:
            getattr(stage, kind)(loop)


def reads(stage):
    return [x for x in nodes(*stage.op.body) if isinstance(x, Load)]


def cache_read(rng, s, stage):
    if loads := reads(stage):
        s.cache_read(rng.choice(loads).source, "local", [stage.tensors[0]])


def cache_write(rng, s, stage):
    if isinstance(stage.op, Compute | Scan):
        s.cache_write(stage.tensors[0], "local")


def rfactor(rng, s, stage):
    loops = [x for x in stage.loops if x.reduces and not x.extent.reads]
    if loops and isinstance(stage.op, Compute) and not is_ragged(stage):
        s.rfactor(stage.tensors[0], rng.choice(loops), rng.randint(0, len(stage.op.axis)))
    elif loops and isinstance(stage.op, Scatter) and identity_of(stage.op) is not None:
        s.rfactor(stage.tensors[0], rng.choice(loops), rng.randint(0, stage.tensors[0].ndim))


def shard(rng, s, stage):
    if isinstance(stage.op, Scatter) and (rank := stage.tensors[0].ndim):
        s.shard(stage.tensors[0], rng.choice((1, 2, 3, 8)), rng.randrange(rank))


def pack(rng, s, stage):
    loads, roots = reads(stage), {*stage.op.axis, *stage.op.reduce_axis}
    is_box = not any(x.extent.reads or x.extent.variables & roots for x in stage.loops)
    lone = [x for x in loads if sum(y.source is x.source for y in loads) == 1]
    lone = [x for x in lone if not any(index.reads for index in x.indices)]
    if lone and is_box and not any(x.begin.variables for x in roots):
        load = rng.choice(lone)
        needed = {loop for axis in roots & load.variables for loop in stage.loops_from(axis)}
        axes = [
            x
            for x in stage.loops
            if x in needed or any(isinstance(r, Fuse) for r in stage.relations)
        ]
        s.pack(load.source, stage.tensors[0], rng.sample(axes, len(axes)))


def merge(rng, s, stage):
    for producer in stage.producers() if isinstance(stage.op, Compute) else ():
        if isinstance(producer.op, Compute) and not obstacle_to_merging(producer, stage.op):
            s.merge(producer.tensors[0], stage.tensors[0])
            break


def hoist(rng, s, stage):
    for load in reads(stage) if isinstance(stage.op, Compute) else ():
        if hoisted(stage.op, load.source):
            s.hoist(load.source, stage.tensors[0])
            break


def skip_masked(rng, s, stage):
    is_free = isinstance(stage.op, Compute) and stage not in scans_of_stages(s.stages)
    if is_free and not stage.is_inlined and skipping(stage):
        s.skip_masked(stage.tensors[0])


def block_steps(rng, s, stage):
    if not stage.relations and blocked(stage, 1):
        s.block_steps(stage.tensors[0], rng.choice((1, 2, 3, 4, 6)))


def compute_with(rng, s, stage):
    free = [x for x in scheduled(s) if isinstance(x.op, Compute) and x not in s.output_stages]
    others = [x for x in free if stage in free and not obstacle_to_joining([stage, x])]
    if others:
        s.compute_with(stage.tensors[0], rng.choice(others).tensors[0])


def regroup(rng, s, stage):
    if is_prefix_scan(stage.op) and not stage.relations:
        (steps,) = stage.loops
        if rng.random() < 0.6:
            blocks, steps = stage.split(
                steps, **{rng.choice(("factor", "nparts")): rng.randint(2, 9)}
            )
            stage.parallel(blocks)
        if rng.random() < 0.7:
            stage.vectorize(stage.split(steps, rng.choice((2, 3, 4, 8)))[1])


def transposing_tile(rng, s, stage):
    spatial = [x for x in stage.loops if not x.reduces]
    if len(spatial) > 1 and not is_ragged(stage):
        *_, rows, columns = stage.tile(
            *rng.sample(spatial[-2:], 2), rng.choice((4, 5)), rng.choice((4, 8))
        )
        stage.unroll(rows)
        stage.vectorize(columns)


def hint(rng, s, stage):
    if stage.loops and (loads := reads(stage)):
        stage.prefetch(rng.choice(loads).source, rng.choice(stage.loops), rng.randrange(3))
    if stage.op.axis and isinstance(stage.op, Compute):
        stage.storage_align(rng.choice(stage.op.axis), 4, rng.randrange(4))
    if stage.loops:
        stage.pragma(rng.choice(stage.loops), "auto_unroll_max_step", 6)


def place(rng, s, stage):
    """Inlines the stage, or attaches it to a loop that is around all its readers."""
    choice = rng.random()
    if stage.attach_point and choice < 0.8:  # a primitive has placed it
        return
    if choice < 0.25 and isinstance(stage.op, Compute) and stage.op.reduction is None:
        stage.compute_inline()
    elif choice < 0.8:
        around = [loops_around(s, reader, stage) for reader in readers(s, stage)]
        sites = [x for x in around[0] if rng.random() < 0.01 or all(x in y for y in around)]
        if sites:
            parent, n = rng.choice(sites)
            stage.compute_at(parent, parent.loops[n])
            if isinstance(stage.op, Compute) and (choice := rng.random()) < 0.6:
                outer = parent.loops[rng.randint(0, n)]
                stage.store_root() if choice < 0.35 else stage.store_at(parent, outer)


def readers(s, stage):
    return [y for x in s.readers(stage) for y in (readers(s, x) if x.is_inlined else [x])]


def loops_around(s, reader, producer):
    """As (stage, position), the loops inside which `reader` makes all its reads of `producer`."""
    count = len(reader.loops)
    if not isinstance(reader.op, Compute):
        count = 0
    elif reader.op.reduction is not None:
        in_terms_only = all(
            value is reader.op.reduction.result(n) for n, value in enumerate(reader.op.body)
        )
        if is_ragged(reader) or not in_terms_only:
            count = next((n for n, x in enumerate(reader.loops) if x.reduces), count)
    sites = [(reader, n) for n in range(count)]
    while reader.attach_point:
        reader, axis = reader.attach_point
        ends = map(reader.position, reader.loops_from(axis))
        sites += [(reader, n) for n in range(max(ends, default=-1) + 1)]
    return sites


RESHAPES = [split] * 5 + [fuse, reorder, rfactor] * 2
RESHAPES += [annotate, cache_read, cache_write, pack, merge, hoist, transposing_tile, shard]
FINISHES = [annotate] * 6 + [split, hint]
