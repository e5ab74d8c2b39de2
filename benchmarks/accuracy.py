"""The largest error of each float32 math function, over every 17th float32."""

import math

import numpy as np

import loopwright as lw
from loopwright import te

_CHUNK, _STRIDE = 1 << 20, 17

EXACT = {
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "log2": np.log2,
    "log10": np.log10,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "sin": np.sin,
    "cos": np.cos,
    **{name: getattr(np, name) for name in ("exp2", "sinh", "cosh", "tan", "asin", "acos", "atan")},
}


def ulps(got, exact):
    """The error of each float32 in `got`, in units of the last place of the float64 in `exact`."""
    with np.errstate(all="ignore"):
        nearest = exact.astype(np.float32)
        unit = np.ldexp(1.0, np.maximum(np.frexp(exact)[1] - 24, -149))
        error = np.nan_to_num(
            abs(got - exact) / np.where(exact == 0, 2.0**-149, unit), nan=np.inf, posinf=np.inf
        )
    is_right = (np.isnan(got) & np.isnan(exact)) | (np.isinf(got) & (got == nearest))
    return np.where(is_right, 0, error)


def rows(target=None):
    """The comparison runs natively too, against the float64 functions, which the tests check."""
    for name in EXACT:
        kernel, worst = _worst_in_chunk(name, target), np.empty(_CHUNK // 1024)
        largest = 0.0
        for start in range(-(2**31), 2**31, _CHUNK * _STRIDE):
            kernel(start, worst)
            largest = np.maximum(largest, worst.max())
        yield [f"`{name}`", f"{largest:.2f}"]


def _worst_in_chunk(name, target):
    start, k, function = te.var("start"), te.reduce_axis((0, 1024)), getattr(te, name)

    def error(bits):
        x = te.reinterpret("float32", bits)
        got, exact = function(x).astype("float64"), function(x.astype("float64"))
        leading = te.reinterpret("float64", te.reinterpret("int64", exact) & (0x7FF << 52))
        is_right = te.any(
            te.isnan(got) & te.isnan(exact),
            (abs(got) == math.inf) & (got == exact.astype("float32")),
        )
        return te.if_then_else(is_right, 0, abs(got - exact) / te.max(leading, 2.0**-126) * 2**23)

    Worst = te.compute(
        (_CHUNK // 1024,), lambda i: te.max(error(start + (k * 1024 + i) * _STRIDE), axis=k)
    )
    return lw.compile([start, Worst], target)
