"""Does arithmetic on float16 and bfloat16 in float32, and rounds each result, as NumPy does.

Afterwards a 16-bit float (a "half") is only moved or converted. If the CPU has no instruction for a
conversion, it is done with integer operations, as an exported library has no runtime to call.
"""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from loopwright.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, UINT16, DType
from loopwright.ir.arith import bitcast, cast, maximum, minimum, select
from loopwright.ir.expr import Apply, Cast, Const, Expr, Op
from loopwright.ir.stmt import Function
from loopwright.ir.visit import map_expressions, rewrite
from loopwright.target import Target


def legalize_fp16(function: Function, target: Target) -> Function:
    """Removes arithmetic on 16-bit floats, and every conversion that the target lacks."""
    native = (FLOAT16, BFLOAT16) if target.gpu else (FLOAT16,) * target.converts_float16

    def widen(node: Expr) -> Expr:
        match node:
            case Apply(op, operands) if operands[0].type.is_half and node.type.lanes == 1:
                wide = Apply(op, tuple(convert(x, FLOAT32, native) for x in operands))
                return convert(wide, node.type, native)
            case Cast(dtype, value) if (dtype.is_half or value.type.is_half) and dtype.lanes == 1:
                return convert(value, dtype, native)
        return node

    return replace(function, body=map_expressions(function.body, lambda e: rewrite(e, widen)))


def convert(value: Expr, dtype: DType, native: Container[DType]) -> Expr:
    """Converts `value` to `dtype`. `native` lists the 16-bit floats that the target converts."""
    if value.type is dtype:
        return value
    if value.type.is_half:
        value = _widen(value, native)
    if not dtype.is_half:
        return cast(value, dtype)
    if value.type is FLOAT64 or (dtype is BFLOAT16 and not value.type.is_float):
        value = _round_to_odd(cast(_fit_float64(value), FLOAT64))
    value = cast(value, FLOAT32)
    if dtype in native:
        return cast(value, dtype)
    return _to_bfloat16(value) if dtype is BFLOAT16 else _to_float16(value)


def _widen(half: Expr, native: Container[DType]) -> Expr:
    if isinstance(half, Const) or half.type in native:
        return cast(half, FLOAT32)
    bits = cast(bitcast(half, UINT16), INT32)
    if half.type is BFLOAT16:
        return bitcast(bits << 16, FLOAT32)
    size = bits & 0x7FFF
    rebiased = (size << 13) + select(size < 0x7C00, 112 << 23, 224 << 23)  # infinity stays so
    value = select(size < 0x400, cast(size, FLOAT32) * 2.0**-24, bitcast(rebiased, FLOAT32))
    return Apply(Op.COPYSIGN, (value, bitcast(bits << 16, FLOAT32)))


def _to_bfloat16(x: Expr) -> Expr:
    bits = bitcast(x, INT32)
    nearest = bits + ((bits >> 16) & 1) + 0x7FFF
    return bitcast(cast(select(x != x, 0x7FC0, nearest >> 16), UINT16), BFLOAT16)


def _to_float16(x: Expr) -> Expr:
    """Rounds to float16. Adding 2 ** 13 times the leading bit makes the CPU round to 11 bits."""
    size = minimum(abs(x), 65536)
    leading = bitcast(maximum(size, 2.0**-14), INT32) & 0x7F800000
    kept = bitcast(size + bitcast(leading + (13 << 23), FLOAT32), INT32) & 0xFFF
    bits = select(x != x, 0x7E00, (leading >> 13) - (113 << 10) + kept)
    return bitcast(cast(bits | ((bitcast(x, INT32) >> 16) & 0x8000), UINT16), FLOAT16)


def _fit_float64(x: Expr) -> Expr:
    """Makes a huge integer exact in float64, by folding its low 11 bits into a sticky bit."""
    if x.type.is_float or x.type.bits < 64:
        return x
    odd = ((x | ((x & 0x7FF) + 0x7FF)) >> 11) << 11
    return select((x > 2**53) | (x < -(2**53)), odd, x)


def _round_to_odd(x: Expr) -> Expr:
    """Narrows a float64 to float32, setting the last bit if inexact, to avoid double rounding."""
    nearest = cast(x, FLOAT32)
    back = cast(nearest, FLOAT64)
    truncated = bitcast(nearest, INT32) - cast(abs(back) > abs(x), INT32)
    return bitcast(truncated | cast(back != x, INT32), FLOAT32)
