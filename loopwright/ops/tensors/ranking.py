"""Two ways to find the least entries of each row in order: a tournament, and a sorting network.

An entry is one or two integers, which compare as a tuple does. No two in a row are equal, and each
is less than `_last`, which pads a row. Both methods are one scan, whose steps read only the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from loopwright import te
from loopwright.dtypes import FLOAT64, INDEX, INT32, INT64
from loopwright.ir import Axis, Expr, Tensor, arith
from loopwright.ops.definitions.extents import ceildiv
from loopwright.ops.definitions.namespace import Extent, Shape
from loopwright.ops.tensors.lazy import Index
from loopwright.te.reductions import Reducer

Entry: TypeAlias = Sequence[Expr]

LONGEST = 2**31
_LANES = 8
_USUAL_LENGTH = 2**16  # stands in for a symbolic one, in choices that affect only speed


class Rows(NamedTuple):
    """Rows of entries. `entry` takes the index of a row, and a position or a rank in that row."""

    batch: Shape
    length: Extent  # if it is symbolic, the caller refuses more than `LONGEST`
    entry: Callable[[Index, Expr], Entry]

    def padded(self, row: Index, at: Expr) -> Entry:
        """Like `entry`, also for a position past the end."""
        entry = self.entry(row, at)
        return _either(at < self.length, entry, _last(entry))


def least(rows: Rows, count: Extent, position: Callable[[Entry], Expr], name: str) -> Rows:
    """Returns the `count` least entries of each row. `position` says where an entry came from."""
    length = rows.length if isinstance(rows.length, int) else _USUAL_LENGTH
    in_network = 2 ** _levels(length) * _pass_count(_levels(length))
    if isinstance(count, int) and 2 * length + count * (6 * math.isqrt(length) + 100) < in_network:
        return _tournament(rows, count, _block_length(length, count), position, name)
    return _network(rows, name)._replace(length=count)


def _tournament(
    rows: Rows, count: int, block: int, position: Callable[[Entry], Expr], name: str
) -> Rows:
    """Keeps the least entry that is left in each block. Each step takes one, and rereads its block.

    With about sqrt(n) blocks, the work is one pass over the row, and O(sqrt(n)) for each result.
    """
    blocks, steps = ceildiv(rows.length, block), (count, *rows.batch)
    j, c = te.reduce_axis((0, block), "j"), te.reduce_axis((0, blocks), "c")

    firsts = _stages(
        (1, *rows.batch, blocks),
        lambda _, *i: _minimum(rows.padded(i[:-1], i[-1] * block + j), j),
        f"{name}.blocks",
    )
    winner = _stages(
        (1, *rows.batch), lambda _, *row: _minimum(_at(firsts, 0, *row, c), c), f"{name}.first"
    )
    if count == 1:
        return Rows(rows.batch, 1, lambda row, _: _at(winner, 0, *row))
    left = [te.placeholder((*steps, blocks), INT64, f"{name}.left") for _ in firsts]
    taken = [te.placeholder(steps, INT64, f"{name}.taken") for _ in firsts]

    def successor(t: Expr, *row: Expr) -> Entry:
        gone = _at(taken, t - 1, *row)
        entry = rows.padded(row, clamped(position(gone) // block, blocks) * block + j)
        return _minimum(_either(_is_less(gone, entry), entry, _last(entry)), j)

    successors = _stages(steps, successor, f"{name}.successor")

    def replenished(t: Expr, *index: Expr) -> Entry:
        old, new = _at(left, t - 1, *index), _at(successors, t, *index[:-1])
        # The second test follows from the first. It loads both sides, which then need no masks.
        return _either((old[-1] == taken[-1](t - 1, *index[:-1])) & _is_less(old, new), new, old)

    later = _stages((*steps, blocks), replenished, f"{name}.refill")
    winners = _stages(steps, lambda *i: _minimum(_at(later, *i, c), c), f"{name}.next")
    found = te.scan([*winner, *firsts], [*winners, *later], [*taken, *left], name=f"{name}.scan")
    return Rows(rows.batch, count, lambda row, rank: _at(found[: len(taken)], rank, *row))


def _block_length(length: int, count: int) -> int:
    """Balances rereading a block, which may have left the cache, against a pass over the blocks."""

    def cost(block: int) -> float:
        reread = block * (4 if length % block else 3)  # a tail needs masks
        return count * (reread + length / block) + 32 * length / block

    return min(range(_LANES, 4 * math.isqrt(length) + 2 * _LANES, _LANES), key=cost)


def _network(rows: Rows, name: str) -> Rows:
    """Sorts with a bitonic network, in O(n log² n) work. Each pass is a step of a scan.

    Rank r ends at (r % depth, r // depth). So the lanes hold the highest bits of a rank, and all
    but six of the passes compare whole vectors.
    """
    most = _levels(rows.length if isinstance(rows.length, int) else LONGEST)
    lanes, depth, last = _network_size(rows.length)
    masks = te.constant(np.array([(0, 0), *_passes(most)], np.int64), f"{name}.masks")
    divisor = arith.convert(depth).astype(INT64)
    across, down = _stages(
        masks.shape, lambda *i: (masks(*i) // divisor, masks(*i) % divisor), f"{name}.digits"
    )
    shape = (last + 1, *rows.batch, depth, lanes)
    unsorted = _stages(
        (1, *shape[1:]), lambda _, *i: rows.padded(i[:-2], i[-2] * lanes + i[-1]), f"{name}.init"
    )
    states = [te.placeholder(shape, INT64, f"{name}.state") for _ in unsorted]

    def exchanged(t: Expr, *index: Expr) -> Entry:
        *row, p, lane = index
        flips, tops = ([arith.cast(x(t, n), INDEX) for x in (down, across)] for n in (0, 1))
        partner = (t - 1, *row, clamped(p ^ flips[0], depth))
        shuffled = _at(states, *partner, (lane ^ flips[1]) & (lanes - 1))
        other = _either(flips[1] == 0, _at(states, *partner, lane), shuffled)
        own, is_lower = _at(states, t - 1, *index), ((p & tops[0]) | (lane & tops[1])) == 0
        return _either(_is_less(other, own) == is_lower, other, own)

    passes = _stages(shape, exchanged, f"{name}.pass")
    found = _listed(te.scan(unsorted, passes, states, name=f"{name}.scan"))
    return rows._replace(
        entry=lambda row, rank: _at(found, last, *row, rank % depth, rank // depth)
    )


def _passes(levels: int) -> Iterator[tuple[int, int]]:
    """Yields (flip, top) for each pass: rank r meets r ^ flip, and takes the greater if r & top."""
    for level in range(levels):
        yield (2 << level) - 1, 1 << level
        yield from ((1 << bit, 1 << bit) for bit in reversed(range(level)))


def _pass_count(levels: Any) -> Any:
    return levels * (levels + 1) // 2


def _network_size(length: Extent) -> tuple[int, Extent, Extent]:
    """Returns the lanes, the depth and the number of passes of the network for `length` entries."""
    if isinstance(length, int):
        lanes = min(2 ** _levels(length), _LANES)
        return lanes, 2 ** _levels(length) // lanes, _pass_count(_levels(length))
    # A float's exponent gives `_levels` as one short expression, and the clamps give its range.
    below = (te.max(length, _LANES) - 1).astype(FLOAT64)
    levels = (te.reinterpret(INT64, below) >> 52) - 1022
    depth = te.max(arith.cast(((1 << levels) // _LANES).astype(INT32), INDEX), 1)
    return _LANES, depth, clamped(_pass_count(levels), _pass_count(_levels(LONGEST)) + 1)


def _levels(length: int) -> int:
    return max(length - 1, 1).bit_length()


def clamped(position: Expr, length: Extent) -> Expr:
    """Returns a position that is in range anyway, in a form that needs no check at run time."""
    return arith.minimum(arith.maximum(arith.cast(position, INDEX), 0), length - 1)


def _is_less(a: Entry, b: Entry) -> Expr:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _either(condition: Expr, a: Entry, b: Entry) -> Entry:
    return [te.if_then_else(condition, x, y) for x, y in zip(a, b, strict=True)]


def _last(like: Sequence[object]) -> Entry:
    return [te.max_value(INT64)] * len(like)


def _minimum(entry: Entry, axis: Axis) -> Entry:
    return [te.min(entry[0], axis)] if len(entry) == 1 else _least_pair(tuple(entry), axis)


def _at(fields: Sequence[Tensor], *index: Extent) -> Entry:
    return [field(*index) for field in fields]


def _stages(shape: Shape, entry: Callable[..., Entry], name: str) -> Sequence[Tensor]:
    return _listed(te.compute(shape, entry, name))


def _listed(made: Tensor | Sequence[Tensor]) -> Sequence[Tensor]:
    return (made,) if isinstance(made, Tensor) else made


_least_pair = Reducer(lambda a, b: _either(_is_less(a, b), a, b), lambda *x: _last(x), "least")
