"""Integer arithmetic in 16 bits gives what NumPy gives in 32."""

import operator
import random

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.visit import all_nodes
from loopwright.passes.narrowing import narrow_integers
from tests.support import elementwise


def formula(rng, depth):
    """A random function of a namespace, `te` or NumPy, and of two int32 values."""
    if not depth:
        side = rng.randrange(2)
        return lambda m, *values: values[side]
    f, g = formula(rng, depth - 1), formula(rng, rng.randrange(depth))
    how, number = rng.choice(
        [(x, None) for x in (operator.add, operator.sub, operator.mul, operator.and_, "min", "abs")]
        + [(operator.mul, 200), (operator.floordiv, 9), (operator.mod, 7), (operator.sub, 300)]
        + [(operator.rshift, 3), (operator.lshift, 7), ("where", None)]
    )

    def value(m, *values):
        a, b = f(m, *values), g(m, *values) if number is None else number
        if how == "where":
            return (te.if_then_else if m is te else np.where)(a < b, a, -b)
        if how == "min":
            return (te.min if m is te else np.minimum)(a, b)
        return abs(a) if how == "abs" else how(a, b)

    return value


@pytest.mark.parametrize("dtypes", [("uint8", "uint8"), ("uint8", "int8"), ("int16", "uint8")])
def test_random_formulas_of_widened_bytes(dtypes):
    rng, draw = random.Random(0), np.random.default_rng(0)
    ends = [(np.iinfo(x).min, np.iinfo(x).max) for x in dtypes]
    arrays = [
        draw.choice([*end] * 20 + list(range(0, 127, 3)), 300).astype(x)
        for x, end in zip(dtypes, ends, strict=True)
    ]
    formulas = [formula(rng, rng.randint(1, 3)) for _ in range(40)]
    got = elementwise(
        lambda *xs: [f(te, *(x.astype("int32") for x in xs)) for f in formulas], *arrays
    )
    np.testing.assert_array_equal(got, [f(np, *map(np.int32, arrays)) for f in formulas])


def test_a_blur_in_int32_is_left_with_no_wide_value():
    A = te.placeholder((34,), "uint8")
    Pairs = te.compute((33,), lambda i: A[i].astype("int32") + A[i + 1].astype("int32"))
    Y = te.compute((32,), lambda i: ((Pairs[i] + Pairs[i + 1] + 2) // 4).astype("uint8"))
    function = narrow_integers(lw.lower(te.create_schedule(Y.op), [A, Y]).kernel, None)
    assert {x.type.name for x in all_nodes(function.body)} == {"index", "uint8", "uint16"}
