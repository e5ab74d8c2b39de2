"""Selects the tensor cores' instructions for a section such as `acc[i, j] += A[i, k] * B[k, j]`.

With `wmma`, each step of the depth loads both operands into registers, and runs `mma.sync` on each
16 x 8 sums. With `wgmma`, one instruction takes 64 rows and all the columns, and reads swizzled
shared memory itself. Several left operands may share the right one, as in `acc += a * v + b * v`.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from loopwright import ir
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import ZERO, Expr, as_int, index
from loopwright.ir.linear import Linear
from loopwright.ir.stmt import Stmt, block
from loopwright.ir.visit import loads
from loopwright.passes.gpu.lanes import (
    Counter,
    Lanes,
    at,
    is_fragment,
    nest_in,
    shuffled,
    unrolled,
    vectorized,
)
from loopwright.passes.gpu.swizzling import CHUNK_BYTES, panel_bytes
from loopwright.passes.gpu.wide_accesses import known_factor
from loopwright.schedule.intrinsics.wmma import MatrixProduct
from loopwright.target.gpus import Gpu

_RUN = 4  # the float32 in one load
_DEEPEST_UNROLLED = 64


def is_group_product(stmt: Stmt) -> bool:
    return isinstance(stmt, ir.Instruction) and stmt.name.startswith("wgmma")


def product_instructions(section: ir.Section, lanes: Lanes, gpu: Gpu) -> Stmt:
    """Returns one thread's code for the section of an intrinsic."""
    product, (loops, store) = MatrixProduct.named(section.role), nest_in(section)
    if not (product and isinstance(store, ir.Store) and product[2:] == tuple(n for _, n in loops)):
        raise ScheduleError(f"these loops are no step of {section.role}:\n{section}")
    if not product.runs_on(gpu):
        later = " or later" * (not product.is_by_group)
        raise ScheduleError(
            f"{section.role} needs sm_{product.oldest_arch}{later}, not {gpu.name}."
        )
    rows, columns, depth = loops
    factors = [x for x in loads(store.value) if depth.var in x.variables]
    lefts = [_Operand(x, rows, depth) for x in factors if rows.var in x.variables]
    (right,) = (_Operand(x, columns, depth) for x in factors if columns.var in x.variables)
    selector = _Selector(product, lanes, ir.Load(store.target, store.indices))
    if not product.uses_tensor_cores:
        return selector.by_lane(lefts[0], right)
    return (selector.by_group if product.is_by_group else selector.by_warp)(lefts, right)


class _Operand(NamedTuple):
    """A matrix whose *lines* are the rows of the product, or else its columns."""

    element: ir.Load
    lines: Counter
    depth: Counter

    def at(self, line: Expr, step: Expr) -> ir.Load:
        return at(self.element, {self.lines.var: line, self.depth.var: step})

    @property
    def is_transposed(self) -> bool | None:
        """Whether it is stored as [depth, lines]. None if it is not aligned, in shared memory."""
        buffer, size = self.element.source, self.element.type.bytes
        if not (isinstance(buffer, ir.Buffer) and buffer.is_shared and buffer.extents[1:]):
            return None
        strides = [[Linear.of(i).stride(x.var) for i in self.element.indices] for x in self[1:]]
        slow, fast = ([0] * (len(buffer.extents) - 2) + last for last in ([1, 0], [0, 1]))
        starts = self.at(ZERO, ZERO).indices[-1], buffer.extents[-1]
        is_aligned = all(known_factor(x, {}) * size % CHUNK_BYTES == 0 for x in starts)
        if not is_aligned or self.element.indices[-1].reads or self.lines.extent % 16:
            return None
        return False if strides == [slow, fast] else (strides == [fast, slow] and size == 2) or None

    @property
    def description(self) -> tuple[int, int, int] | None:
        """What `wgmma` must know to read it in place: see `lw_descriptor`. None if it cannot."""
        buffer, is_transposed = self.element.source, self.is_transposed
        if is_transposed is None or not (isinstance(buffer, ir.Buffer) and buffer.is_swizzled):
            return None
        panel, rows = panel_bytes(buffer), as_int(buffer.extents[-2]) or 1
        # What one instruction reads of a row is either whole panels, or an aligned part of one.
        read = min(self.lines.extent if is_transposed else 16, panel // 2)
        row, column = (known_factor(i, {}) for i in self.at(ZERO, ZERO).indices[-2:])
        if row % 8 or rows % 8 or column % read or panel // 2 % read:
            return None
        return int(is_transposed), panel, panel * rows


class _Selector:
    def __init__(self, product: MatrixProduct, lanes: Lanes, sums: ir.Load) -> None:
        self._product, self._lanes, self._sums = product, lanes, sums
        self._step = Counter.to(product.depth // product.step, "step")
        self._band = Counter.to(ceil(product.rows / lanes.band), "band")
        self._loads: list[Stmt] = []  # fill the `_buffers` for one step
        self._buffers: list[ir.Buffer] = []

    def by_warp(self, lefts: Sequence[_Operand], right: _Operand) -> Stmt:
        matrix, name = (
            Counter.to(self._product.columns // 8, "matrix"),
            "_".join(self._product.kinds),
        )
        sums = self._lanes.first_register(self._sums, self._band.var, matrix.var)
        own = [self._left(x) for x in lefts]
        columns = ir.Load(self._loaded(right, False), (matrix.var // 2, matrix.var % 2 * 2, ZERO))
        steps = [
            unrolled([self._band, matrix], ir.Instruction(f"mma_{name}", (), (sums, x, columns)))
            for x in own
        ]
        return unrolled(
            [self._step], block([*self._loads, *steps], map(ir.Allocation, self._buffers))
        )

    def by_group(self, lefts: Sequence[_Operand], right: _Operand) -> Stmt:
        product, lanes, start = self._product, self._lanes, self._step.var * self._product.step
        described = [x.description for x in lefts]
        for operand in (right, *(x for x in lefts if not is_fragment(x.element))):
            if not operand.description:
                raise ScheduleError(
                    f"wgmma cannot reach the tile at `{operand.element}`.\n"
                    "  Copy it to shared memory with s.pack, in whole tiles, and swizzle the copy."
                )
        name, steps = f"wgmma_{product.kinds[0]}_{product.columns}", []
        sums = lanes.first_register(self._sums, self._band.var)
        for left, description in zip(lefts, described, strict=True):
            own = left.at(self._band.var * lanes.band, start) if description else self._left(left)
            options = (*(description or (0, 0, 0)), *(right.description or ()))
            steps.append(ir.Instruction(name, options, (sums, own, right.at(ZERO, start))))
        held = [(self._sums, product.rows * product.columns)]
        held += ((x.element, product.rows * product.depth // 2) for x in lefts if not x.description)
        pins = [
            ir.Instruction("pin", (words // product.threads,), (lanes.first_register(element),))
            for element, words in held
        ]
        body = unrolled([self._step, self._band], block(steps))
        begin, commit = (ir.Instruction(f"{verb}_products") for verb in ("begin", "commit"))
        return block([*pins, begin, body, commit, ir.Instruction("await_products", (0,)), pins[0]])

    def by_lane(self, left: _Operand, right: _Operand) -> Stmt:
        """Multiplies with no tensor cores. Each lane loads a few steps of its rows and columns."""
        lane, band, product = self._lanes.lane, self._band, self._product
        step, k = Counter.to(product.depth // _RUN, "step"), Counter.to(_RUN, "k")
        half, nth = Counter.to(min(product.rows // 8, 2), "half"), Counter.to(2, "nth")
        matrix, depth = Counter.to(product.columns // 8, "matrix"), step.var * _RUN + k.var

        def loaded(value: Expr, loops: Sequence[Counter], vector: Counter) -> ir.Load:
            extents = tuple(index(x.extent) for x in loops)
            buffer = ir.Buffer(f"{self._sums.source.name}.operand", value.type, extents)
            store = ir.Store(buffer, tuple(x.var for x in loops), value)
            self._loads.append(
                unrolled([x for x in loops if x is not vector], vectorized(vector, store))
            )
            self._buffers.append(buffer)
            return ir.Load(buffer, store.indices)

        a: Expr = left.at(band.var * 16 + half.var * 8 + lane // 4, depth)
        if is_fragment(left.element):
            own = self._lanes.register(left.element, band.var, half.var, depth // 8, k.var % 2)
            a = shuffled("__shfl_sync", own, lane // 4 * 4 + depth % 8 // 2)
        b = right.at(matrix.var * 8 + lane % 4 * 2 + nth.var, depth)
        is_by_lines = k.var in b.indices[-1].variables
        term = loaded(a, [band, half, k], k) * loaded(
            b, [matrix, nth, k], k if is_by_lines else nth
        )
        sums = self._lanes.register(self._sums, band.var, half.var, matrix.var, nth.var)
        update = unrolled(
            [k, band, half, matrix, nth], ir.Store(sums.source, sums.indices, sums + term)
        )
        body = block([*self._loads, update], map(ir.Allocation, self._buffers))
        if is_fragment(left.element) or product.depth <= _DEEPEST_UNROLLED:
            return unrolled([step], body)  # no variable can index a register
        return ir.For(step.var, index(step.extent), ir.LoopKind.SERIAL, body)

    def _left(self, operand: _Operand) -> ir.Load:
        """Returns the registers with this step's part of a band of a left operand."""
        if is_fragment(operand.element):
            return self._lanes.first_register(operand.element, self._band.var, self._step.var * 2)
        return ir.Load(self._loaded(operand, True), (self._band.var, ZERO, ZERO))

    def _loaded(self, operand: _Operand, is_left: bool) -> ir.Buffer:
        """Loads one step of an operand: four matrices of 8 lines by 16 bytes for each 16 lines."""
        element, lane = operand.element, self._lanes.lane
        part, each = Counter.to(ceil(operand.lines.extent / 16), "part"), 4 // element.type.bytes
        extents = tuple(map(index, (part.extent, 4, each)))
        buffer = ir.Buffer(f"{element.source.name}.fragment", element.type, extents)

        def corner(matrix: Expr) -> tuple[Expr, Expr]:
            half, side = (matrix % 2, matrix // 2)[:: 1 if is_left else -1]
            return part.var * 16 + half * 8, self._step.var * self._product.step + side * 4 * each

        first = ir.Load(buffer, (part.var, ZERO, ZERO))
        if (is_transposed := operand.is_transposed) is not None:
            line, step = corner(lane // 8)
            row = (line, step + lane % 8) if is_transposed else (line + lane % 8, step)
            load: Stmt = ir.Instruction(
                "load_matrices", (int(is_transposed),), (first, operand.at(*row))
            )
        else:
            matrix, nth = Counter.to(4, "matrix"), Counter.to(each, "nth")
            line, step = corner(matrix.var)
            value = operand.at(line + lane // 4, step + lane % 4 * each + nth.var)
            inside = arith.guarded([line < operand.lines.extent], value)
            store = ir.Store(buffer, (part.var, matrix.var, nth.var), inside)
            load = unrolled([matrix], vectorized(nth, store))
        rounding = [ir.Instruction("round_to_tf32", (4,), (first,))] * (each == 1)
        self._loads.append(unrolled([part], block([load, *rounding])))
        self._buffers.append(buffer)
        return buffer
