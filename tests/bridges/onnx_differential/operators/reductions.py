"""Reductions, running sums, sorting and Fourier transforms."""

import math

import numpy as np

from tests.bridges.onnx_differential import values
from tests.bridges.onnx_differential.drawing import recipe
from tests.bridges.onnx_differential.operators.shapes import resized
from tests.bridges.onnx_differential.tolerances import EQUAL, SUM, Tolerance

# No partial product of these overflows, so the order of the factors does not matter.
factors = values.with_floats(values.SPECIAL, values.one_of(1, 1, -1, -1, 1.25, 0.8, -1.1, 0.9))
positive = values.with_floats([0.0, math.nan, math.inf], values.between(1, 4))


def kind_for(d):
    if d.operator.endswith("Prod"):
        return factors if d.dtype.kind == "f" else values.one_of(*[1] * 30, 2, 3, 0)
    special = {"ReduceMax": values.ordered, "ReduceMin": values.ordered, "ReduceLogSum": positive}
    return special.get(d.operator, values.summable)


@recipe("ReduceMax ReduceMin", EQUAL)
@recipe("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceSum ReduceSumSquare", SUM)
@recipe("ReduceProd", Tolerance(64))
def reduce(d):
    if "Log" in d.operator and d.dtype.kind != "f":  # ONNX does not say how the steps would round
        d.dtype = np.dtype(np.float32)
    x = d.tensor(d.shape(least=int(d.operator == "ReduceMean")), kind_for(d))  # no mean of nothing
    axes = d.maybe(d.axes(len(x.shape), fewest=int(not d.has("noop_with_empty_axes"))) or None)
    d.node(x, axes=axes, keepdims=d.flag(), noop_with_empty_axes=d.flag())


@recipe("ArgMax ArgMin")
def position(d):
    axis = d.axis(len(shape := d.shape(1)))
    x = d.tensor(resized(shape, axis, max(shape[axis], 1)), values.ordered)
    d.node(x, axis=axis, keepdims=d.flag(), select_last_index=d.flag())


@recipe("CumSum CumProd", SUM)
def running(d):
    x = d.tensor(d.shape(1), kind_for(d))
    axis = np.array(d.axis(len(x.shape)), d.type_of(1))
    d.node(x, axis, exclusive=d.flag(), reverse=d.flag())


@recipe("LogCumSumExp", SUM)
def running_log_sum_exp(d):
    x = d.tensor(d.shape(1), values.with_floats([*values.SPECIAL, 100, -100]))
    d.node(x, axis=d.maybe(d.axis(len(x.shape))))


@recipe("TopK", EQUAL)
def top_k(d):
    axis = d.axis(len(shape := d.shape(1)))
    k = d.pick(min(shape[axis], 1), d.int(0, shape[axis]))
    d.node(d.tensor(shape, values.ordered), k=k, K=[k], axis=axis, largest=d.flag(), outputs=2)


@recipe("DFT", Tolerance(256, floor=1, is_sum=True))  # ONNX Runtime's chirps lose two digits
def dft(d):
    """An infinity gives NaN or not by the algorithm, so the signals are finite."""
    shape, inverse, onesided = (
        (d.int(1, 2), *(d.extent(2) for _ in range(d.int(1, 2)))),
        d.flag(),
        d.flag(),
    )
    x = d.tensor((*shape, 1 + bool(inverse) if onesided else d.int(1, 2)), values.ordinary)
    axis = d.maybe(np.int64(d.signed(d.int(1, len(shape) - 1), len(shape) + 1)))
    d.node(x, d.maybe(np.int64(d.extent(2))), axis=axis, inverse=inverse, onesided=onesided)


@recipe("STFT", Tolerance(256, floor=1, is_sum=True))
def stft(d):
    length, onesided = d.extent(2), d.int(0, 1)
    x = d.tensor(
        (d.int(1, 2), length + d.int(0, 20), 1 if onesided else d.int(1, 2)), values.ordinary
    )
    window = d.maybe(d.tensor([length], values.ordinary))
    d.node(
        x, np.int64(d.int(1, 5)), window, d.maybe(length) if window else length, onesided=onesided
    )
