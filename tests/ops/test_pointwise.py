import math

import numpy as np
import pytest

from loopwright import ops, te
from tests.ops.support import check, normal, refused, tensor
from tests.support import automatically, integers

erf = np.vectorize(math.erf)
BINARY = """add subtract multiply divide floor_divide mod power minimum maximum equal not_equal less
less_equal greater greater_equal logical_and logical_or logical_xor"""
FORMULAS = {
    **{name: getattr(np, name) for name in ("negative", "abs", "exp", "tanh", "sin", "cos")},
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x: np.where(x > 0, x, x / 100),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    "logical_not": np.logical_not,
}


@pytest.mark.parametrize("name", BINARY.split())
def test_binary_operators_broadcast(name):
    a, b = integers(2, 1, 5), integers(3, 1)
    with np.errstate(all="ignore"):
        check(getattr(ops, name), [a, b], getattr(np, name)(a, b))


@pytest.mark.parametrize("name", FORMULAS)
def test_unary_operators(name):
    x = normal(9, dtype="float64")
    with np.errstate(all="ignore"):
        check(getattr(ops, name), [x], FORMULAS[name](x), tolerance=1e-12)


def test_approximate_gelu_is_rounded_once():
    x = normal(40, dtype="float16")
    w = x.astype("float64")
    expected = w / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (w + 0.044715 * w**3)))
    check(lambda x: ops.gelu(x, approximate=True), [x], expected.astype("float16"), automatically)


def test_a_number_takes_the_type_of_the_tensor():
    x = integers(7, dtype="int8")
    check(lambda x: ops.subtract(3, x), [x], 3 - x)
    check(lambda x: ops.divide(x, 2), [x], (x / 2).astype("float32"))
    assert ops.multiply(tensor(3, dtype="float16"), 0.5).dtype == "float16"


def test_powers_of_integers_are_exact():
    a = np.array([3, -2, 0, -1, 1, 0, -1, 2], "int64")
    b = np.array([39, 61, 0, 1001, 64, 200, -3, -1], "int64")
    check(ops.power, [a, b], np.array([3**39, -(2**61), 1, -1, 1, 0, -1, 0]))


def test_where_clip_and_cast():
    x, y = normal(3, 4) * 3, normal(4)
    check(lambda x, y: ops.where(ops.less(x, y), y, 0), [x, y], np.where(x < y, y, 0))
    check(lambda x, y: ops.clip(x, y, 0.5), [x, y], np.clip(x, y, 0.5))
    check(lambda x: ops.clip(x, max=1), [x], np.minimum(x, 1))
    check(lambda x: ops.cast(x, "int16"), [x], x.astype("int16"))


def test_any_function_on_symbolic_shapes():
    n, m, x, y = te.var("n"), te.var("m"), normal(5, 1), normal(19)

    def function(x, y):
        return ops.elementwise(lambda a, b, c: a * b + c, x, y, 2)

    check(function, [x, y], x * y + 2, automatically, [(n, 1), (m,)])


def test_errors_name_the_operator_that_was_called():
    with refused(r"^ops.add: the shapes \(2, 3\) and \(4,\) do not broadcast: 3 is not 4"):
        ops.add(tensor(2, 3), tensor(4))
    with refused("n may not be m.\n  Use one te.var"):
        ops.add(tensor(te.var("n")), tensor(te.var("m")))
    with refused("^ops.exp: .* Wrap it in te.constant"):
        ops.exp(np.ones(3))
    with refused("^ops.gelu: approximate must be True or False"):
        ops.gelu(tensor(3), "none")
