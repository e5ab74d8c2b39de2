"""Sorting and top-k. `ranking` has the algorithms, and this file says what they compare.

They compare (key, position), where the key is an integer in the order of the element. No two of
those are equal, so any algorithm is stable. Only positions come out, and the values are gathered.
"""

from __future__ import annotations

from loopwright import te
from loopwright.dtypes import FLOAT32, INT32, INT64
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, arith
from loopwright.ops.definitions.arguments import described, integer, one_axis
from loopwright.ops.definitions.extents import extent, replaced, same, surely
from loopwright.ops.definitions.namespace import Extent, Namespace
from loopwright.ops.tensors.lazy import AnyTensor, Index, Lazy
from loopwright.ops.tensors.ranking import LONGEST, Entry, Rows, clamped, least


def top_k(
    xp: Namespace, x: AnyTensor, k: int, axis: int = -1, largest: bool = True
) -> tuple[Lazy, Lazy]:
    """The `k` greatest or least elements along `axis`, best first, and their int64 positions.

    NaN is greater than every number. Of equal elements, the one at the lowest position comes first.
    """
    along, count = one_axis(axis, x.ndim), integer(k, "k", 0)
    if surely(count > x.shape[along]):
        raise LoopwrightError(f"k is {k}, which is more than axis {axis} of {described(x)} has.")
    positions = xp.stage(first_positions(x, count, along, largest, xp.name), "positions")
    return _elements_at(x, positions, along), positions


def sort(xp: Namespace, x: AnyTensor, axis: int = -1, descending: bool = False) -> Lazy:
    """The elements in order along `axis`. NaN is greater than every number."""
    return _elements_at(x, argsort(xp, x, axis, descending), one_axis(axis, x.ndim))


def argsort(xp: Namespace, x: AnyTensor, axis: int = -1, descending: bool = False) -> Lazy:
    """The int64 positions that sort `x` along `axis`. Equal elements keep their order."""
    along = one_axis(axis, x.ndim)
    return first_positions(x, extent(x.shape[along]), along, descending, xp.name)


def first_positions(x: AnyTensor, count: Extent, along: int, descending: bool, name: str) -> Lazy:
    """Returns the positions of the first `count` elements that a stable sort would give."""
    shape, length = replaced(x.shape, along, count), extent(x.shape[along])
    if same(count, 0) or same(length, 1):
        return Lazy(shape, lambda _: te.const(0, INT64))
    is_packed = x.type.stored.bits < 64 and not surely(length >= LONGEST)  # into one int64

    def entry(row: Index, at: Expr) -> Entry:
        key = _key(x(*row[:along], at, *row[along:]))
        key, at = (~key if descending else key).astype(INT64), at.astype(INT64)
        return [(key << 32) | at] if is_packed else [key, at]

    def position(entry: Entry) -> Expr:
        return entry[0] & (2**32 - 1) if is_packed else entry[1]

    found = least(Rows(replaced(x.shape, along), length, entry), count, position, name)
    is_valid = arith.convert(isinstance(length, int) or (count <= length) & (length < LONGEST))

    def element(index: Index) -> Expr:
        row = replaced(index, along)
        failure = x(*row[:along], length, *row[along:])
        rank = position(found.entry(row, arith.convert(index[along])))
        return te.if_then_else(is_valid, rank, failure.astype(INT64))

    return Lazy(shape, element)


def _elements_at(x: AnyTensor, positions: Lazy, along: int) -> Lazy:
    def element(index: Index) -> Expr:
        return x(*replaced(index, along, clamped(positions(*index), x.shape[along])))

    return Lazy(positions.shape, element)


def _key(value: Expr) -> Expr:
    """Returns an int32 or int64 in the order of `value`. All NaNs get one key, as do 0 and -0."""
    dtype = INT64 if value.type.stored.bits == 64 else INT32
    if not value.type.is_float:
        is_shifted = value.type.kind == "uint" and value.type.bits == dtype.bits
        return value.astype(dtype) ^ te.min_value(dtype) if is_shifted else value.astype(dtype)
    wide = value.astype(FLOAT32) if value.type.is_half else value
    bits = te.reinterpret(dtype, wide)
    signed = te.if_then_else(bits < 0, te.min_value(dtype) - bits, bits)
    return te.if_then_else(te.isnan(wide), te.max_value(dtype), signed)
