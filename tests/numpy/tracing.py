"""Runs functions on traced values, without the cost of compiling them."""

import math
from unittest import mock

import numpy

import loopwright as lw
from loopwright.graph.ir.node import bind, bind_call
from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import BaseArray, tracer_like
from loopwright.numpy._core.tracing import Deferred, Recorder, computed, updated_state


class Interpreter(Recorder):
    """A recorder that applies primitives as a dry run does, but can also give their values."""

    is_dry = True

    def pending(self, value):
        made = Deferred(self, value)
        made.node, made.value = value, None
        return made

    def value(self, x):
        return x.node if isinstance(x, Deferred) else numpy.array(x)

    def record(self, primitive, operands, params):
        return self.pending(bind(primitive, *map(self.value, operands), **params))

    def record_call(self, primitive, call, operands):
        return list(map(self.pending, bind_call(primitive, call, list(map(self.value, operands)))))

    def compute(self, value):
        value.value = numpy.array(value.node, order="C")

    def release(self, value):
        value.value = value.value.copy()


def leaves(result):
    if isinstance(result, list | tuple):
        return [leaf for part in result for leaf in leaves(part)]
    return [result]


def traced(function, *arrays):
    """The leaves of the result, by the primitives that `lw.jit` would compile."""
    with updated_state(recorder=(interpreter := Interpreter())):
        inputs = [tracer_like(x, interpreter.pending(numpy.array(x))) for x in arrays]
        found = [peek(x) if isinstance(x, BaseArray) else x for x in leaves(function(*inputs))]
    return [numpy.asarray(computed(x)) for x in found]


def replayed(function, *arrays):
    """The result of `function` from native code, however long that takes to compile."""
    with mock.patch("loopwright.transforms.jit.budget.INITIAL_SECONDS", math.inf):
        compiled = lw.jit(function)
    with numpy.errstate(all="ignore"):
        compiled(*arrays)
    result = compiled(*arrays)
    assert "is replayed" in compiled.explain(), compiled.explain()
    return result


def assert_same(ours, theirs, tolerance=1e-9):
    for got, wanted in zip(leaves(ours), leaves(theirs), strict=True):
        got, wanted = numpy.asarray(got), numpy.asarray(wanted)
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        numpy.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
