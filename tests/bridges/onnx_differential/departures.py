"""Where ONNX Runtime departs from the specification, and what says what is right instead.

A case comes here only after it has differed from ONNX Runtime. It is then judged by ONNX's
reference evaluator, by the specification's formula, or by ONNX Runtime on an equivalent node.
"""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from tests.bridges.onnx_differential.tolerances import Tolerance
from tests.bridges.onnx_support import one_node, session


class Case(NamedTuple):
    """A model's last node, with the values of its inputs."""

    operator: str
    opset: int
    inputs: list
    attributes: dict
    outputs: int
    tolerance: Tolerance

    @staticmethod
    def of(model, feed, tolerance):
        known = {x.name: numpy_helper.to_array(x) for x in model.graph.initializer} | feed
        node, opset = model.graph.node[-1], model.opset_import[0].version
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        inputs = list(map(known.get, node.input))
        return Case(node.op_type, opset, inputs, attributes, len(node.output), tolerance)

    @property
    def x(self):
        return self.inputs[0]

    def input(self, n):
        return self.inputs[n] if n < len(self.inputs) else None

    def text(self, name):
        return self.attributes.get(name, b"").decode()

    def changed(self, inputs=None, **attributes):
        """`inputs` has new values by position. None removes an attribute."""
        kept = {k: x for k, x in (self.attributes | attributes).items() if x is not None}
        given = [(inputs or {}).get(n, x) for n, x in enumerate(self.inputs)]
        return self._replace(inputs=given, attributes=kept)

    def widened(self, dtype):
        """With `dtype` for that of the first input."""
        alike = {
            n: x for n, x in enumerate(self.inputs) if x is not None and x.dtype == self.x.dtype
        }
        return self.changed({n: x.astype(dtype) for n, x in alike.items()})

    def by(self, runner):
        model = one_node(self.operator, self.inputs, self.opset, self.outputs, **self.attributes)
        return runner(model).run(None, {"x0": self.x})


class Settled(NamedTuple):
    outputs: list
    tolerance: Tolerance


DEPARTURES = {}


def departure(operators):
    """The function's docstring is the reason. For a case that it does not cover, it gives None.

    Otherwise it gives the right outputs, alone or as `Settled`, or a case that has the same ones.
    """

    def enter(function):
        function.operators = ", ".join(operators.split())
        for name in operators.split():
            DEPARTURES.setdefault(name, []).append(function)
        return function

    return enter


@np.errstate(all="ignore")
def settle(case):
    """The reason, the right outputs and their tolerance, or None if no departure covers it."""
    reason = None
    for function in DEPARTURES.get(case.operator, ()):
        if (found := function(case)) is None:
            continue
        reason = f"{function.operators}: {function.__doc__}"
        if not isinstance(found, Case):
            return reason, *(found if isinstance(found, Settled) else (found, case.tolerance))
        case = found
    return reason and (reason, case.by(session), case.tolerance)


def by_reference(case):
    """Floats are computed in float64, so that they round once."""
    if case.x.dtype.kind != "f":
        return case.by(ReferenceEvaluator)
    results = case.widened(np.float64).by(ReferenceEvaluator)
    return [np.asarray(x, case.x.dtype) for x in results]


@departure("Cos Mish Sigmoid Sin Softplus Swish Tan")
def approximated(case):
    """Some of its functions have a small absolute error, which is a large relative one near 0."""
    return by_reference(case)


@departure("LogSoftmax LRN ReduceLogSumExp Sign")
def not_finite(case):
    """It drops a NaN in these, or in LRN spreads one to every later channel."""
    if np.isfinite(case.x).all():
        return None
    if case.operator != "LogSoftmax":
        return by_reference(case)
    axis = case.attributes.get("axis", -1 if case.opset >= 13 else 1) % case.x.ndim
    axes = (axis,) if case.opset >= 13 else tuple(range(axis, case.x.ndim))
    shifted = case.x.astype(np.float64) - case.x.max(axes, keepdims=True)
    return [(shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))).astype(case.x.dtype)]


@departure("LayerNormalization")
def running_mean(case):
    """It updates a mean element by element, which makes NaN of an infinity, and rounds a zero."""
    if not (np.isinf(case.x).any() or np.isinf(case.input(1)).any()):
        return None
    y, *statistics = case.by(session)
    axes = tuple(range(case.attributes.get("axis", -1) % case.x.ndim, case.x.ndim))
    mean = case.x.astype(np.float64).mean(axes, keepdims=True)
    y = np.where((case.x == mean) & np.isinf(case.input(1)), np.nan, y)
    return [y, *(mean.astype(x.dtype) for x in statistics[:1]), *statistics[1:]]


@departure("Clip")
def half_bounds(case):
    """At opset 11 it clips halves as float32, so a bound that is left out is too wide."""
    is_covered = case.x.dtype == np.float16 and case.opset == 11
    return case._replace(opset=13) if is_covered else None


@departure("AveragePool LpPool MaxPool")
def automatic_padding(case):
    """With auto_pad, its pools forget the dilations, and let ceil_mode add a window."""
    if not (mode := case.text("auto_pad")):
        return None
    sizes, kernel = np.array(case.x.shape[2:]), np.array(case.attributes["kernel_shape"])
    strides, dilations = (np.array(case.attributes.get(x, 1)) for x in ("strides", "dilations"))
    reach = (sizes - 1) // strides * strides + (kernel - 1) * dilations + 1
    total = np.maximum(reach - sizes, 0) * (mode != "VALID")
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    return case.changed(auto_pad=None, ceil_mode=None, pads=[*before, *(total - before)])


@departure("GlobalMaxPool MaxPool")
def lowest_peak(case):
    """A maximum starts from the lowest finite number, so a window of -inf gives that."""
    if not np.isneginf(case.x).any():
        return None
    levels, ranks = np.unique(case.x, return_inverse=True)
    peaks, *places = case.changed({0: ranks.reshape(case.x.shape).astype("f4")}).by(session)
    return [levels[peaks.astype(int)], *places]


@departure("ConvTranspose")
def short_output(case):
    """With auto_pad=SAME and a stride over the kernel, its output is under input * stride."""
    if "SAME" not in case.text("auto_pad") or "output_shape" in case.attributes:
        return None
    return case.changed(
        output_shape=list(np.multiply(case.x.shape[2:], case.attributes.get("strides", 1)))
    )


@departure("Col2Im")
def dilated_blocks(case):
    """Outside two dimensions, it misplaces dilated blocks."""
    is_covered = case.input(1).size != 2 and max(case.attributes.get("dilations", [1])) > 1
    return by_reference(case) if is_covered else None


@departure("Resize")
def negative_axes(case):
    """With keep_aspect_ratio_policy, it overlooks a negative axis."""
    if "keep_aspect_ratio_policy" not in case.attributes or min(case.attributes["axes"]) >= 0:
        return None
    return case.changed(axes=[n % case.x.ndim for n in case.attributes["axes"]])


@departure("Resize")
def uncropped(case):
    """It does not crop an axis that keeps its extent."""
    if case.text("coordinate_transformation_mode") != "tf_crop_and_resize":
        return None
    (y,), axes = case.by(session), case.attributes.get("axes", list(range(case.x.ndim)))
    if not np.equal(y.shape, case.x.shape)[2:].any():
        return None
    inputs = [case.x.astype(np.float64), case.input(1), None, np.array(y.shape)[axes]]
    sized = case.changed(keep_aspect_ratio_policy=None)._replace(inputs=inputs, opset=19)
    return as_pixels(*sized.by(ReferenceEvaluator), case)


@departure("Resize")
def unscaled(case):
    """With antialias, it leaves alone an axis whose scale is too near 1 to change its extent."""
    if not case.attributes.get("antialias"):
        return None
    (y,) = case.by(session)
    if y.shape == case.x.shape or not np.equal(y.shape, case.x.shape)[2:].any():
        return None
    return as_pixels(*case.changed({0: case.x.astype(np.float64)}).by(ReferenceEvaluator), case)


def as_pixels(real, case):
    if case.x.dtype.kind == "f":
        return Settled([real.astype(case.x.dtype)], case.tolerance)
    return Settled([real], Tolerance(is_unrounded=True))


@departure("QuantizeLinear")
def half_division(case):
    """It divides halves as float32, where from opset 23 on ONNX asks for the scale's precision."""
    is_covered = case.x.dtype == np.float16 and case.opset >= 23
    return case.changed({0: case.x.clip(-6e4, 6e4)}).by(ReferenceEvaluator) if is_covered else None


@departure("ConvInteger MatMulInteger QLinearConv QLinearMatMul")
def saturated_pairs(case):
    """On x86 without VNNI, it adds pairs of products of uint8 and int8 in 16 bits."""
    places = [(0, 2), (3, 5)] if case.operator.startswith("QLinear") else [(0, 2), (1, 3)]
    signed = [pair for pair in places if case.input(pair[0]).dtype == np.int8]
    if len(signed) != 1:
        return None
    inputs = case.inputs + [None] * (4 - len(case.inputs))
    for n in signed[0]:
        inputs[n] = np.uint8(128 if inputs[n] is None else inputs[n].astype(int) + 128)
    return case._replace(inputs=inputs)


@departure("Bernoulli")
def inverted_odds(case):
    """It follows ONNX's function, which gives 1 with the probability that the text gives to 0."""
    return case.changed({0: np.asarray(1 - case.x)})


@departure("Shrink")
def narrowed(case):
    """It computes in float32 for any dtype."""
    return by_reference(case)


@departure("Resize Upsample")
def truncated_pixels(case):
    """It truncates interpolated integers, where the reference evaluator rounds them."""
    if case.x.dtype.kind == "f" or case.text("mode") == "nearest":
        return None
    real = case.changed({0: case.x.astype(np.float32)})
    return real._replace(tolerance=Tolerance(is_unrounded=True))


@departure("Slice")
def backwards_to_the_end(case):
    """Going backwards, it reads an end of INT64_MAX as the beginning, where ONNX clamps it."""
    is_covered = case.input(4) is not None and (case.input(4) < 0).any()
    return case.changed({2: np.minimum(case.input(2), 2**30)}) if is_covered else None


@departure("SplitToSequence")
def dropped_axis(case):
    """It obeys keepdims=0 where a `split` is given, and ONNX says to ignore it."""
    return None if case.input(1) is None else case.changed(keepdims=None)


@departure("DFT")
def long_spectrum(case):
    """A one-sided inverse reads the spectrum past the half of dft_length."""
    is_covered = case.attributes.get("inverse") and case.attributes.get("onesided")
    return by_reference(case) if is_covered else None


@departure("Attention DFT Gelu GroupNormalization HardSwish")
def single_precision(case):
    """For float64, it keeps a constant or a step in float32. Such a case is held to that."""
    is_double = case.x.dtype == np.float64
    return case._replace(tolerance=case.tolerance._replace(is_single=True)) if is_double else None


@departure("Attention")
def one_causal_query(case):
    """It lets a lone query after a past see all of the new keys, and not just the first."""
    is_lone = case.x.shape[-2] == 1 and case.input(1).shape[-2] > 1 and case.input(4) is not None
    if not (is_lone and case.attributes.get("is_causal")):
        return None
    outputs = case.by(ReferenceEvaluator)
    if not case.attributes.get("qk_matmul_output_mode"):  # the reference caps even the raw scores
        outputs[3:] = case.by(session)[3:]
    return outputs


@departure("Attention")
def hidden_keys(case):
    """It masks with a finite number, and is not consistent in which NaNs a mask hides."""
    q, k, v, _, past_k, past_v, lengths = map(case.input, range(7))
    if lengths is not None:
        is_filled = np.arange(k.shape[-2])[:, None] < lengths.reshape(-1, *[1] * (k.ndim - 1))
        case = case.changed({1: np.where(is_filled, k, 0)})
    y, *rest = case.by(session)
    if lengths is not None and case.attributes.get("is_causal"):  # a mask is added, so NaN stays
        y = np.where(np.isnan(case.by(ReferenceEvaluator)[0]), np.nan, y)
    flat = {
        n: np.ones_like(x) for n, x in enumerate((q, k, v, None, past_k, past_v)) if x is not None
    }
    totals, *plain = case.changed(flat).by(session)  # these are 0 where a query sees no key
    mode = case.attributes.get("qk_matmul_output_mode") if case.outputs == 4 else None
    if mode == 2:
        rest[2] = np.where(plain[2] < -6e4, rest[2] - np.inf, rest[2])
    if mode == 3:
        rest[2] = np.where(plain[2].any(-1, keepdims=True), rest[2], 0)
    return [np.where(totals, y, 0), *rest]
