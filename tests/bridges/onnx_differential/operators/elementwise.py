"""Arithmetic, logic, activations and casts."""

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import FLOATS, INTEGERS, LAST_RUN, code, recipe
from tests.bridges.onnx_differential.tolerances import EQUAL, FUNCTION, NEAR_ONE, SUM


@recipe("Abs BitwiseNot Ceil Floor Identity IsNaN Neg Not Reciprocal Round Sqrt")
@recipe("Relu Sign", EQUAL)
@recipe("Acos Acosh Asin Asinh Atan Atanh Cos Cosh Erf Exp Log Sin Sinh Tan Tanh", FUNCTION)
@recipe("Expm1 Log1p Mish Sigmoid Softplus Softsign", FUNCTION)
@recipe("HardSwish", NEAR_ONE)
def unary(d):
    d.node(d.tensor(d.shape()))


@recipe("LeakyRelu Shrink Swish ThresholdedRelu", FUNCTION)
@recipe("Celu Elu Gelu HardSigmoid Selu", NEAR_ONE)
def activation(d):
    numbers = {x: d.maybe(d.pick(0.25, 0.5, 1.5, 2.0)) for x in ("alpha", "beta", "gamma", "lambd")}
    if d.dtype.kind != "f":  # a result outside the type is undefined
        return d.node(
            d.tensor(d.shape(), values.ordinary),
            lambd=d.pick(2.0, 2.5),
            bias=d.pick(None, 1.0, 1.5),
        )
    form = d.pick(None, "none", "tanh")
    d.node(d.tensor(d.shape()), **numbers, bias=d.maybe(0.75), approximate=form)


@recipe("GeGLU SwiGLU", SUM)
def gated(d):
    d.opset, x = LAST_RUN + 1, d.tensor(d.shape(), values.summable)  # ONNX Runtime lacks both
    d.node(x, x, alpha=d.maybe(0.5), approximate=d.pick(None, "none", "tanh"))


def operands(d, count, kind=values.anything):
    shape = d.shape()
    return [d.tensor(d.broadcastable(shape) if d.opset > 7 else shape, kind) for _ in range(count)]


@recipe("Add Sub Mul And Or Xor BitwiseAnd BitwiseOr BitwiseXor")
@recipe("Equal Greater GreaterOrEqual Less LessOrEqual")
def binary(d):
    d.node(*operands(d, 2))


def divisors(rng, shape, dtype):
    """An integer over 0 is undefined, and so is the lowest one over -1."""
    x = values.anything(rng, shape, dtype)
    return x if dtype.kind == "f" else np.where((x == 0) | (x == -1), dtype.type(3), x)


@recipe("Div Mod")
def division(d):
    a, b = operands(d, 2)
    is_needed = d.dtype.kind == "f" and d.opset < 28
    d.node(a, b._replace(values=divisors), fmod=1 if is_needed else d.flag())


@recipe("Max Min", EQUAL)
def extreme(d):
    d.node(*operands(d, d.int(1, 4)))


@recipe("Mean Sum", SUM)
def total(d):
    d.node(*operands(d, d.int(1, 4), values.summable))


@recipe("Pow", FUNCTION)
def power(d):
    x, y = operands(d, 2)
    y = y._replace(dtype=d.type_of(1) if d.opset >= 12 else d.dtype)
    if d.dtype.kind != "f":  # a result outside the type is undefined
        x, y = x._replace(values=values.ordinary), y._replace(values=values.one_of(0, 1, 2, 3, 7))
    elif y.dtype.kind == "f" and d.chance(0.4):
        y = np.array(d.pick(0, 1, 2, 3, 4, 0.5, -0.5, -1, -2), y.dtype)
    d.node(x, y)


@recipe("BitShift")
def shift(d):
    x, y = operands(d, 2)
    amounts = values.between(0, 8 * d.dtype.itemsize + (5 if d.opset >= 28 else -1))
    d.node(x, y._replace(values=amounts), direction=d.pick("LEFT", "RIGHT"))


@recipe("Where", EQUAL)  # ONNX Runtime drops the sign of a zero
def where(d):
    d.dtype = d.type_of(1)
    condition, a, b = operands(d, 3)
    d.node(condition._replace(dtype=np.dtype(bool)), a, b)


@recipe("PRelu", EQUAL)
def prelu(d):
    d.node(x := d.tensor(d.shape()), d.tensor(d.broadcastable(x.shape)))


@recipe("IsInf")
def is_inf(d):
    d.node(d.tensor(d.shape()), detect_negative=d.flag(), detect_positive=d.flag())


@recipe("Clip", EQUAL)
def clip(d):
    if d.opset < 11:
        return d.node(d.tensor(d.shape()), min=d.maybe(-0.5), max=d.maybe(1.25))
    d.node(d.tensor(d.shape()), *(d.maybe(d.tensor((), values.ordered)) for _ in range(2)))


@recipe("Cast CastLike")
def cast(d):
    to, kind = np.dtype(d.pick(*FLOATS, *FLOATS, *INTEGERS, "bool")), values.anything
    if d.dtype.kind == "f" and to.kind in "iu":  # a float outside the type is undefined
        kind = values.between(max(np.iinfo(to).min, -6e4), min(np.iinfo(to).max, 6e4))
    like = [d.tensor((1,), dtype=to)] * (d.operator == "CastLike")
    d.node(d.tensor(d.shape(), kind), *like, to=code(to))


@recipe("Cast+Cast")
def cast_through_bfloat16(d):
    d.opset = max(d.opset, 13)
    (narrow,) = d.node(d.tensor(d.shape(), dtype="float32"), to=16)
    d.node(narrow, to=code(d.pick(*FLOATS)))


@recipe("BitCast")
def bit_cast(d):
    alike = [x for x in FLOATS + INTEGERS if np.dtype(x).itemsize == d.dtype.itemsize]
    d.node(d.tensor(d.shape()), to=code(d.pick(*alike)))


@recipe("Dropout")
def dropout(d):
    """Only the forms that draw nothing. Before opset 12, ONNX does not say what the mask is."""
    is_training = d.opset >= 12 and d.chance(0.3)
    d.node(
        d.tensor(d.shape()),
        ratio=np.float32(0) if is_training else d.maybe(np.float32(0.3)),
        training_mode=np.True_ if is_training else d.maybe(np.False_),
        outputs=d.int(1, 2) if d.opset >= 12 else 1,
    )


@recipe("RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def noise(d):
    """ONNX does not fix the generator, so each distribution has just one value."""
    shape, value, dtype = d.shape(1), d.pick(-2.0, 0.25), code(d.pick("float32", "float64"))
    like = [d.tensor(shape)] if d.schema.inputs else []
    one_value = {"mean": value, "scale": 1e-30, "low": value, "high": value}
    d.node(*like, shape=shape, dtype=d.maybe(dtype), seed=d.maybe(1.0), **one_value)


@recipe("Bernoulli")
def bernoulli(d):
    dtype = d.maybe(code(d.pick(*FLOATS, *INTEGERS, "bool")))
    d.node(d.tensor(d.shape(), values.one_of(0, 1)), dtype=dtype, seed=d.maybe(1.0))
