"""The overrides of the functions of `numpy.linalg`."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ir.tracers import primal
from loopwright.graph.ops.pointwise import root
from loopwright.numpy._core.arrays import new_array
from loopwright.numpy._core.dispatch import AsArray, implements, lnp
from loopwright.numpy._core.operands import UnsupportedError, as_array, operand
from loopwright.numpy._core.tracing import to_numpy
from loopwright.numpy._routines import determinants, lapack, spectral
from loopwright.numpy._routines.lapack import transposed
from loopwright.numpy._routines.reductions import axes_of, fractional


def require_matrices(x: Value, is_square: bool) -> None:
    if x.ndim < 2 or (is_square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"expected {'square ' * is_square}matrices, got the shape {x.shape}.")


def matrices(a: Any, is_square: bool = True, dtype: Any = None) -> Value:
    require_matrices(x := operand(a), is_square)
    if x.dtype.itemsize == 2 and x.dtype.kind not in "iu":
        raise TypeError(f"linalg does not take {x.dtype}.")
    return G.cast(x, dtype or fractional(x.dtype))


def _common_type(*arrays: Any) -> np.dtype[Any]:
    return np.result_type(*(fractional(as_array(x).dtype) for x in arrays))


@functools.cache
def result_class(function: Any) -> Any:
    """Returns the named tuple class that `function` returns, which has no public name."""
    return type(function(np.eye(1)))


@implements(np.linalg.solve, arrays=2)
def solve(a: Any, b: Any) -> Any:
    dtype = _common_type(a, b)
    matrix, given = matrices(a, dtype=dtype), operand(b, dtype)
    sides = G.expand_dims(given, -1) if given.ndim == 1 else given
    if sides.shape[-2:-1] != matrix.shape[-1:]:
        raise ValueError(f"cannot solve matrices of shape {matrix.shape} for {given.shape}.")
    batch = np.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    result = lapack.solve(*(G.broadcast_to(x, batch + x.shape[-2:]) for x in (matrix, sides)))
    return G.squeeze(result, -1) if given.ndim == 1 else result


@implements(np.linalg.inv, lapack.inv)
@implements(np.linalg.det, determinants.det)
def of_square_matrices(routine: Any, a: Any) -> Any:
    return routine(matrices(a))


@implements(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    return result_class(np.linalg.slogdet)(*lapack.slogdet(matrices(a)))


@implements(np.linalg.cholesky)
def cholesky(a: Any, *, upper: bool = False) -> Any:
    x = matrices(a)
    return transposed(lapack.cholesky(transposed(x))) if upper else lapack.cholesky(x)


@implements(np.linalg.eigh)
def eigh(a: Any, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}.")
    return result_class(np.linalg.eigh)(*spectral.eigh(matrices(a), UPLO.upper()))


@implements(np.linalg.svd)
def svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    factors = spectral.svd(matrices(a, is_square=False), full_matrices and compute_uv)
    return result_class(np.linalg.svd)(*factors) if compute_uv else factors[1]


@implements(np.linalg.qr)
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise UnsupportedError
    factors = lapack.qr(matrices(a, is_square=False), mode == "complete")
    return factors[1] if mode == "r" else result_class(np.linalg.qr)(*factors)


@implements(np.linalg.pinv)
def pinv(a: Any, rcond: Any = None, *, rtol: Any = ...) -> Any:
    x = matrices(a, is_square=False)
    if rcond is not None and rtol is not ...:
        raise ValueError("pinv takes rcond or rtol, and not both.")
    if rtol is None:
        rtol = max(x.shape[-2:]) * np.finfo(x.dtype).eps
    return lapack.pinv(x, rcond if rcond is not None else 1e-15 if rtol is ... else rtol)


@implements(np.linalg.lstsq, arrays=2)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> Any:
    """Solves by the pseudoinverse. The rank is computed now, as it decides the residuals' shape."""
    dtype = _common_type(a, b)
    matrix, sides = matrices(a, False, np.float64), operand(b, np.float64)
    if matrix.ndim != 2 or sides.ndim not in (1, 2) or sides.shape[0] != matrix.shape[0]:
        raise LinAlgError(f"cannot fit a matrix of shape {matrix.shape} to {sides.shape}.")
    (m, n), epsilon = matrix.shape, float(np.finfo(np.float64).eps)
    cutoff = epsilon * max(m, n) if rcond is None else epsilon if rcond < 0 else float(rcond)
    solution, values = G.matmul(lapack.pinv(matrix, cutoff), sides), spectral.svd(matrix)[1]
    rank = int(to_numpy(G.sum(G.greater(values, G.multiply(G.max(primal(values)), cutoff)))))
    errors = G.subtract(sides, G.matmul(matrix, solution))
    residuals = (
        G.reshape(G.sum(G.multiply(errors, errors), 0), -1) if rank == n < m else np.empty(0)
    )
    return G.cast(solution, dtype), G.cast(residuals, dtype), np.int32(rank), G.cast(values, dtype)


def _vector_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    if isinstance(order, str):
        raise ValueError(f"vectors have no norm of order {order!r}.")
    if order is None or order == 2:
        return root(G.sum(G.multiply(x, x), axes, True))
    if order == 0:
        return G.sum(G.cast(G.not_equal(x, 0), x.dtype), axes, True)
    if order in (1, math.inf, -math.inf):
        result = (G.sum if order == 1 else G.max if order > 0 else G.min)(G.abs(x), axes, True)
        return result if x.size else G.maximum(result, 0)
    total = G.sum(G.power(G.abs(x) if order % 2 else x, float(order)), axes, True)
    # Where the total is 0, an exponent of 1.5 gives a zero gradient and NaN beyond, as `root` does.
    exponents = (G.cast(n, x.dtype) for n in (1.5 if order > 0 else -1, 1 / float(order)))
    return G.power(total, G.where(G.equal(total, 0), *exponents))


def _matrix_norm(x: Value, order: Any, axes: tuple[int, ...]) -> Value:
    if order in (None, "fro", "f"):
        return _vector_norm(x, 2, axes)
    if order not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"matrices have no norm of order {order!r}.")
    pick = G.sum if order == "nuc" else G.max if order > 0 else G.min
    if order in ("nuc", 2, -2):
        last = G.transpose(x, [*(d for d in range(x.ndim) if d not in axes), *axes])
        return G.expand_dims(pick(spectral.svd(last)[1], -1), axes)
    summed, picked = axes if order in (1, -1) else axes[::-1]
    return pick(G.sum(G.abs(x), summed, True), picked, True)


def _norm(formula: Any, x: Value, order: Any, axis: Any, keepdims: bool) -> Value:
    axes = axes_of(axis, x.ndim)
    result: Value = formula(G.cast(x, fractional(x.dtype)), order, axes)
    return result if keepdims else G.squeeze(result, axes)


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    count = 1 if ord is None and axis is None else len(axes_of(axis, x.ndim))
    if count not in (1, 2):
        raise ValueError(f"a norm is over one axis or two, and this one is over {count}.")
    return _norm(_vector_norm if count == 1 else _matrix_norm, x, ord, axis, keepdims)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Any:
    return _norm(_vector_norm, x, ord, axis, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Value, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return _norm(_matrix_norm, x, ord, (-2, -1), keepdims)


@implements(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    if p not in (None, 2, -2):
        return lnp.linalg.matrix_norm(x, ord=p) * lnp.linalg.matrix_norm(lnp.linalg.inv(x), ord=p)
    values = lnp.linalg.svdvals(x)
    ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return G.where(operand(values[..., 0] == 0), np.inf, operand(ratio))


@implements(np.linalg.matrix_power)
def matrix_power(a: Any, n: int) -> Any:
    x, count = matrices(a, dtype=as_array(a).dtype), operator.index(n)
    if not count:
        return np.broadcast_to(np.eye(x.shape[-1], dtype=x.dtype), x.shape)
    return by_squaring(lnp.linalg.inv(a) if count < 0 else new_array(x), abs(count))


def by_squaring(base: Any, count: int) -> Any:
    result = base
    for bit in f"{count:b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Any:
    """Multiplies the matrices in the order that takes the fewest multiplications."""
    parts = list(map(as_array, arrays))
    if len(parts) < 2:
        raise ValueError("multi_dot takes two arrays or more.")
    extents = [x.shape[0] if x.ndim > 1 else 1 for x in parts]
    extents.append(parts[-1].shape[-1] if parts[-1].ndim > 1 else 1)
    extents[-2] = parts[-1].shape[0]

    @functools.cache
    def cheapest(i: int, j: int) -> tuple[int, int]:
        """Returns the cost of the product of parts[i:j], and where to split it."""
        costs = (
            (cheapest(i, k)[0] + cheapest(k, j)[0] + extents[i] * extents[k] * extents[j], k)
            for k in range(i + 1, j)
        )
        return min(costs, default=(0, i))

    def product(i: int, j: int) -> Any:
        k = cheapest(i, j)[1]
        return parts[i] if j == i + 1 else lnp.dot(product(i, k), product(k, j))

    return product(0, len(parts))


@implements(np.linalg.vecdot, arrays=2)
def vecdot(x1: Any, x2: Any, *, axis: int = -1) -> Any:
    return lnp.vecdot(*(lnp.moveaxis(x, axis, -1) for x in (x1, x2)))


@implements(np.linalg.outer)
def outer(x1: AsArray, x2: AsArray) -> Any:
    if x1.ndim != 1 or x2.ndim != 1:
        raise ValueError("linalg.outer takes two vectors.")
    return lnp.outer(x1, x2)
