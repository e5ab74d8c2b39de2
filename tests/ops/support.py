"""Runs an operator on arrays."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.tensor import Compute, operations
from tests.support import plainly


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def tensor(*shape, dtype="float32", name="X"):
    return te.placeholder(shape, dtype, name)


def check(function, arrays, expected, run=plainly, shapes=None, tolerance=1e-5):
    """`function` of placeholders gives `expected`, type and all. `shapes` may be symbolic."""
    shapes, expected = shapes or [x.shape for x in arrays], np.asarray(expected)
    inputs = [te.placeholder(shape, x.dtype) for shape, x in zip(shapes, arrays, strict=True)]
    actual = run([*inputs, function(*inputs)], *arrays, shapes=[expected.shape])
    assert actual.dtype == expected.dtype
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


def stages(result):
    """The stages that compute `result`, by name, producers first."""
    return {op.name: op for op in operations([result.op]) if isinstance(op, Compute)}


def refused(message):
    return pytest.raises(lw.LoopwrightError, match=message)
