"""The dtypes and values of traced operators, against NumPy's."""

# ruff: noqa: SIM905 (as lists, the formatter would give each name a line)

import operator
import warnings

import numpy
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import loopwright.numpy as np
from loopwright.numpy._core.arrays import Role
from tests.numpy.tracing import assert_same, traced

IS_OLD = numpy.lib.NumpyVersion(numpy.__version__) < "2.3.0"
DTYPES = st.sampled_from(["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
ARRAYS = st.builds(numpy.array, st.sampled_from([[1, 2, 3], [[3], [1]], 2]), DTYPES)
NUMBERS = st.sampled_from([True, 2, 1.5, -1, 300])
OPERANDS = ARRAYS | NUMBERS | ARRAYS.map(lambda x: x.flat[0])
OPERATORS = (
    """add sub mul truediv floordiv mod pow and_ or_ xor lt ge eq iadd imul itruediv""".split()
)
BINARY = """maximum fmin hypot arctan2 logaddexp copysign logical_and outer
kron append""".split()
UNARY = """abs negative square sqrt exp log2 sign floor rint isnan sum prod mean var std cumsum
max any round sinc median linalg.norm reciprocal nansum conjugate""".split()


def check(function, x, *others):
    """`function` takes the module and then the operands, of which `x` is traced."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            wanted = function(numpy, x.copy(), *others)
        except (TypeError, ValueError, OverflowError) as error:
            kind = next(k for k in (TypeError, ValueError, OverflowError) if isinstance(error, k))
            with pytest.raises(kind):
                traced(lambda x: function(np, x, *others), x)
        else:
            assert_same(traced(lambda x: function(np, x, *others), x), wanted, 4e-3)


@settings(max_examples=1000)
@given(st.sampled_from(OPERATORS), ARRAYS, OPERANDS)
def test_operators(name, x, y):
    # Older NumPy gives `x ** 2` the dtype of `square(x)`, even where the 2 has a dtype of its own.
    assume(not (name == "pow" and IS_OLD and hasattr(y, "dtype") and not y.shape))
    check(lambda np, x, y: getattr(operator, name)(x, y), x, y)


@settings(max_examples=400)
@given(st.sampled_from(BINARY), ARRAYS, OPERANDS)
def test_functions_of_two_arrays(name, x, y):
    check(lambda np, x, y: getattr(np, name)(y, x), x, y)


@settings(max_examples=500)
@given(st.sampled_from(UNARY), ARRAYS)
def test_functions_of_one_array(name, x):
    check(lambda np, x: operator.attrgetter(name)(np)(x), x)


@given(ARRAYS, st.sampled_from([2, 1.5]))
def test_a_traced_python_number_gives_way(x, number):
    def f(x, traced_number):
        traced_number._role = Role.NUMBER
        return x * (traced_number + 1), np.where(x > 1, x, traced_number)

    wanted = x * (number + 1), numpy.where(x > 1, x, number)
    assert_same(traced(f, x, numpy.array(number)), wanted)
