"""Lets Hopper's tensor memory accelerator (TMA) fetch the tiles of a pipeline.

One thread asks for a whole *box* of an array, which arrives swizzled, with zeros where it overhangs
the array. The other threads work out no address, and only wait until its bytes have been counted.
The host describes each array and its boxes in a *tensor map*.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from loopwright import ir
from loopwright.dtypes import INT64
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, Source, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import proves
from loopwright.ir.stmt import THREADS, Memory, Stmt, block, branch
from loopwright.ir.visit import is_check, nodes, sources_written
from loopwright.passes.gpu.launches import Launch
from loopwright.passes.gpu.swizzling import CHUNK_BYTES, panel_bytes
from loopwright.passes.gpu.wide_accesses import known_factor

RANK, _LONGEST_SIDE, _MOST_BYTES = 5, 256, 1 << 31
_T = TypeVar("_T")


class TensorMap(NamedTuple):
    """An array and the shape of its boxes, with `RANK` dimensions, from the last to the first."""

    source: Source
    box: tuple[int, ...]

    @staticmethod
    def of(stmt: Stmt) -> TensorMap | None:
        if isinstance(stmt, ir.Instruction) and stmt.name == "copy_box":
            return TensorMap(stmt.places[-1].source, stmt.options)
        return None

    @property
    def extents(self) -> list[int]:
        return _padded([as_int(n) or 0 for n in self.source.extents], 1)


class TileCopies(NamedTuple):
    """What one stage of a pipeline runs. Like a tile, `arrival` must exist once for each stage."""

    arrival: ir.Buffer
    prepare: Stmt
    start: Stmt

    def wait(self, uses: Expr) -> Stmt:
        """Waits for a stage that has been filled `uses` times before."""
        return ir.Instruction("await_arrival", (), (ir.Load(self.arrival, ()),), (uses % 2,))


def tile_copies(fetches: Sequence[ir.Section], launch: Launch) -> TileCopies | None:
    """Returns what replaces some plain copies, or None unless each copies a box of an array."""
    arrival = ir.Load(buffer := ir.Buffer("arrival", INT64, (), memory=Memory.SHARED), ())
    boxes = [_boxes(fetch, launch, arrival) for fetch in fetches]
    if not (boxes and all(boxes)):
        return None
    total = sum(_bytes(own[0].places[0].source) for own in boxes)
    start = [
        ir.Instruction("expect_bytes", (total,), (arrival,)),
        *(x for own in boxes for x in own),
    ]
    steps = ir.Instruction("prepare_arrival", (), (arrival,)), block(start)
    return TileCopies(buffer, *(branch(launch.thread.equal(0), x) for x in steps))


def _boxes(fetch: ir.Section, launch: Launch, arrival: ir.Load) -> list[ir.Instruction]:
    """Returns a copy for each panel of a tile. They may fill more of the tile than `fetch` does."""
    inside = list(ir.statements(fetch))
    (store,) = (x for x in inside if isinstance(x, ir.Store))
    tile, copied = store.target, arith.guarded_load(store.value)
    if not (copied and _suit(copied[1].source, tile, launch)):
        return []
    (condition, load), size = copied, tile.type.bytes
    varying = {x.var for x in inside if isinstance(x, ir.For)}
    varying.update(var for kind, var in launch.variables.items() if kind in THREADS)
    axes = [n for n, x in enumerate(load.indices) if x.variables & varying]
    if len(axes) != 2 or axes[1] != len(load.indices) - 1:
        return []
    corner = list(load.indices)
    for axis, position in zip(axes, store.indices[-2:], strict=True):
        corner[axis] = (Linear.of(corner[axis]) - Linear.of(position)).expr()
    if any(x.reads or x.variables & varying for x in corner) or any(map(is_check, nodes(load))):
        return []
    pads_only_outside = proves(Scope().assume(arith.in_bounds(load)), condition)
    if not pads_only_outside or known_factor(corner[-1], {}) * size % CHUNK_BYTES:
        return []
    rows, columns = (as_int(n) or 0 for n in tile.extents[-2:])
    box = [1] * len(corner)
    box[axes[0]], box[-1] = rows, panel_bytes(tile) // size

    def copy(column: int) -> ir.Instruction:
        first = ir.Load(tile, (*[ZERO] * (len(tile.extents) - 1), index(column)))
        array = ir.Load(load.source, (ZERO,) * len(corner))
        moved = zip((*corner[:-1], corner[-1] + column), load.source.extents, strict=True)
        # Coordinates have 32 bits, and a box that is further out is just as empty.
        near = [arith.minimum(arith.maximum(x, -_LONGEST_SIDE), n) for x, n in moved]
        options, values = tuple(_padded(box, 1)), tuple(_padded(near, ZERO))
        return ir.Instruction("copy_box", options, (first, arrival, array), values)

    return list(map(copy, range(0, columns, box[-1])))


def _suit(array: Source, tile: Source, launch: Launch) -> bool:
    """Whether the shapes are those that a tensor map can describe."""
    if not (isinstance(tile, ir.Buffer) and tile.is_swizzled):
        return False
    *others, rows, _ = (as_int(n) or 0 for n in tile.extents)
    if any(n != 1 for n in others) or rows % 8 or rows > _LONGEST_SIDE:
        return False
    if not (2 <= len(array.extents) <= RANK and 0 < _bytes(array) < _MOST_BYTES):
        return False
    is_aligned = (as_int(array.extents[-1]) or 1) * array.type.bytes % CHUNK_BYTES == 0
    return is_aligned and array not in sources_written(launch.body)


def _bytes(source: Source) -> int:
    return (as_int(arith.product(source.extents)) or 0) * source.type.bytes


def _padded(items: Sequence[_T], fill: _T) -> list[_T]:
    return [*reversed(items), *[fill] * (RANK - len(items))]
