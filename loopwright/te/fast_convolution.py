"""Defines `te.winograd`, which rewrites 3 x 3 convolutions to Winograd's algorithm.

A tile of m x m outputs needs (m + 2) ** 2 products for each channel, in place of 9 * m * m. The
inputs and the weights are transformed, multiplied point by point and summed over the channels, and
the sums are transformed back. The transforms are those of Lavin and Gray (2016).
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, NamedTuple, overload

import numpy as np

from loopwright.dtypes import FLOAT32, FLOAT64
from loopwright.errors import LoopwrightError
from loopwright.ir import Operation, Tensor, arith
from loopwright.ir.expr import (
    ZERO,
    Apply,
    Axis,
    Call,
    Expr,
    Load,
    Op,
    Reduce,
    Source,
    as_int,
    index,
)
from loopwright.ir.reference import Reference
from loopwright.ir.scope import Scope
from loopwright.ir.simplify import simplify
from loopwright.ir.tensor import Compute, Extern, Loops, Placeholder, Scan, operations, spatial_axis
from loopwright.ir.visit import loads, nodes, replace_nodes, substitute
from loopwright.te.tensors import constant

_MIN_CHANNELS = 8  # in and out; with fewer, the transforms cost more than they save

_Transform = Callable[..., Sequence[Expr]]


class _Algorithm(NamedTuple):
    """Winograd's three 1-D transforms. Their parentheses expose common subexpressions."""

    inputs: _Transform
    weights: _Transform
    outputs: _Transform


_ALGORITHMS = {
    2: _Algorithm(
        lambda a, b, c, d: (a - c, b + c, c - b, b - d),
        lambda a, b, c: (a, ((a + c) + b) / 2, ((a + c) - b) / 2, c),
        lambda a, b, c, d: (a + b + c, b - c - d),
    ),
    4: _Algorithm(
        lambda a, b, c, d, e, f: (
            4 * a + (e - 5 * c),
            (e - 4 * c) + (d - 4 * b),
            (e - 4 * c) - (d - 4 * b),
            (e - c) + 2 * (d - b),
            (e - c) - 2 * (d - b),
            4 * b + (f - 5 * d),
        ),
        lambda a, b, c: (
            a / 4,
            ((a + c) + b) / -6,
            ((a + c) - b) / -6,
            ((a + 4 * c) + 2 * b) / 24,
            ((a + 4 * c) - 2 * b) / 24,
            c,
        ),
        lambda a, b, c, d, e, f: (
            a + (b + c) + (d + e),
            (b - c) + 2 * (d - e),
            (b + c) + 4 * (d + e),
            (b - c) + 8 * (d - e) + f,
        ),
    ),
}
TILES = tuple(_ALGORITHMS)


@overload
def winograd(outputs: Tensor, tile: int = 4) -> Tensor: ...
@overload
def winograd(outputs: Sequence[Tensor], tile: int = 4) -> list[Tensor]: ...
def winograd(outputs: Tensor | Sequence[Tensor], tile: int = 4) -> Tensor | list[Tensor]:
    """Returns `outputs`, with each 3 x 3 convolution by constant weights in Winograd's form.

    `tile` is 2 or 4. This changes the rounding: in float32, by about 1e-6 of the largest output for
    a tile of 2, and 2e-5 for 4. An infinity can turn the rest of its tile to NaN. Schedule the new
    tensors. The old ones stay valid as keys of that schedule, and as arguments.
    """
    listed: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
    if tile not in TILES or not all(isinstance(x, Tensor) for x in listed):
        raise LoopwrightError("te.winograd takes tensors, and a tile of 2 or 4.")
    ops = operations(tensor.op for tensor in listed)
    if not applies(ops):
        raise LoopwrightError(
            "te.winograd found no float sum over a 3 x 3 window of stride 1, with constant weights "
            f"and at least {_MIN_CHANNELS} channels in and out."
        )
    new: dict[Source, Tensor] = {}
    for op in ops:
        rewritten = op
        if isinstance(op, Loops | Extern) and any(tensor in new for tensor in op.input_tensors):
            rewritten = op.reading(new)
        if convolution := _Convolution.match(rewritten):
            rewritten = convolution.transformed(tile)
        if rewritten is not op:
            new.update(zip(op.outputs, replace(rewritten, replaces=op).outputs, strict=True))
    results = [new.get(tensor, tensor) for tensor in listed]
    return results[0] if isinstance(outputs, Tensor) else results


def applies(ops: Sequence[Operation]) -> bool:
    """Whether `winograd` would find something to rewrite among `ops`."""
    return not any(isinstance(op, Scan) for op in ops) and any(map(_Convolution.match, ops))


@dataclass(frozen=True, eq=False)
class _Convolution:
    """A matched convolution: the sum of `image * weight`, with the image read at y + r, x + q."""

    op: Compute
    node: Reduce
    image: Expr
    weight: Expr
    pairs: Sequence[tuple[Axis, Axis]]  # (y, r) and (x, q)

    @staticmethod
    def match(op: Operation) -> _Convolution | None:
        node = op.reduction if isinstance(op, Compute) else None
        if node is None or node.type not in (FLOAT32, FLOAT64) or not node.combiner.is_sum:
            return None
        assert isinstance(op, Compute)
        (term,) = node.values
        is_box = all(as_int(x) is not None for x in (*node.begins, *node.extents))
        if not (is_box and isinstance(term, Apply) and term.op is Op.MUL):
            return None
        for image, weight in permutations(term.operands):
            windows = [r for r in node.axes if as_int(r.extent) == 3 and r in weight.variables]
            free = [y for y in op.axis if y in image.variables and y not in weight.variables]
            pairs = [(y, r) for y in free for r in windows if _slides(image, y, r)]
            if len(pairs) == 2 and len({*pairs[0], *pairs[1]}) == 4 and _is_constant(weight):
                found = _Convolution(op, node, image, weight, pairs)
                counts = (
                    arith.product(x.extent for x in xs) for xs in (found.depth, found.filters)
                )
                return found if min(as_int(n) or 0 for n in counts) >= _MIN_CHANNELS else None
        return None

    @property
    def depth(self) -> list[Axis]:
        return [x for x in self.node.axes if x not in {r for _, r in self.pairs}]

    @property
    def filters(self) -> list[Axis]:
        return [x for x in self.op.axis if x in self.weight.variables - self.image.variables]

    def transformed(self, tile: int) -> Compute:
        """Returns the operation in Winograd's form. Channels come last, so that it vectorizes."""
        algorithm, side = _ALGORITHMS[tile], tile + 2
        (y, r), (x, q) = self.pairs
        depth, filters = self.depth, self.filters
        batch = [axis for axis in self.op.axis if axis not in {y, x, *filters}]
        groups = [axis for axis in batch if axis in self.weight.variables]
        ty, tx = (spatial_axis(f"{v.name}.tile", arith.ceildiv(v.extent, tile)) for v in (y, x))
        py, px = (spatial_axis(v.name, t.extent * tile + 2) for v, t in ((y, ty), (x, tx)))
        a, b = (spatial_axis(name, index(side)) for name in "ab")
        i, j = (spatial_axis(name, index(tile)) for name in "ij")

        pixel = substitute(self.image, {y: py, r: r.begin, x: px, q: q.begin})
        pixel = arith.select((py < y.extent + 2) & (px < x.extent + 2), pixel, 0.0)
        image = self._stage("image", [*batch, py, px, *depth], pixel)

        def patch(m: int, n: int) -> Expr:
            return substitute(image, {py: ty * tile + m, px: tx * tile + n})

        value = _transform_2d(algorithm.inputs, side, a, b, patch)
        inputs = self._stage("inputs", [*batch, ty, tx, a, b, *depth], value)
        weights = self._weights(algorithm.weights, [*groups, a, b, *depth, *filters], len(groups))
        total = Reduce.over(self.node.combiner, depth, [inputs * weights])
        products = self._stage("products", [*batch, ty, tx, a, b, *filters], total)

        def product(m: int, n: int) -> Expr:
            return substitute(products, {a: index(m), b: index(n)})

        value = _transform_2d(algorithm.outputs, side, i, j, product)
        tiles = self._stage("tiles", [*batch, ty, i, tx, j, *filters], value)
        result = substitute(tiles, {ty: y // tile, i: y % tile, tx: x // tile, j: x % tile})
        return self.op.mapped(lambda value: replace_nodes(value, {self.node: result}))

    def _weights(self, transform: _Transform, axes: Sequence[Axis], position: int) -> Expr:
        """Returns a load of the weights, transformed now. The tile's axes start at `position`."""
        window = [r for _, r in self.pairs]
        others = [*axes[:position], *axes[position + 2 :]]
        plain = self._stage("weights", [*window, *others], self.weight)
        assert isinstance(plain, Load) and isinstance(plain.source, Tensor)
        reference = Reference({})
        for op in operations([plain.source.op]):
            reference.run(op)
        array = reference.arrays[plain.source].astype(np.float64)
        matrix = np.array(transform(*np.eye(3)))
        with np.errstate(all="ignore"):
            array = np.einsum("ar,bq,rq...->ab...", matrix, matrix, array, optimize=True)
            array = np.moveaxis(array, (0, 1), (position, position + 1))
            array = array.astype(self.node.type.numpy, order="C")
        return Load(constant(array, plain.source.name), tuple(axis - axis.begin for axis in axes))

    def _stage(self, role: str, axes: Sequence[Axis], value: Expr) -> Expr:
        """Makes `value` a stage over copies of `axes`, and returns the load that gives it."""
        own = tuple(spatial_axis(axis.name, axis.extent) for axis in axes)
        body = substitute(
            value, {axis: new + axis.begin for axis, new in zip(axes, own, strict=True)}
        )
        op = Compute(f"{self.op.name}.{role}", own, (simplify(body, Scope().over(own)),))
        return Load(op.output(0), tuple(axis - axis.begin for axis in axes))


def _transform_2d(
    transform: _Transform, side: int, row: Axis, column: Axis, element: Callable[[int, int], Expr]
) -> Expr:
    """Applies a 1-D `transform` along both axes of a tile, and returns element (row, column)."""
    down = [_case(row, transform(*(element(m, n) for m in range(side)))) for n in range(side)]
    return _case(column, transform(*down))


def _case(axis: Axis, values: Sequence[Expr]) -> Expr:
    result = values[-1]
    for n in reversed(range(len(values) - 1)):
        result = arith.select(axis.equal(n), values[n], result)
    return result


def _slides(image: Expr, y: Axis, r: Axis) -> bool:
    """Whether `image` depends on `y` and `r` only through `y + r`, as a sliding window does."""
    moved = substitute(image, {y: y + r, r: ZERO})
    return r in image.variables and simplify(moved, Scope()) is simplify(image, Scope())


def _is_constant(value: Expr) -> bool:
    ops = operations(x.source.op for x in loads(value) if isinstance(x.source, Tensor))
    has_scalars = any(not isinstance(var, Axis) for var in value.variables)
    # The rewrite evaluates the weights, also for a program from a log, which must run no code.
    parts = nodes(value, *(x for op in ops for x in op.expressions))
    if has_scalars or any(isinstance(x, Call) for x in parts):
        return False
    return not any(isinstance(op, Placeholder | Extern) or op.scalars for op in ops)
