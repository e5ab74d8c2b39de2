"""Emits operations and casts as LLVM instructions that never trap and are never undefined."""

from __future__ import annotations

from loopwright.codegen.llvm.builder import Builder, Value, constant, type_of
from loopwright.dtypes import DType
from loopwright.ir.expr import COMPARISONS, Op
from loopwright.ir.functions import FUNCTIONS


def apply(b: Builder, op: Op, dtype: DType, operands: list[Value]) -> Value:
    """Applies `op` to operands of type `dtype`."""
    x, y, spelling = operands[0], operands[-1], FUNCTIONS[op].llvm
    if spelling.startswith("@"):
        return b.call(x.type, spelling, *operands)
    if spelling:
        instruction = spelling.split("|")[0 if dtype.is_float else 1 if dtype.is_signed else 2]
        return (b.compare if op in COMPARISONS else b.binary)(instruction.strip(), x, y)
    match op:
        case Op.ROUNDED:
            return x
        case Op.SHL | Op.SHR:
            return _shift(b, op, dtype, x, y)
        case Op.FLOORDIV | Op.MOD:
            return _divide(b, dtype, x, y)[op is Op.MOD]
        case Op.MIN | Op.MAX if dtype.is_float:
            return _extreme(b, "fcmp olt" if op is Op.MIN else "fcmp ogt", dtype, x, y)
        case Op.MIN | Op.MAX:
            return b.call(x.type, f"@llvm.{'s' if dtype.is_signed else 'u'}{op.value}", x, y)
        case Op.NEG if dtype.is_float:
            return b.value(x.type, f"fneg {x}")
        case Op.NEG:
            return b.binary("sub", constant(0, dtype), x)
        case Op.ABS if dtype.is_float:
            return b.call(x.type, "@llvm.fabs", x)
        case Op.ABS:
            return b.call(x.type, "@llvm.abs", x, Value("i1", "false"))
        case Op.NOT:
            return b.binary("xor", x, constant(-1, dtype))
    raise NotImplementedError(op)


def _extreme(b: Builder, predicate: str, dtype: DType, x: Value, y: Value) -> Value:
    """Emits a min or max that keeps NaN. Against a constant, it is one instruction on x86."""
    if not y.name.startswith("%"):
        x, y = y, x
    better, is_nan = b.select(b.compare(predicate, x, y), x, y), b.compare("fcmp uno", x, x)
    if dtype.lanes == 1 or not x.name.startswith("%"):
        return b.select(is_nan, x, better)
    bits = x.lanes_of(f"i{dtype.bits}")  # all ones is a NaN, and cheaper than a blend
    mixed = b.binary("or", b.convert("bitcast", better, bits), b.convert("sext", is_nan, bits))
    return b.convert("bitcast", mixed, x.type)


def _shift(b: Builder, op: Op, dtype: DType, x: Value, count: Value) -> Value:
    top = constant(dtype.bits - 1, dtype)
    if op is Op.SHR and dtype.is_signed:
        return b.binary("ashr", x, b.call(x.type, "@llvm.umin", count, top))
    shifted = b.binary("shl" if op is Op.SHL else "lshr", x, count)
    return b.select(b.compare("icmp ule", count, top), shifted, constant(0, dtype))


def _divide(b: Builder, dtype: DType, x: Value, y: Value) -> tuple[Value, Value]:
    """Emits NumPy's `x // y` and `x % y`. With a constant divisor, the special cases fold away."""
    zero, one = constant(0, dtype), constant(1, dtype)
    by_zero = b.compare("icmp eq", y, zero)
    if not dtype.is_signed:
        divisor = b.select(by_zero, one, y)
        return b.select(by_zero, zero, b.binary("udiv", x, divisor)), b.binary("urem", x, divisor)
    # Dividing by 0 traps, and so can dividing by -1. Both are a product instead: x * 0 and x * -1.
    is_special = b.binary("or", by_zero, b.compare("icmp eq", y, constant(-1, dtype)))
    divisor = b.select(is_special, one, y)
    quotient, remainder = b.binary("sdiv", x, divisor), b.binary("srem", x, divisor)
    is_inexact = b.compare("icmp ne", remainder, zero)
    signs_differ = b.compare("icmp slt", b.binary("xor", remainder, divisor), zero)
    rounded_up = b.binary("and", is_inexact, signs_differ)
    quotient = b.select(rounded_up, b.binary("sub", quotient, one), quotient)
    remainder = b.select(rounded_up, b.binary("add", remainder, divisor), remainder)
    return b.select(is_special, b.binary("mul", x, y), quotient), remainder


def divide_by_constant(b: Builder, op: Op, dtype: DType, x: Value, divisor: int) -> Value:
    """Emits the floor quotient or the remainder of a signed integer by a positive constant."""
    if divisor.bit_count() == 1:
        quotient = b.binary("ashr", x, constant(divisor.bit_length() - 1, dtype))
    else:  # for negative x, x // d is ~(~x // d)
        sign = b.binary("ashr", x, constant(dtype.bits - 1, dtype))
        positive = b.binary("udiv", b.binary("xor", x, sign), constant(divisor, dtype))
        quotient = b.binary("xor", positive, sign)
    if op is Op.FLOORDIV:
        return quotient
    return b.binary("sub", x, b.binary("mul", quotient, constant(divisor, dtype)))


def _saturated(b: Builder, value: Value, source: DType, target: DType) -> Value:
    """Emits a vector's conversion to an integer. LLVM's own saturating one goes lane by lane."""
    low, high = target.limits
    is_rounded = source.bits == target.bits  # no float32 is 2**31 - 1
    ends = constant(float(low), source), constant(float(high - 127 * is_rounded), source)
    inside = value
    for predicate, end in zip(("fcmp ogt", "fcmp olt"), ends, strict=True):
        inside = b.select(b.compare(predicate, inside, end), inside, end)
    if low:  # a NaN has become `low`, and must be 0
        inside = b.select(b.compare("fcmp ord", value, value), inside, constant(0, source))
    result = b.convert("fptosi", inside, value.lanes_of("i32"))
    if target.bits < 32:  # the flag lets LLVM drop a widening that follows
        result = b.convert(f"trunc n{'s' if low else 'u'}w", result, type_of(target))
    if is_rounded:
        result = b.select(b.compare("fcmp ogt", value, ends[1]), constant(high, target), result)
    return result


def cast(b: Builder, value: Value, source: DType, target: DType) -> Value:
    """Emits a cast. After `legalize_fp16`, a float16 converts only to or from float32."""
    result = type_of(target)
    if target.kind == "bool":
        return b.compare("fcmp une" if source.is_float else "icmp ne", value, constant(0, source))
    half = value.lanes_of("half")
    if source.is_half:
        return b.convert("fpext", b.convert("bitcast", value, half), result)
    if target.is_half:
        return b.convert("bitcast", b.convert("fptrunc", value, half), result)
    if source.is_float and target.is_float:
        return b.convert("fpext" if target.bits > source.bits else "fptrunc", value, result)
    if source.is_float and source.lanes > 1 and target.limits[1] < 2**31:
        return _saturated(b, value, source, target)
    if source.is_float:
        return b.call(result, f"@llvm.fpto{'s' if target.is_signed else 'u'}i.sat", value)
    if target.is_float:
        return b.convert("sitofp" if source.is_signed else "uitofp", value, result)
    if target.bits == source.bits:
        return value
    widen = "sext" if source.is_signed else "zext"
    return b.convert(widen if target.bits > source.bits else "trunc", value, result)
