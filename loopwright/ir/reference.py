"""Evaluates a tensor program with NumPy, as the reference to check compiled kernels against.

For accuracy, sums are taken in float64, or else pairwise.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from loopwright.ir.dag import postorder
from loopwright.ir.evaluate import Array, meaning
from loopwright.ir.expr import Apply, Combiner, Const, Expr, Load, Op, Reduce, Source, Var, as_int
from loopwright.ir.functions import FUNCTIONS
from loopwright.ir.prefix import is_prefix_scan, step_parts
from loopwright.ir.tensor import Compute, Constant, Extern, Loops, Operation, Scan, Scatter

_CHUNK = 1 << 20  # terms evaluated at once; 4 times fewer of an elementwise stage, to stay in cache
_MANY_STEPS = 4096  # of a scan, past which a call into NumPy for each takes too long
_MAX_FACTOR = 1 << 25  # elements in one operand of einsum

_Values = Mapping[Expr, Array]


class Reference:
    """Evaluates operations one at a time. `given` maps inputs to arrays and scalars to numbers."""

    def __init__(self, given: Mapping[Any, Any]) -> None:
        values = {key: np.asarray(value, key.type.numpy) for key, value in given.items()}
        self._scalars: _Values = {x: v for x, v in values.items() if isinstance(x, Var)}
        self.arrays: dict[Source, Array] = {
            x: v for x, v in values.items() if isinstance(x, Source)
        }

    def shape(self, source: Source) -> tuple[int, ...]:
        return self._lengths(source.extents)

    def run(self, op: Operation) -> None:
        """Evaluates `op`, and adds its outputs to `arrays`. A scan evaluates its own body."""
        if isinstance(op, Constant):
            self.arrays[op.output(0)] = op.array
        elif isinstance(op, Compute):
            self.arrays.update(zip(op.outputs, self._whole(op), strict=True))
        elif isinstance(op, Scatter):
            self._scatter(op)
        elif isinstance(op, Scan):
            self._scan(op)
        elif isinstance(op, Extern):
            given = [*(self.arrays[x] for x in op.inputs), *self.evaluate(op.arguments, {})]
            (output,) = op.outputs
            self.arrays[output] = op.call.routine.evaluate(self.shape(output), None, given)

    def _lengths(self, extents: Sequence[Expr]) -> tuple[int, ...]:
        return tuple(max(int(n), 0) for n in self.evaluate(extents, {}))

    def _whole(self, op: Loops) -> list[Array]:
        shape = self._lengths([axis.extent for axis in op.axis])
        results = self._by_einsum(op, shape) or self._over(op, list(map(range, shape)))
        return [result.reshape(shape) for result in results]

    def _over(self, op: Loops, box: Sequence[range]) -> list[Array]:
        """Evaluates each output of `op` over a box. Each axis is a line, and NumPy broadcasts."""
        shape = tuple(map(len, box))
        results = [np.empty(shape, value.type.numpy) for value in op.body]
        for part in _chunks(shape, _CHUNK // max(self.terms(op), 4)):
            lines = (np.arange(x[own].start, x[own].stop) for x, own in zip(box, part, strict=True))
            point: _Values = dict(zip(op.axis, np.ix_(*lines), strict=True))
            for result, value in zip(results, self.evaluate(op.body, point), strict=True):
                result[part] = value
        return results

    def _scatter(self, op: Scatter) -> None:
        """Evaluates a scatter in rounds. Round n applies the nth update of every element."""
        (result,), (values, *indices) = self._whole(op.starts[0]), self._whole(op)
        flat, values = result.reshape(-1), values.reshape(-1)
        places = np.zeros(values.shape, np.int64)
        for index, extent in zip(indices, result.shape, strict=True):
            places = places * extent + np.clip(index.reshape(-1), 0, extent - 1)
        order = np.argsort(places, kind="stable")
        turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
        by_turn = order[np.argsort(turns, kind="stable")]
        for now in np.split(by_turn, np.cumsum(np.bincount(turns))) if flat.size else ():
            operands: _Values = {op.old: flat[places[now]], op.new: values[now]}
            (flat[places[now]],) = self.evaluate([op.combined], operands)
        self.arrays[op.output(0)] = flat.reshape(result.shape)

    def _scan(self, op: Scan) -> None:
        for tensor in (*op.states, *(x for inner in op.body_ops for x in inner.outputs)):
            self.arrays[tensor] = np.zeros(self.shape(tensor), tensor.type.numpy)
        first, count = self._lengths([op.scan_axis.begin, op.scan_axis.extent])
        for state, start in zip(op.states, op.starts, strict=True):
            self.arrays[state][:first] = self._whole(start)[0][: len(self.arrays[state])]
        if count > _MANY_STEPS and first and is_prefix_scan(op):
            self._accumulate(op, first)
            count = 0
        for time in range(first, first + count):
            for inner in op.body_ops:
                assert isinstance(inner, Compute)
                row = self.arrays[inner.output(0)].shape[1:]
                values = self._over(inner, [range(time, time + 1), *map(range, row)])
                for tensor, value in zip(inner.outputs, values, strict=True):
                    self.arrays[tensor][time] = value[0]
            for state, update in zip(op.states, op.updates, strict=True):
                self.arrays[state][time] = self.arrays[update][time]
        self.arrays.update(zip(op.outputs, (self.arrays[x] for x in op.states), strict=True))

    def _accumulate(self, op: Scan, first: int) -> None:
        """Evaluates the steps of a running sum or its like in one call, and still in order."""
        (state,), update = op.states, op.updates[0].op
        assert isinstance(update, Compute)
        rows, parts = self.arrays[state], step_parts(update.body[0], state, update.axis[0])
        assert parts
        box = [range(first, len(rows)), *map(range, rows.shape[1:])]
        (rows[first:],) = self._over(replace(update, body=parts[1:]), box)
        ufunc: Any = FUNCTIONS[parts[0]].evaluate
        with np.errstate(all="ignore"):
            rows[first - 1 :] = ufunc.accumulate(rows[first - 1 :], dtype=rows.dtype)

    def terms(self, op: Loops) -> int:
        """Estimates the number of terms that are reduced for each element of `op`."""
        extents = op.reduction.extents if op.reduction is not None else ()
        return math.prod(max(as_int(extent) or 64, 1) for extent in extents)

    def is_quick(self, op: Compute) -> bool:
        """Whether `run` can use `np.einsum` for `op`, which is much faster than term by term."""
        return self._factors(op, self.shape(op.output(0))) is not None

    def at(self, op: Loops, positions: Array) -> list[Array]:
        """Evaluates each output of `op` at these flat, row-major positions."""
        shape = self._lengths([axis.extent for axis in op.axis])
        results = [np.empty(len(positions), value.type.numpy) for value in op.body]
        step = max(_CHUNK // self.terms(op), 1)
        for start in range(0, len(positions), step):
            chunk = positions[start : start + step]
            indices = np.unravel_index(chunk, shape) if shape else ()
            point: dict[Expr, Array] = dict(zip(op.axis, indices, strict=True))
            for result, value in zip(results, self.evaluate(op.body, point), strict=True):
                result[start : start + step] = value
        return results

    def evaluate(self, roots: Sequence[Expr], known: _Values) -> list[Array]:
        """Evaluates expressions, given the values of their free axes."""
        values = {**self._scalars, **known}
        totals: dict[tuple[Expr, ...], list[Array]] = {}

        def needs(node: Expr) -> tuple[Expr, ...]:
            return () if node in values or isinstance(node, Reduce) else node.operands

        for node in postorder(roots, needs):
            if node in values:
                continue
            if isinstance(node, Reduce):
                if node.operands not in totals:
                    totals[node.operands] = self._reduce(node, known)
                values[node] = totals[node.operands][node.index]
            elif isinstance(node, Load):
                values[node] = self._load(node, [values[index] for index in node.indices])
            else:
                with np.errstate(all="ignore"):
                    value = meaning(node)(*(values[x] for x in node.operands))
                    values[node] = np.asarray(value, node.type.numpy)
        return [values[root] for root in roots]

    def _load(self, load: Load, indices: list[Array]) -> Array:
        """Reads elements. It clips indices, as both branches of a select are evaluated here."""
        array = self.arrays[load.source]
        if not array.size:
            return np.zeros((), array.dtype)
        inside = tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape, strict=True))
        return _gathered(array, inside)

    def _reduce(self, node: Reduce, known: _Values) -> list[Array]:
        """Evaluates a reduction. Each axis becomes a new dimension, padded with the identity."""
        point, counted = dict(known), np.asarray(True)
        lengths: list[int] = []
        rank = max((x.ndim for x in known.values()), default=0)
        for axis, begin, extent in node.ranges:
            first, count = self.evaluate([begin, extent], point)
            lengths.insert(0, int(np.max(np.where(counted, count, 0), initial=0)))
            steps = np.arange(lengths[0]).reshape(-1, *[1] * (len(lengths) - 1 + rank))
            point[axis], counted = first + steps, counted & (steps < count)
        terms = self.evaluate(node.values, point)
        full = np.broadcast_shapes((*lengths, *[1] * rank), *(x.shape for x in (counted, *terms)))
        shape = full[len(lengths) :]
        padded = zip(terms, self.evaluate(node.combiner.identity, {}), strict=True)
        rows = [x if counted.all() else np.where(counted, x, zero) for x, zero in padded]
        rows = [np.broadcast_to(x, full).reshape(*lengths, math.prod(shape)) for x in rows]
        if node.combiner.is_float_product:  # in order, and so with the first axis outermost
            rows = [x.transpose(*reversed(range(len(lengths))), -1) for x in rows]
        rows = [x.reshape(math.prod(lengths), math.prod(shape)) for x in rows]
        return [x.reshape(shape) for x in self._fold(node.combiner, rows)]

    def _fold(self, combiner: Combiner, rows: list[Array]) -> list[Array]:
        """Combines the rows in pairs until one is left. A plain product of floats goes in order."""
        identity = self.evaluate(combiner.identity, {})
        is_plain = set(combiner.results[0].operands) == {*combiner.left, *combiner.right}
        if is_plain and combiner.is_float_product:
            with np.errstate(all="ignore"):
                return [np.multiply.reduce(rows[0], dtype=rows[0].dtype, initial=identity[0])]
        while (count := len(rows[0])) != 1:
            if count % 2 or not count:
                fill = (
                    np.full((1, x.shape[1]), zero) for x, zero in zip(rows, identity, strict=True)
                )
                rows = [np.concatenate(pair) for pair in zip(rows, fill, strict=True)]
                continue
            halves = [*(x[::2] for x in rows), *(x[1::2] for x in rows)]
            operands = dict(zip((*combiner.left, *combiner.right), halves, strict=True))
            combined = self.evaluate(combiner.results, operands)  # type: ignore[arg-type]
            rows = [np.broadcast_to(x, halves[0].shape) for x in combined]
        return [x[0] for x in rows]

    def _factors(self, op: Loops, shape: tuple[int, ...]) -> list[Expr] | None:
        """Returns the factors of the term, if `op` is a float sum of products over fixed ranges."""
        node = op.reduction
        if node is None or len(node.values) > 1 or not node.type.is_float:
            return None
        axes, ends = {*op.axis, *node.axes}, (*node.begins, *node.extents)
        if not node.combiner.is_sum or any(x.reads or x.variables & axes for x in ends):
            return None
        factors = list(node.values)
        while len(factors) < 8 and any(products := list(map(_is_product, factors))):
            factors += factors.pop(products.index(True)).operands
        counts = self._lengths(node.extents)
        lengths = dict(zip((*op.axis, *node.axes), (*shape, *counts), strict=True))
        sizes = (math.prod(n for x, n in lengths.items() if x in f.variables) for f in factors)
        return factors if max(sizes) <= _MAX_FACTOR and len(axes) < 32 else None

    def _by_einsum(self, op: Loops, shape: tuple[int, ...]) -> list[Array] | None:
        if (factors := self._factors(op, shape)) is None:
            return None
        node = op.reduction
        assert node is not None
        ranges = zip(self.evaluate(node.begins, {}), self.evaluate(node.extents, {}), strict=True)
        lines = [*map(np.arange, shape), *(first + np.arange(int(n)) for first, n in ranges)]
        axes = (*op.axis, *node.axes)
        grid: _Values = dict(zip(axes, np.ix_(*lines), strict=True))
        operands: list[Any] = []
        for factor, value in zip(factors, self.evaluate(factors, grid), strict=True):
            used = [n for n, axis in enumerate(axes) if axis in factor.variables]
            full = [len(line) if n in used else 1 for n, line in enumerate(lines)]
            wide = np.broadcast_to(value, full).astype(np.float64)
            operands += [wide.reshape([full[n] for n in used]), used]
        for n in set(range(len(axes))).difference(*operands[1::2]):
            operands += [np.ones(len(lines[n])), [n]]
        with np.errstate(all="ignore"):
            total = np.einsum(*operands, list(range(len(shape))), optimize=True)
            total = np.asarray(total).astype(node.type.numpy)
        point = {**grid, node: np.reshape(total, (*shape, *[1] * len(node.axes)))}
        full_shape = point[node].shape
        return [np.broadcast_to(x, full_shape).copy() for x in self.evaluate(op.body, point)]


def folded(expr: Expr) -> Expr:
    """Returns the value of an expression of constants alone, and any other expression as it is."""
    if expr.reads or expr.variables:
        return expr
    return Const(expr.type, Reference({}).evaluate([expr], {})[0].item())


def _chunks(shape: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Cuts an array into boxes of at most about `most` elements, with whole rows if they fit."""
    steps = [max(most // max(math.prod(shape[d + 1 :]), 1), 1) for d in range(len(shape))]
    cuts = (
        [slice(n, n + x) for n in range(0, size, x)] for size, x in zip(shape, steps, strict=True)
    )
    return itertools.product(*cuts)


def _gathered(array: Array, indices: Sequence[Array]) -> Array:
    """Returns `array[indices]`. If each index has a dimension of its own, it copies whole rows."""
    shape = np.broadcast_shapes(*(i.shape for i in indices))
    places = [[d - i.ndim for d, n in enumerate(i.shape) if n != 1] for i in indices]
    used = list(itertools.chain(*places))
    if len(set(used)) < len(used) or any(len(own) > 1 for own in places) or 0 in shape:
        return np.asarray(array[tuple(indices)])
    # The box around the indices is a view, and only an index that is not a range makes a copy.
    lines = [np.ravel(i) for i in indices]
    array = np.asarray(array[tuple(slice(x.min(), x.max() + 1) for x in lines)])
    for d in sorted(range(len(lines)), key=lambda d: len(lines[d]) / array.shape[d]):
        if (np.diff(lines[d]) != 1).any():
            array = array.take(lines[d] - lines[d].min(), d)
    return array.transpose(np.argsort([sum(own) for own in places])).reshape(shape)


def _is_product(node: Expr) -> bool:
    return isinstance(node, Apply) and node.op is Op.MUL
