"""Runs functions on traced values, without the cost of compiling them."""

import numpy

from loopwright.numpy import _scopes
from loopwright.numpy._arrays import BaseArray, peek, standing_for
from loopwright.numpy._jit.trace import Trace


def leaves(result):
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in leaves(part)]
    return [result]


def traced(function, *arrays):
    """The leaves of the result, computed from the graph that `lw.jit` would compile."""
    trace = Trace()
    with _scopes.entered(trace=trace):
        inputs = [standing_for(x, trace.input(n, x)) for n, x in enumerate(arrays)]
        found = [peek(x) if isinstance(x, BaseArray) else x for x in leaves(function(*inputs))]
    return [numpy.asarray(trace.value(x)) for x in found]


def assert_same(ours, theirs, tolerance=1e-9):
    for got, wanted in zip(leaves(ours), leaves(theirs), strict=True):
        got, wanted = numpy.asarray(got), numpy.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        numpy.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
