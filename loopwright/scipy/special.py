"""Mirrors `scipy.special`: gamma, beta, error and Bessel functions, and sums of exponentials."""

from __future__ import annotations

import math
from typing import Any

import scipy.special as _original

from loopwright import numpy as np
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.operands import operand
from loopwright.scipy._mirrors import instead_of, mirroring
from loopwright.scipy._ufuncs import S
from loopwright.transforms.grad import stop_gradient

__all__ = ["log_softmax", "logsumexp", "multigammaln", "polygamma", "softmax"]
__getattr__ = mirroring(_original)


@instead_of(_original.logsumexp)
def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """`log(sum(b * exp(a)))`, without overflow."""
    x = np.asarray(a) * 1.0
    if b is not None:
        x = np.where((np.asarray(b) == 0) & ~np.isfinite(x), -math.inf, x)
    counted = x if b is None else np.where(np.asarray(b) == 0, -math.inf, x)
    peak = stop_gradient(np.max(counted, axis, keepdims=True, initial=-math.inf))
    peak = np.where(np.isfinite(peak), peak, 0)
    terms = np.exp(x - peak)
    if b is not None:  # a term with no weight may overflow
        terms = b * np.exp(np.where((np.asarray(b) == 0) & np.isinf(terms), 0, x - peak))
    total = np.sum(terms, axis, keepdims=keepdims)
    result = np.log(abs(total) if return_sign else total) + peak.reshape(total.shape)
    return (result, np.sign(total)) if return_sign else result


@instead_of(_original.log_softmax)
def log_softmax(x: Any, axis: Any = None) -> Any:
    """The logarithm of `softmax`."""
    shifted = np.asarray(x) - stop_gradient(np.max(x, axis, keepdims=True))
    return shifted - logsumexp(shifted, axis, keepdims=True)


@instead_of(_original.softmax)
def softmax(x: Any, axis: Any = None) -> Any:
    """`exp(x)` over its sum."""
    return np.exp(log_softmax(x, axis))


@instead_of(_original.polygamma)
def polygamma(n: Any, x: Any) -> Any:
    """The derivative of order `n` of `digamma`."""
    return as_result(S.polygamma(operand(n), operand(np.asarray(x) * 1.0)))


@instead_of(_original.multigammaln)
def multigammaln(a: Any, d: int) -> Any:
    """The logarithm of the gamma function of `d` dimensions."""
    terms = _original.gammaln(np.asarray(a)[..., None] - np.arange(d) / 2)
    return np.sum(terms, -1) + d * (d - 1) / 4 * math.log(math.pi)
