"""Tiles a stage's loops, and copies its operands' tiles to shared memory. Several rules do that.

The copies are padded with zeros, so the loops that read them have no guards, whatever the shape.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod

from loopwright.autotune.analysis.loops import fuse, split
from loopwright.autotune.gpu.rule import BLOCKS, split_and_bind
from loopwright.ir.expr import Axis, as_int
from loopwright.ir.tensor import Tensor
from loopwright.schedule import Schedule, Stage
from loopwright.schedule.primitives.threads import ThreadAxis

Threads = Sequence[tuple[ThreadAxis, int]]


def whole_tiles(stage: Stage, loop: Axis, size: int, grain: int) -> tuple[Axis, Axis]:
    """Splits off a tile of `size`, even from a loop that is up to a `grain` shorter than that."""
    if (as_int(loop.extent) or size) >= size:
        return stage.split(loop, size)
    loop, *parts = split(stage, loop, (size // grain, grain))
    return loop, stage.fuse(*parts)


def bind_blocks(stage: Stage, batch: Sequence[Axis], slow: Axis, fast: Axis, most: int) -> Axis:
    """Binds loops to blocks, in strips of up to `most` iterations of `fast`.

    The blocks that run at once then read fewer different tiles, which stay in the cache.
    """
    count = as_int(fast.extent) or 1
    width = max(n for n in range(1, min(most, count) + 1) if count % n == 0)
    loops = [slow, fast]
    if width < count:
        strip, fast = stage.split(fast, width)
        stage.reorder(*(loops := [strip, slow, fast]))
    stage.bind(blocks := fuse(stage, [*batch, *loops]), BLOCKS)
    return blocks


def shared_copy(s: Schedule, stage: Stage, tensor: Tensor, axes: Sequence[Axis]) -> Stage:
    """Packs `tensor` for `stage`, and returns the copy.

    Inlined stages that also read `tensor` are un-inlined meanwhile, or `pack` would rewrite them
    too.
    """
    inlined = (x for x in stage.producers() if x.is_inlined and x is not s[tensor])
    views = [x for x in inlined if s[tensor] in x.upstream()]
    for view in views:
        view.compute_root()
    copy = s[s.pack(tensor, stage.tensors[0], axes)]
    for view in views:
        view.compute_inline()
    copy.set_scope("shared")
    return copy


def copy_lanes(aligned: int, contiguous: int, elements: int, threads: Threads) -> int:
    """Returns the vector width of a copy, narrow enough to give every thread some work."""
    each = max(elements // prod(n for _, n in threads), 1)
    return gcd(aligned, contiguous, 1 << each.bit_length() - 1)


def fetch_together(copy: Stage, rank: int, threads: Threads, lanes: int) -> None:
    """Shares the last `rank` axes of a copy, which make up its tile, among the block's threads."""
    tile = copy.fuse(*copy.loops[len(copy.op.axis) - rank :])
    copy.unroll(split_and_bind(copy, tile, threads, lanes)[0])
