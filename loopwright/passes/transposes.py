"""Turns runs of strided vector accesses into contiguous ones, transposed in registers.

Take four strided loads of float32, `A[ramp(x + n, stride, lanes)]` for n in 0..3. Together they
read 16 contiguous bytes, a *piece*, for each lane. The pieces are loaded instead, and each 4 x 4
block is transposed by shuffles, which every SIMD instruction set does well. Stores go the other
way. Stores that fill whole pixels between them, such as red, green and blue, are interleaved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from loopwright.ir.expr import Expr, Load, Ramp, Shuffle, Source
from loopwright.ir.linear import Linear
from loopwright.ir.stmt import Block, Function, If, Stmt, Store, block
from loopwright.ir.visit import all_nodes, loads, map_parts, rewrite_loads, unconditional
from loopwright.target import Target

PIECE_BYTES = 16
_LONGEST_PIECE = 8  # elements


def transpose_tiles(function: Function, target: Target) -> Function:
    """Replaces neighbouring strided accesses by contiguous ones and shuffles."""

    def visit(stmt: Stmt) -> Stmt:
        if isinstance(stmt, If) and stmt.condition.type.lanes > 1:
            return stmt
        stmt = map_parts(stmt, visit)
        if not isinstance(stmt, Block):
            return _with_loads([stmt])[0] if isinstance(stmt, Store) else stmt
        body: list[Stmt] = []
        for is_store, run in groupby(stmt.body, lambda child: isinstance(child, Store)):
            parts = list(run)
            body += _with_stores(_with_loads(parts)) if is_store else parts  # type: ignore[arg-type]
        return block(body, stmt.allocations)

    is_strided = (isinstance(x, Ramp) and abs(x.stride) > 1 for x in all_nodes(function.body))
    return replace(function, body=visit(function.body)) if any(is_strided) else function


def piece_length(element_bytes: int) -> int:
    """Returns the side of the square block of elements that is transposed in registers."""
    return min(PIECE_BYTES // element_bytes, _LONGEST_PIECE)


def _with_loads(stores: Sequence[Store]) -> list[Store]:
    """Returns `stores` with their strided loads replaced by contiguous loads and shuffles.

    A load under a condition, or from a buffer that `stores` write, is left as it is.
    """
    written = {store.target for store in stores}
    certain = unconditional(*(store.value for store in stores))
    found = (x for x in certain if isinstance(x, Load) and x.source not in written)
    replaced: dict[Expr, Expr] = {}
    for tile in _tiles(found):
        pieces = _pieces(tile)
        columns = [_joined(pieces[n :: len(tile)]) for n in range(len(tile))]
        replaced.update(zip(tile, _transposed(columns), strict=True))
    if not replaced:
        return list(stores)
    return [replace(x, value=rewrite_loads(x.value, lambda y: replaced.get(y, y))) for x in stores]


def _with_stores(stores: Sequence[Store]) -> Iterator[Store]:
    for target, group in groupby(stores, lambda store: store.target):
        run = list(group)
        values = {Load(target, store.indices): store.value for store in run}
        pixels, tiles = list(_pixels(values)), list(_tiles(values))
        if not (pixels or tiles) or len(values) < len(run) or not _may_reorder(target, run):
            yield from run
            continue
        for channels in pixels:
            yield from _interleaved(channels, [values[element] for element in channels])
        for tile in tiles:
            rows, length = _transposed([values[element] for element in tile]), len(tile)
            for lane, piece in enumerate(_pieces(tile)):
                row, start = rows[lane % length], lane - lane % length
                picks = tuple(range(start, start + length))
                yield Store(target, piece.indices, Shuffle(row, row, picks))
        done = {element for tile in (*pixels, *tiles) for element in tile}
        yield from (store for store in run if Load(target, store.indices) not in done)


def _may_reorder(target: Source, run: Sequence[Store]) -> bool:
    """Whether the stores write different elements, and none of them reads what another writes."""
    ramps = [store.indices[0] for store in run]
    if any(x.source is target for x in loads(*(store.value for store in run))):
        return False
    offsets = []
    for ramp in ramps:
        if not isinstance(ramp, Ramp) or not isinstance(ramps[0], Ramp):
            return False
        gap = Linear.of(ramp.base) - Linear.of(ramps[0].base)
        if gap.terms:
            return False
        offsets += [gap.constant + lane * ramp.stride for lane in range(ramp.lanes)]
    return len(set(offsets)) == len(offsets)


def _neighbours(elements: Iterable[Load]) -> Iterator[tuple[Ramp, list[Load]]]:
    """Yields each run of strided accesses with consecutive starts, and the index of its first."""
    families: dict[object, dict[int, Load]] = defaultdict(dict)
    for element in elements:
        ramp = next(iter(element.indices), None)
        if isinstance(ramp, Ramp) and not ramp.reads and abs(ramp.stride) > 1:
            start = Linear.of(ramp.base)
            key = (element.source, ramp.stride, ramp.lanes, frozenset(start.terms.items()))
            families[key][start.constant] = element
    for family in families.values():
        for _, neighbours in groupby(enumerate(sorted(family)), lambda pair: pair[1] - pair[0]):
            run = [family[start] for _, start in neighbours]
            (first,) = run[0].indices
            assert isinstance(first, Ramp)
            yield first, run


def _tiles(elements: Iterable[Load]) -> Iterator[list[Load]]:
    """Groups strided accesses with consecutive starts into tiles. The last two may overlap."""
    for ramp, run in _neighbours(elements):
        length = piece_length(run[0].type.bytes)
        if min(abs(ramp.stride), ramp.lanes, len(run)) >= length and ramp.lanes.bit_count() == 1:
            for first in range(0, len(run), length):
                yield run[min(first, len(run) - length) :][:length]


def _pixels(elements: Iterable[Load]) -> Iterator[list[Load]]:
    """Groups accesses whose stride is less than a piece, and that together leave no gaps."""
    for ramp, run in _neighbours(elements):
        if 1 < ramp.stride < piece_length(run[0].type.bytes):
            starts = range(0, len(run) - ramp.stride + 1, ramp.stride)
            yield from (run[first : first + ramp.stride] for first in starts)


def _interleaved(channels: Sequence[Load], values: Sequence[Expr]) -> Iterator[Store]:
    """Yields the contiguous stores that write `values` to the strided `channels`."""
    (ramp,), count = channels[0].indices, len(channels)
    assert isinstance(ramp, Ramp)
    lanes = ramp.lanes
    for start in range(0, count * lanes, lanes):
        sources = [divmod(start + lane, count) for lane in range(lanes)]  # (pixel, channel)
        vector, kept = values[0], [pixel for pixel, _ in sources]
        for channel, value in enumerate(values[1:], 1):
            pairs = zip(sources, kept, strict=True)
            picks = tuple(lanes + pixel if own == channel else old for (pixel, own), old in pairs)
            vector, kept = Shuffle(vector, value, picks), list(range(lanes))
        first = (Linear.of(ramp.base) + start).expr()
        yield Store(channels[0].source, (Ramp(first, 1, lanes),), vector)


def _pieces(tile: Sequence[Load]) -> list[Load]:
    """Returns one contiguous access for each lane, which covers that lane's elements in `tile`."""
    (ramp,) = tile[0].indices
    assert isinstance(ramp, Ramp)
    starts = (Linear.of(ramp.base) + lane * ramp.stride for lane in range(ramp.lanes))
    return [Load(tile[0].source, (Ramp(start.expr(), 1, len(tile)),)) for start in starts]


def _joined(pieces: Sequence[Expr]) -> Expr:
    while len(pieces) > 1:
        picks = tuple(range(2 * pieces[0].type.lanes))
        pieces = [Shuffle(a, b, picks) for a, b in zip(pieces[::2], pieces[1::2], strict=True)]
    return pieces[0]


def _transposed(rows: Sequence[Expr]) -> Sequence[Expr]:
    """Transposes each square block of lanes, by interleaving rows n and n + half, repeatedly."""
    length, lanes, half = len(rows), rows[0].type.lanes, len(rows) // 2
    low = tuple(x - x % length + x % length // 2 + x % 2 * lanes for x in range(lanes))
    high = tuple(pick + half for pick in low)
    for _ in range(length.bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [Shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return rows
