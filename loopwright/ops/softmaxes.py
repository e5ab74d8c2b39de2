"""Softmax, and the operators that are built around one."""

from __future__ import annotations

import math

from loopwright import te
from loopwright.dtypes import BOOL, DType
from loopwright.errors import LoopwrightError
from loopwright.ir import Expr, Tensor, arith
from loopwright.ir.expr import Operand
from loopwright.ops._arguments import Axes, checked, require_rank, some_axes
from loopwright.ops._extents import Index, Shape, at, broadcast, require_broadcasts
from loopwright.ops._precision import common, floating, working
from loopwright.ops._stages import Element, Rows, reader, stage
from loopwright.ops.products import matmul, require_inner


@checked
def softmax(x: Tensor, axis: Axes = -1, *, name: str = "softmax") -> Tensor:
    """`exp(x) / sum(exp(x))` along `axis`, without overflow on the way."""
    rows, dtype = Rows(x.shape, some_axes(axis, x.ndim)), floating(x.type)
    powers, total = _exponentials(_shifted(x, rows, name), rows, name)
    scale = stage(total.shape, lambda row: 1 / total(*row), f"{name}.reciprocal")
    return stage(x.shape, lambda i: (powers(*i) * scale(*rows.of(i))).astype(dtype), name)


@checked
def log_softmax(x: Tensor, axis: Axes = -1, *, name: str = "log_softmax") -> Tensor:
    """`x - log(sum(exp(x)))` along `axis`, without overflow on the way."""
    rows, dtype = Rows(x.shape, some_axes(axis, x.ndim)), floating(x.type)
    shifted = _shifted(x, rows, name)
    total = rows.reduce(te.sum, lambda i: te.exp(shifted(i)), f"{name}.sum")
    log = stage(total.shape, lambda row: te.log(total(*row)), f"{name}.log")
    return stage(x.shape, lambda i: (shifted(i) - log(*rows.of(i))).astype(dtype), name)


@checked
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: Operand | None = None,
    *,
    name: str = "attention",
) -> Tensor:
    """`softmax(q @ k.T * scale + mask) @ v`. Leading dimensions broadcast.

    `scale` defaults to 1 / sqrt(depth). A bool `mask` is true where a query may see a key, and if
    `causal`, query i sees only the keys up to i. A key that is hidden so may hold anything, even
    NaN. A query that sees none gives zeros.
    """
    require_rank(q, 2, "(..., queries, depth)")
    require_rank(k, 2, "(..., keys, depth)")
    require_rank(v, 2, "(..., keys, width)")
    require_inner(q, -1, k, -1)
    require_inner(k, -2, v, -2)
    broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    dtype = floating(common(q, k, v))
    if mask is not None:
        if not (mask.type is BOOL or mask.type.is_float):
            raise LoopwrightError(f"mask must be bool or float, but {mask.name} is {mask.dtype}.")
        require_broadcasts(mask, _score_shape(q, k))
    seen, added = (mask, None) if mask is not None and mask.type is BOOL else (None, mask)

    scores = _scores(q, k, added, scale, working(dtype), f"{name}.scores")
    scores = _masked(scores, seen, causal, f"{name}.masked")
    rows = Rows(scores.shape, [scores.ndim - 1])
    shifted = _shifted(scores, rows, name, masked=mask is not None)
    powers, total = _exponentials(shifted, rows, name)
    mixed = matmul(powers, v, name=f"{name}.product")

    def reciprocal(row: Index) -> Expr:
        return te.if_then_else(total(*row) == 0, 0, 1 / total(*row))

    factor = stage(total.shape, reciprocal, f"{name}.reciprocal")
    return stage(mixed.shape, lambda i: (mixed(*i) * at(factor, i[:-1])).astype(dtype), name)


def _score_shape(q: Tensor, k: Tensor) -> Shape:
    return (*broadcast(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-2])


def _scores(
    q: Tensor, k: Tensor, added: Tensor | None, scale: Operand | None, wide: DType, name: str
) -> Tensor:
    depth = q.shape[-1]
    if scale is None:
        scale = max(depth, 1) ** -0.5 if isinstance(depth, int) else te.rsqrt(depth.astype(wide))
    factor, d = arith.convert(scale, wide).astype(wide), te.reduce_axis((0, depth), "d")

    def element(index: Index) -> Expr:
        *batch, i, j = index
        term = at(q, (*batch, i, d)).astype(wide) * at(k, (*batch, j, d)).astype(wide)
        score: Expr = te.sum(term, axis=d) * factor
        return score if added is None else score + at(added, index).astype(wide)

    return stage(_score_shape(q, k), element, name)


def _masked(scores: Tensor, mask: Tensor | None, causal: bool, name: str) -> Tensor:
    """A score is hidden by a select, since NaN - inf is NaN.

    It has a stage of its own: around the sum, it would put a condition on each term.
    """

    def element(index: Index) -> Expr:
        tests = [index[-1] <= index[-2]] if causal else []
        tests += [] if mask is None else [at(mask, index)]
        return te.if_then_else(te.all(*tests), scores(*index), -math.inf)

    return stage(scores.shape, element, name) if causal or mask is not None else scores


def _shifted(x: Tensor, rows: Rows, name: str, masked: bool = False) -> Element:
    """`x` less the maximum of its row. If `masked`, a row of -inf stays so, and is not NaN."""
    value = reader(x, working(floating(x.type)))

    def finite(peak: Expr) -> Expr:
        return arith.maximum(peak, te.min_value(peak.type)) if masked else peak

    peak = rows.reduce(te.max, value, f"{name}.max", finite)
    return lambda index: value(index) - peak(*rows.of(index))


def _exponentials(value: Element, rows: Rows, name: str) -> tuple[Tensor, Tensor]:
    """The exp of each element, and the sum of those in each row."""
    powers = stage(rows.shape, lambda index: te.exp(value(index)), f"{name}.exp")
    return powers, rows.reduce(te.sum, lambda index: powers(*index), f"{name}.sum")
