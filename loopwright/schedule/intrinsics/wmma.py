"""The matrix products of a GPU's tensor cores, which a warp or a group of four runs together."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from loopwright import dtypes
from loopwright.dtypes import FLOAT32, INT32, DType
from loopwright.errors import ScheduleError
from loopwright.ir.expr import Axis, Combiner, Expr, Load
from loopwright.ir.linear import Linear
from loopwright.schedule.intrinsics.dots import axes, sum_of, tile
from loopwright.schedule.intrinsics.intrinsic import Intrinsic
from loopwright.schedule.intrinsics.matching import matches
from loopwright.target.gpus import WARP, Gpu

STEP_BYTES = 32  # of each row of an operand, in one instruction
_HALVES, _BYTES = ("float16", "bfloat16"), ("int8", "uint8")
_MOST_SUMS, _MOST_DEPTH = 256, 512  # a thread has no more registers
_NAME = re.compile(r"(wmma|wgmma)_([a-z0-9]+)(?:_([a-z0-9]+))?_(\d{1,4})x(\d{1,4})x(\d{1,4})")


def wmma(dtype: object = "float16", shape: Sequence[int] = (16, 16, 16)) -> Intrinsic:
    """Returns a warp's matrix product on the tensor cores, for `tensorize`.

    It sums "float16" or "bfloat16" in float32. It sums "int8", "uint8" or a pair of those in int32.
    "tf32" takes float32 operands, and rounds them to 11 bits. "float32" keeps every bit, so it runs
    as ordinary multiply-adds, with the sums where the tensor cores would have them.

    `shape` is (rows, columns, depth). Rows are 8 or a multiple of 16, columns a multiple of 8, and
    the depth a multiple of 32 bytes. A larger shape loads its operands less often.
    """
    return _checked(False, dtype, shape).intrinsic


def wgmma(dtype: object = "float16", shape: Sequence[int] = (64, 128, 64)) -> Intrinsic:
    """Returns sm_90's product of halves by a group of four warps, which is faster than `wmma`.

    Rows are a multiple of 64, and columns and depth multiples of 16. The operand with the columns
    must be a swizzled stage in shared memory.
    """
    return _checked(True, dtype, shape).intrinsic


class MatrixProduct(NamedTuple):
    """What `wmma` or `wgmma` was asked for. It prints as that call."""

    is_by_group: bool
    kinds: tuple[str, str]  # of the two operands: a type's name, or "tf32"
    rows: int
    columns: int
    depth: int

    @staticmethod
    def named(name: str) -> MatrixProduct | None:
        """Returns the product whose intrinsic has this name, or None."""
        if not (found := _NAME.fullmatch(name)):
            return None
        kinds = found[2], found[3] or found[2]
        product = MatrixProduct(found[1] == "wgmma", kinds, *map(int, found.groups()[3:]))
        return product if product.exists else None

    @property
    def types(self) -> list[DType]:
        return [FLOAT32 if kind == "tf32" else dtypes.parse(kind) for kind in self.kinds]

    @property
    def uses_tensor_cores(self) -> bool:
        return self.kinds[0] != "float32"

    @property
    def threads(self) -> int:
        return WARP * (4 if self.is_by_group else 1)

    @property
    def step(self) -> int:
        """The depth of one instruction."""
        return STEP_BYTES // self.types[0].bytes

    @property
    def exists(self) -> bool:
        (left, right), rows, columns = self.kinds, self.rows, self.columns
        if self.is_by_group:
            is_known = left == right in _HALVES
            is_whole = rows % 64 == columns % 16 == 0 and columns <= 256
        else:
            is_known = left == right in (*_HALVES, "tf32", "float32") or {left, right} <= set(
                _BYTES
            )
            is_whole = (rows == 8 or rows % 16 == 0) and columns % 8 == 0
        fits = 0 < rows * columns <= _MOST_SUMS * self.threads and 0 < self.depth <= _MOST_DEPTH
        return is_known and is_whole and fits and rows > 0 and self.depth % self.step == 0

    def runs_on(self, gpu: Gpu) -> bool:
        return gpu.has_warpgroups if self.is_by_group else gpu.arch >= self.oldest_arch

    @property
    def oldest_arch(self) -> int:
        return 90 if self.is_by_group else 75 if self.kinds[0] in ("float16", "float32") else 80

    @property
    def intrinsic(self) -> Intrinsic:
        return _intrinsic(self)

    @property
    def function(self) -> str:
        return "wgmma" if self.is_by_group else "wmma"

    def __str__(self) -> str:
        kinds = self.kinds if len(set(self.kinds)) > 1 else self.kinds[0]
        return f"{self.function}({kinds!r}, {self[2:]})".replace("'", '"')


def _checked(is_by_group: bool, dtype: object, shape: Sequence[int]) -> MatrixProduct:
    given = dtype if isinstance(dtype, tuple | list) and len(dtype) == 2 else (dtype, dtype)
    left, right = (x if isinstance(x, str) and x == "tf32" else dtypes.parse(x).name for x in given)
    sizes = "x".join(map(str, shape)) if isinstance(shape, list | tuple) else ""
    function = "wgmma" if is_by_group else "wmma"
    if product := MatrixProduct.named(f"{function}_{left}_{right}_{sizes}"):
        return product
    kinds = "float16 or bfloat16" if is_by_group else "float16, bfloat16, (u)int8, tf32 or float32"
    steps = "64, 16 and 16" if is_by_group else "16, 8 and 32 bytes"
    raise ScheduleError(
        f"there is no {function.upper()} of {dtype} with shape {shape!r}. It takes {kinds}.\n"
        f"  Its rows, columns and depth are multiples of {steps}, and a thread holds at most "
        f"{_MOST_SUMS} sums."
    )


@cache
def _intrinsic(product: MatrixProduct) -> Intrinsic:
    i, j, k = axes({"i": product.rows, "j": product.columns}, {"k": product.depth})
    left, right = product.types
    A, B, wide = tile("A", left, i, k), tile("B", right, k, j), FLOAT32 if left.is_float else INT32
    C = sum_of(A[i, k].astype(wide) * B[k, j].astype(wide), [i, j, k], "C")
    parts = product.function, *dict.fromkeys(product.kinds), "x".join(map(str, product[2:]))
    return Intrinsic("_".join(parts), (A, B), C, None)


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
