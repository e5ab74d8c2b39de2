"""Mirrors `scipy.linalg`: triangular, Cholesky and LU solves, and functions of matrices."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import scipy.linalg as _original

from loopwright import graph as G
from loopwright import numpy as np
from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import or_zeros
from loopwright.graph.ir.node import HOST, Array, Type, Value, bind_call, type_of
from loopwright.graph.ir.tracers import primal
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.operands import common_values, operand
from loopwright.numpy._routines import lapack
from loopwright.numpy._routines.lapack import transposed
from loopwright.numpy._routines.linalg import matrices
from loopwright.numpy._routines.reductions import fractional
from loopwright.scipy._mirrors import instead_of, mirroring

__all__ = [
    "cho_factor", "cho_solve", "cholesky", "det", "expm", "inv", "lu_factor", "lu_solve", "solve",
    "solve_banded", "solve_sylvester", "solve_triangular", "sqrtm",
]  # fmt: skip
__getattr__ = mirroring(_original)


@instead_of(_original.inv)
def inv(a: Any) -> Any:
    """The inverse."""
    return np.linalg.inv(a)


@instead_of(_original.det)
def det(a: Any) -> Any:
    """The determinant."""
    return np.linalg.det(a)


@instead_of(_original.solve)
def solve(a: Any, b: Any) -> Any:
    """Solves `a @ x = b`."""
    return np.linalg.solve(a, b)


@instead_of(_original.solve_triangular)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    *,
    check_finite: bool = True,
) -> Any:
    """Solves `a @ x = b`, reading one triangle of `a`."""
    a = np.asarray(a)
    triangle = np.tril(a, -unit_diagonal) if lower else np.triu(a, int(unit_diagonal))
    if unit_diagonal:
        triangle = triangle + np.eye(a.shape[-1], dtype=a.dtype)
    return np.linalg.solve(triangle if trans in (0, "N") else triangle.mT, b)


@instead_of(_original.cholesky)
def cholesky(a: Any, lower: bool = False, *, check_finite: bool = True) -> Any:
    """The Cholesky factor, which is the upper one by default."""
    return np.linalg.cholesky(a, upper=not lower)


@instead_of(_original.cho_factor)
def cho_factor(a: Any, lower: bool = False, *, check_finite: bool = True) -> Any:
    """The pair that `cho_solve` takes."""
    return cholesky(a, lower), lower


@instead_of(_original.cho_solve)
def cho_solve(c_and_lower: Any, b: Any, *, check_finite: bool = True) -> Any:
    """Solves `a @ x = b`, given `cho_factor(a)`."""
    factor, lower = c_and_lower
    half = solve_triangular(factor, b, int(not lower), lower)
    return solve_triangular(factor, half, int(lower), lower)


@instead_of(_original.lu_factor)
def lu_factor(a: Any, *, check_finite: bool = True) -> Any:
    """The pair that `lu_solve` takes: both factors of a square matrix in one, and the pivots."""
    x = matrices(a)
    factor = numpy.vectorize(_original.lu_factor, [x.dtype, "int32"], signature="(n,n)->(n,n),(n)")

    def rule(da: Any, a: Value, lu: Any, _: Value) -> list[Any]:
        is_low, count = numpy.tri(a.shape[-1], k=-1, dtype=bool), a.shape[-1]
        low = G.where(is_low, lu, numpy.eye(count, dtype=a.dtype))
        up = G.where(is_low, 0, lu)
        # P a = low up, so the rows' order need not be known: inv(low) P is up inv(a).
        inner = transposed(lapack.solve(transposed(up), transposed(up @ lapack.solve(a, da))))
        return [low @ G.where(is_low, inner, 0) + G.where(is_low, 0, inner) @ up, None]

    types = type_of(x), Type(x.shape[:-1], numpy.dtype("int32"))
    routine = lapack.Routine("scipy.linalg.lu_factor", factor, types, rule)
    return tuple(map(as_result, bind_call(HOST, routine, [x])))


@instead_of(_original.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0, *, check_finite: bool = True) -> Any:
    """Solves `a @ x = b` for one matrix, given `lu_factor(a)`."""
    (lu, pivots), b = lu_and_piv, np.asarray(b)
    order = as_result(G.host(_row_order, [operand(pivots)], [((len(lu),), "int64")]))
    if not trans:
        return solve_triangular(lu, solve_triangular(lu, b[order], 0, True, True))
    return solve_triangular(lu, solve_triangular(lu, b, 1), 1, True, True)[np.argsort(order)]


def _row_order(pivots: Array) -> Array:
    order = numpy.arange(len(pivots))
    for row, other in enumerate(pivots):
        order[[row, other]] = order[[other, row]]
    return order


@instead_of(_original.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    """Solves `a @ x + x @ b = q`."""
    return as_result(_sylvester(*_floats(a, b, q)))


def _floats(*given: Any) -> list[Value]:
    return [G.cast(x, fractional(x.dtype)) for x in common_values(*given)]


def _sylvester(a: Value, b: Value, q: Value) -> Any:
    call = _Sylvester("scipy.linalg.solve_sylvester", _original.solve_sylvester, (type_of(q),))
    return bind_call(HOST, call, [a, b, q])[0]


class _Sylvester(HostCall):
    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        (da, db, dq), (x,) = or_zeros(tangents, operands), results
        return [_sylvester(operands[0], operands[1], dq - da @ x - x @ db)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        a, b, x = map(transposed, (*operands[:2], *results))
        g = _sylvester(a, b, cotangents[0])
        return [-(g @ x), -(x @ g), g]


@instead_of(_original.solve_banded)
def solve_banded(l_and_u: Any, ab: Any, b: Any, *, check_finite: bool = True) -> Any:
    """Solves `a @ x = b` for one matrix, whose diagonals are the rows of `ab`."""
    (lower, upper), (bands, sides) = l_and_u, _floats(ab, b)
    if bands.ndim != 2 or sides.ndim not in (1, 2):
        raise LoopwrightError("solve_banded takes one traced matrix, and not a stack of them.")
    columns = G.reshape(sides, (sides.shape[0], -1))
    return as_result(G.reshape(_banded(lower, upper, bands, columns), sides.shape))


def _banded(lower: int, upper: int, bands: Value, sides: Value) -> Any:
    function, offsets = partial(_original.solve_banded, (lower, upper)), range(-upper, lower + 1)
    call = _Banded("scipy.linalg.solve_banded", function, (type_of(sides),), offsets)
    return bind_call(HOST, call, [bands, sides])[0]


@dataclass(frozen=True, eq=False, repr=False)
class _Banded(HostCall):
    offsets: range  # how far below the main diagonal each band lies

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        (bands, change), (x,) = or_zeros(tangents, operands), results
        for n, offset in enumerate(self.offsets):
            change = change - _lowered(bands[n][:, None] * x, offset)
        return [_banded(self.offsets[-1], -self.offsets[0], operands[0], change)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        mirrored = [_lowered(operands[0][n], offset) for n, offset in enumerate(self.offsets)]
        g = _banded(-self.offsets[0], self.offsets[-1], G.stack(mirrored[::-1]), cotangents[0])
        return [-G.stack([G.sum(_lowered(g, -n) * results[0], 1) for n in self.offsets]), g]


def _lowered(x: Any, count: int) -> Any:
    """Moves the rows of `x` down, and fills in zeros."""
    padded = G.pad(x, [(max(count, 0), max(-count, 0)), *[(0, 0)] * (x.ndim - 1)])
    return G.slice_along(padded, 0, max(-count, 0), max(-count, 0) + x.shape[0])


class _MatrixFunction(HostCall):
    """A power series of a matrix. At [[a, e], [0, a]], its corner is its derivative along e."""

    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        return [self._along(operands[0], tangents[0])]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        return [self._along(transposed(operands[0]), cotangents[0])]

    def _along(self, a: Value, change: Value) -> Value:
        size = G.max(G.abs(primal(change)), (-2, -1), True)  # a large corner would cost accuracy
        size, n = G.where(G.greater(size, 1), size, 1), a.shape[-1]
        rows = [a, G.divide(change, size)], [G.full(a.shape, 0, a.dtype), a]
        block = G.concatenate([G.concatenate(row, -1) for row in rows], -2)
        found = _applied(self.name, self.function, block)
        return G.multiply(G.strided_slice(found, (..., slice(n), slice(n, None))), size)


def _applied(name: str, function: Any, a: Value) -> Value:
    return bind_call(HOST, _MatrixFunction(name, function, (type_of(a),)), [a])[0]


@instead_of(_original.expm)
def expm(A: Any) -> Any:
    """The exponential of a matrix."""
    return as_result(_applied("scipy.linalg.expm", _original.expm, matrices(A)))


@instead_of(_original.sqrtm)
def sqrtm(A: Any) -> Any:
    """The principal square root of a matrix, which must be real."""
    return as_result(_applied("scipy.linalg.sqrtm", _original.sqrtm, matrices(A)))
