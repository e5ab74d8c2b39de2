"""Tensor intrinsics, which do the work of a whole loop nest, and how a nest is matched to one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import permutations
from typing import NamedTuple

from loopwright import dtypes
from loopwright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from loopwright.errors import ScheduleError
from loopwright.ir import arith
from loopwright.ir.expr import Apply, Axis, Cast, Combiner, Expr, Load, Op, Reduce, Var, index
from loopwright.ir.linear import Linear
from loopwright.ir.tensor import Compute, Placeholder, reducing_axis, spatial_axis
from loopwright.ir.visit import combine, rewrite, substitute

_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
_MIN_ARCH = {FLOAT16: 75, BFLOAT16: 80}


class Intrinsic(NamedTuple):
    """An instruction that the 32 threads of a warp run together. It adds `definition` to a tile."""

    name: str
    definition: Compute
    oldest_arch: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.definition.axis, *self.definition.reduce_axis)


def wmma(dtype: object = "float16", shape: Sequence[int] = (16, 16, 16)) -> Intrinsic:
    """Returns the tensor cores' matrix product for `tensorize`. It sums halves in float32.

    `shape` is (rows, columns, depth): (16, 16, 16), (32, 8, 16) or (8, 32, 16).
    """
    element = dtypes.parse(dtype)
    is_known = isinstance(shape, list | tuple) and tuple(shape) in _SHAPES
    if element not in _MIN_ARCH or not is_known:
        raise ScheduleError(
            f"there is no WMMA of {element} with shape {shape!r}. It takes float16 or bfloat16, "
            f"and the shapes {', '.join(map(str, _SHAPES))}."
        )
    return _product(element, *map(int, shape))


def named(name: str) -> Intrinsic:
    """Returns the intrinsic that a trace or a `Section` refers to by `name`."""
    for intrinsic in (_product(dtype, *shape) for dtype in _MIN_ARCH for shape in _SHAPES):
        if intrinsic.name == name:
            return intrinsic
    raise ScheduleError(f"there is no intrinsic named {name!r}.")


@cache
def _product(dtype: DType, rows: int, columns: int, depth: int) -> Intrinsic:
    i, j = spatial_axis("i", index(rows)), spatial_axis("j", index(columns))
    k = reducing_axis("k", index(depth))
    A = Placeholder("A", dtype, (i.extent, k.extent)).output(0)
    B = Placeholder("B", dtype, (k.extent, j.extent)).output(0)
    x, y = Var(FLOAT32, "x"), Var(FLOAT32, "y")
    add = Combiner("sum", (x,), (y,), (x + y,), (arith.const(0, FLOAT32),))
    term = A[i, k].astype(FLOAT32) * B[k, j].astype(FLOAT32)
    total = Reduce.over(add, [k], [term])
    name = f"wmma_{dtype}_{rows}x{columns}x{depth}"
    return Intrinsic(name, Compute("C", (i, j), (total,)), _MIN_ARCH[dtype])


def matching_order(
    intrinsic: Intrinsic, loops: Sequence[Axis], combiner: Combiner, terms: Sequence[Expr]
) -> Sequence[int] | None:
    """Matches a reduction against an intrinsic. Returns the position in `loops` of each axis.

    Returns None if they compute different things. The `loops` are the variables of `terms`.
    Operands may have any layout with constant strides.
    """
    node = intrinsic.definition.reduction
    assert node is not None
    own = node.combiner
    has_its_types = [x.type for x in terms] == [x.type for x in node.values]
    if not has_its_types or set(combiner.identity) != set(own.identity):
        return None
    if not all(map(_is_alike, own.results, combine(combiner, own.left, own.right))):
        return None
    for order in permutations(range(len(loops))) if len(loops) == len(intrinsic.axes) else ():
        given = {axis: loops[n] for axis, n in zip(intrinsic.axes, order, strict=True)}
        if all(x.extent is y.extent and x.reduces == y.reduces for x, y in given.items()):
            pairs = zip(node.values, map(_contracted, terms), strict=True)
            if all(_is_alike(substitute(x, given), y, loops) for x, y in pairs):
                return order
    return None


def _contracted(term: Expr) -> Expr:
    """Rewrites `float32(a * b)` on halves to `float32(a) * float32(b)`, as a multiply-add may."""

    def widen(node: Expr) -> Expr:
        match node:
            case Cast(dtype, Apply(Op.MUL, (a, b))) if a.type.is_half and dtype is FLOAT32:
                return arith.cast(a, dtype) * arith.cast(b, dtype)
        return node

    return rewrite(term, widen)


def _is_alike(wanted: Expr, given: Expr, loops: Sequence[Axis] = ()) -> bool:
    """Whether two expressions match, up to commuted operands and the layouts of loads."""
    if type(wanted) is not type(given) or wanted.type is not given.type:
        return False
    if isinstance(wanted, Load):
        moving = [x for x in loops if x in given.variables]
        is_strided = all(Linear.of(i).stride(x) is not None for i in given.operands for x in moving)
        return is_strided and set(moving) == wanted.variables
    if not wanted.operands or getattr(wanted, "op", None) is not getattr(given, "op", None):
        return wanted is given
    commutes = isinstance(wanted, Apply) and wanted.op in (Op.ADD, Op.MUL)
    return any(
        all(_is_alike(x, y, loops) for x, y in zip(wanted.operands, order, strict=True))
        for order in (permutations(given.operands) if commutes else [given.operands])
    )
