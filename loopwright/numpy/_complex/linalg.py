"""`eig`, and `numpy.linalg` of complex matrices.

Any phase of an eigenvector or a singular vector would do. LAPACK makes one element of each real,
and the tangents keep it so. So they are right for functions that depend on the phase, too.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.ir.node import Array, Shape
from loopwright.graph.ir.tracers import primal
from loopwright.numpy._complex import rules
from loopwright.numpy._complex.rules import pairs_of, rule
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.dispatch import lnp
from loopwright.numpy._core.operands import UnsupportedError
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.parts import array_of, complex_of, has_complex, parts_of
from loopwright.numpy._core.placement import all_true
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._core.tracing import is_staging
from loopwright.numpy._routines.linalg import by_squaring, require_matrices, result_class
from loopwright.numpy._routines.reductions import axes_of


def _matrices(a: Any, is_square: bool = True) -> Pair:
    (z,) = pairs_of(a)
    require_matrices(z, is_square)
    return z


def _call(name: str, function: Function, tangents: Function, a: Pair, *shapes: Shape) -> list[Pair]:
    whole = [(*a.shape[:-2], *shape) for shape in shapes]
    return rules.call(f"numpy.linalg.{name}", function, [a], whole, tangents)


def _inverse(a: Pair) -> Pair:
    return _call("inv", np.linalg.inv, lambda da, a, y: [-(y @ da @ y)], a, a.shape[-2:])[0]


def _eye(a: Pair) -> Array:
    return np.eye(a.shape[-1], dtype=a.real.dtype)


def _diagonal(a: Pair) -> Pair:
    return (a * _eye(a)).map(G.sum, -1)


def _row(x: Pair) -> Pair:
    return x.map(G.expand_dims, -2)


def _over_gaps(values: Pair) -> Pair:
    """Returns `1 / (values[j] - values[i])`, with zeros on the diagonal."""
    gaps, eye = _row(values) - values.map(G.expand_dims, -1), _eye(values)
    return (gaps + eye).reciprocal() * (1 - eye)


def _turn(vectors: Pair, change: Pair, pivots: Any) -> Pair:
    """Returns the rate of each column's phase that keeps the element that `pivots` marks real."""
    size, drift = (G.sum(G.where(pivots, x, 0), -2, True) for x in (vectors.real, change.imag))
    rate = G.where(G.equal(size, 0), 0, -drift / G.where(G.equal(size, 0), 1, size))
    return Pair(np.zeros((), rate.dtype), rate)


def _marks(row: int, vectors: Pair) -> Any:
    return np.eye(vectors.shape[-2], dtype=bool)[:, [row]]


def _hermitian(a: Pair, is_lower: bool) -> Pair:
    """Returns the matrix that LAPACK sees when it reads one triangle."""
    lower = np.tri(a.shape[-1], dtype=a.real.dtype) - _eye(a) / 2
    half: Pair = a * (lower if is_lower else lower.T)
    return half + half.H


rule(np.linalg.inv)(lambda a: _inverse(_matrices(a)))


@rule(np.linalg.solve)
def _solve(a: Any, b: Any) -> Any:
    """Solves the real system of twice the size."""
    (p, q), (c, d) = (parts_of(array_of(x)) for x in pairs_of(a, b))
    axis = -1 if c.ndim == 1 else -2
    both = lnp.linalg.solve(lnp.block([[p, -q], [q, p]]), lnp.concatenate([c, d], axis))
    return complex_of(*lnp.split(both, 2, axis))


def _of_log_det(da: Pair, a: Pair) -> Pair:
    return _diagonal(_inverse(a) @ da).map(G.sum, -1)


@rule(np.linalg.det)
def _det(a: Any) -> Pair:
    def tangents(da: Pair, a: Pair, det: Pair) -> list[Pair]:
        return [det * _of_log_det(da, a)]

    return _call("det", np.linalg.det, tangents, _matrices(a), ())[0]


@rule(np.linalg.slogdet)
def _slogdet(a: Any) -> Any:
    def tangents(da: Pair, a: Pair, sign: Pair, _: Pair) -> list[Pair]:
        change = _of_log_det(da, a)
        return [sign * (change - change.real), Pair.of(change.real)]

    sign, size = _call("slogdet", np.linalg.slogdet, tangents, _matrices(a), (), ())
    return result_class(np.linalg.slogdet)(sign, as_result(size.real))


@rule(np.linalg.cholesky)
def _cholesky(a: Any) -> Pair:
    def tangents(da: Pair, a: Pair, factor: Pair) -> list[Pair]:
        inner = (inverse := _inverse(factor)) @ _hermitian(da, is_lower=True) @ inverse.H
        return [factor @ (inner * (np.tri(a.shape[-1], dtype=a.real.dtype) - _eye(a) / 2))]

    return _call("cholesky", np.linalg.cholesky, tangents, z := _matrices(a), z.shape[-2:])[0]


@rule(np.linalg.eig, takes_reals=True)
def _eig(a: Any) -> Any:
    def tangents(da: Pair, a: Pair, w: Pair, v: Pair) -> list[Pair]:
        inner = _inverse(v) @ da @ v
        change = v @ (_over_gaps(w) * inner)
        change = change - v * G.sum((v.conj() * change).real, -2, True)  # each has length 1
        real, size = primal(v.real), primal((v * v.conj()).real)
        largest = G.argmax(G.where(G.equal(primal(v.imag), 0), G.abs(real), -size), -2, True)
        pivots = G.equal(np.arange(a.shape[-1])[:, None], largest)
        return [_diagonal(inner), change + v * _turn(v, change, pivots)]

    z, is_real = _matrices(a), not has_complex(a)
    function = (lambda x: np.linalg.eig(x.real)) if is_real else np.linalg.eig
    results: Any = _call("eig", function, tangents, z, z.shape[-1:], z.shape[-2:])
    may_narrow = is_real and not is_staging() and np.linalg.eigvals(np.eye(1)).dtype.kind == "f"
    if may_narrow and all_true(G.equal(primal(results[0].imag), 0)):
        results = [as_result(x.real) for x in results]
    return result_class(np.linalg.eig)(*results)


@rule(np.linalg.eigh)
def _eigh(a: Any, UPLO: Any = "L") -> Any:
    is_lower = UPLO.upper() == "L"

    def tangents(da: Pair, a: Pair, w: Pair, v: Pair) -> list[Pair]:
        inner = v.H @ _hermitian(da, is_lower) @ v
        change = v @ (_over_gaps(w) * inner)
        turn = _turn(v, change, _marks(0 if is_lower else -1, v))
        return [Pair.of(_diagonal(inner).real), change + v * turn]

    z = _matrices(a)
    w, v = _call("eigh", lambda x: np.linalg.eigh(x, UPLO), tangents, z, z.shape[-1:], z.shape[-2:])
    return result_class(np.linalg.eigh)(as_result(w.real), v)


def _svd_tangents(da: Pair, a: Pair, u: Pair, s: Pair, vh: Pair) -> list[Pair]:
    (m, n), v, row = a.shape[-2:], vh.H, _row(s).real
    inner, gaps = u.H @ da @ v, _over_gaps(s * s)
    right, left = inner * row, inner * G.moveaxis(row, -1, -2)
    du = u @ (gaps * (right + right.H) + (inner - inner.H) * _eye(s) / (2 * row))
    dv = v @ (gaps * (left + left.H))
    if m > n:
        du = du + (da @ v - u @ inner) / row
    elif m < n:
        dv = dv + (da.H @ u - v @ inner.H) / row
    turn = _turn(v, dv, _marks(0, v)) if m >= n else _turn(u, du, _marks(0, u))
    return [du + u * turn, Pair.of(_diagonal(inner).real), (dv + v * turn).H]


@rule(np.linalg.svd)
def _svd(a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    m, n = (z := _matrices(a, is_square=False)).shape[-2:]
    if full_matrices and compute_uv and m != n:
        raise LoopwrightError("svd of a traced complex matrix needs full_matrices=False.")
    shapes = (m, k := min(m, n)), (k,), (k, n)
    u, s, vh = _call("svd", lambda x: np.linalg.svd(x, False), _svd_tangents, z, *shapes)
    values = as_result(s.real)
    return result_class(np.linalg.svd)(u, values, vh) if compute_uv else values


rule(np.linalg.eigvals, takes_reals=True)(lambda a: _eig(a)[0])
rule(np.linalg.eigvalsh)(lambda a, UPLO="L": _eigh(a, UPLO)[0])
rule(np.linalg.svdvals)(lambda x: _svd(x, compute_uv=False))


@rule(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = axes_of(axis, (x := lnp.asarray(x)).ndim)
    if len(axes) != 2 or ord not in (2, -2, "nuc"):
        return lnp.linalg.norm(lnp.absolute(x), ord, axis, keepdims)
    pick = lnp.sum if ord == "nuc" else lnp.max if ord == 2 else lnp.min
    result = pick(_svd(lnp.moveaxis(x, axes, (-2, -1)), compute_uv=False), -1)
    return lnp.expand_dims(result, axes) if keepdims else result


@rule(np.linalg.matrix_power)
def _matrix_power(a: Any, n: int) -> Any:
    if not n:
        raise UnsupportedError
    return by_squaring(_inverse(_matrices(a)) if n < 0 else _matrices(a), abs(n))
