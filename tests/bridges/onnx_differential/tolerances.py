"""How near a result must be. Shapes and dtypes must always be equal."""

from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """Floats may differ by `ulps * eps * size`. Integers, NaN and infinities may not differ.

    `size` is that of the expected element, or `floor` if that is more. For a sum, whose terms
    cancel, it is that of the largest element. With any `ulps`, a subnormal may be flushed, and
    halves, which are computed in float32 and then rounded, may differ by 2 of their own ulps more.
    """

    ulps: int = 0
    floor: float = 0
    is_sum: bool = False
    has_signed_zeros: bool = False
    is_single: bool = False  # float64 is held only to the eps of float32
    is_unrounded: bool = False  # floats are expected, and each result is an integer nearest to one


BITS = Tolerance(has_signed_zeros=True)
EQUAL = Tolerance()  # for a choice between 0 and -0, which ONNX leaves open
FUNCTION = Tolerance(8)
NEAR_ONE = Tolerance(8, floor=1)  # where ONNX's formula adds to 1, so small results lose digits
SUM = Tolerance(32, floor=1, is_sum=True)


def difference(got, expected, tolerance):
    """Empty if they agree. Each is an array, or a list of those or of lists."""
    if isinstance(expected, list):
        if not isinstance(got, list) or len(got) != len(expected):
            return f"expected a list of {len(expected)}, got {got!r}"
        faults = (difference(*pair, tolerance) for pair in zip(got, expected, strict=True))
        return next(filter(None, faults), "")
    if tolerance.is_unrounded and got.shape == expected.shape:
        expected = expected.clip(np.iinfo(got.dtype).min, np.iinfo(got.dtype).max)
        expected = np.where(np.abs(got - expected) < 0.501, got, expected.round().astype(got.dtype))
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"expected {expected.dtype}{list(expected.shape)}, got {got.dtype}{list(got.shape)}"
    agree = _close(got, expected, tolerance) if got.dtype.kind == "f" else got == expected
    if agree.all():
        return ""
    return (
        f"{np.sum(~agree)} of {agree.size} differ, first at {np.argwhere(~agree)[0].tolist()}: "
        f"expected {expected[~agree][:4].tolist()}, got {got[~agree][:4].tolist()}"
    )


@np.errstate(all="ignore")
def _close(got, expected, tolerance):
    is_same = (got == expected) | (np.isnan(got) & np.isnan(expected))
    if tolerance.has_signed_zeros:
        is_same &= (np.signbit(got) == np.signbit(expected)) | np.isnan(got)
    if not tolerance.ulps:
        return is_same
    a, b, own = got.astype(np.float64), expected.astype(np.float64), np.finfo(got.dtype)
    is_half = got.dtype == np.float16
    working = np.finfo(np.float32) if is_half or tolerance.is_single else own
    size = np.where(np.isfinite(b), np.abs(b), 0)
    size = np.maximum(size.max(initial=0) if tolerance.is_sum else size, tolerance.floor)
    allowed = tolerance.ulps * float(working.eps) * size + float(working.tiny)
    allowed += is_half * 2 * float(own.eps) * np.maximum(size, float(own.tiny))
    return is_same | (np.abs(a - b) <= allowed)
