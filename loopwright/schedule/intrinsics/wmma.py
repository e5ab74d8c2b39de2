"""The matrix products of a GPU's tensor cores, which the 32 threads of a warp run together."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from loopwright import dtypes
from loopwright.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from loopwright.errors import ScheduleError
from loopwright.ir.expr import Axis, Combiner, Expr, Load
from loopwright.ir.linear import Linear
from loopwright.schedule.intrinsics.dots import axes, sum_of, tile
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.intrinsics.matching import matches

_SHAPES = ((16, 16, 16), (32, 8, 16), (8, 32, 16))
_MIN_ARCH = {FLOAT16: 75, BFLOAT16: 80}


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


def all_products() -> list[Intrinsic]:
    return [_product(dtype, *shape) for dtype in _MIN_ARCH for shape in _SHAPES]


def oldest_arch(intrinsic: Intrinsic) -> int:
    return _MIN_ARCH[intrinsic.inputs[0].type]


@cache
def _product(dtype: DType, rows: int, columns: int, depth: int) -> Intrinsic:
    i, j, k = axes({"i": rows, "j": columns}, {"k": depth})
    A, B = tile("A", dtype, i, k), tile("B", dtype, k, j)
    C = sum_of(A[i, k].astype(FLOAT32) * B[k, j].astype(FLOAT32), [i, j, k], "C")
    return Intrinsic(f"wmma_{dtype}_{rows}x{columns}x{depth}", (A, B), C, None)


def matching_order(
    intrinsic: Intrinsic, loops: Sequence[Axis], combiner: Combiner, terms: Sequence[Expr]
) -> Sequence[int] | None:
    """Returns the position in `loops` of each of the intrinsic's axes, or None if they differ.

    A warp reads its operands from memory, so each must be a load with constant strides.
    """

    def is_strided(wanted: Load, given: Expr) -> bool:
        strides = (Linear.of(i).stride(x) for i in given.operands for x in wanted.variables)
        return (
            isinstance(given, Load) and wanted.variables <= given.variables and None not in strides
        )

    found = matches(intrinsic, loops, combiner, terms[0])
    return next((x.order for x in found if all(is_strided(*y) for y in x.operands.items())), None)
