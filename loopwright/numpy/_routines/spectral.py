"""`eigh` and `svd`, with derivatives that are refused where repeated values leave them undefined.

Repeated eigenvalues or singular values meet in a kink, so they have only a first derivative. Their
vectors are *free*: any basis of the subspace will do, so they have no derivative. A smooth function
of both, such as a matrix square root, does have one, but the chain rule cannot find it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.node import HOST, Array, Type, Value, bind_call
from loopwright.graph.ir.tracers import Tracer, primal
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._routines.lapack import Routine, call, missing, symmetrized, transposed, types

_PLACES = {
    "numpy.linalg.eigh": "at repeated eigenvalues",
    "numpy.linalg.svd": "at singular values that are repeated, or zero in a rectangular matrix",
}


def eigh(a: Value, side: Any) -> Sequence[Any]:
    name = "numpy.linalg.eigh"

    def rule(da: Any, a: Value, w: Any, v: Any) -> list[Any]:
        inner = transposed(v) @ symmetrized(da if side == "L" else transposed(da)) @ v
        inner = inner * _first_order_only(name, w, _is_repeated(w))
        return [_of_values(inner, w), v @ (_over_gaps(w) * inner)]

    def free(a: Value, w: Any, v: Any) -> list[Any]:
        return [(1, _row, _is_repeated(w))]

    results = types(a, a.shape[-1:], a.shape[-2:])
    routine = _Decomposition(name, lambda x: np.linalg.eigh(x, side), results, rule, 0, free)
    return bind_call(HOST, routine, [a])


def svd(a: Value, is_full: bool = False) -> Sequence[Any]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if is_full and m != n:
        rule = missing("svd of a matrix that is not square", "Pass full_matrices=False.")
        return call("svd", np.linalg.svd, rule, a, (m, m), (k,), (n, n))
    results = types(a, (m, k), (k,), (k, n))
    routine = _Decomposition(
        "numpy.linalg.svd", lambda x: np.linalg.svd(x, False), results, _svd_rule, 1, _svd_free
    )
    return bind_call(HOST, routine, [a])


def _svd_rule(da: Any, a: Value, u: Any, s: Any, vh: Any) -> list[Any]:
    (m, n), v = a.shape[-2:], transposed(vh)
    is_kink = _is_repeated(s) | (_is_zero(s) & (m != n))
    inner = transposed(u) @ da @ v * _first_order_only("numpy.linalg.svd", s, is_kink)
    gaps, sums = _over_gaps(s), _inverted(_row(s) + _column(s), _are_tied(s))
    right, left = inner * (_row(s) * sums), (_column(s) * sums) * inner
    du, dv = u @ (gaps * (right + transposed(right))), v @ (gaps * (left + transposed(left)))
    if m > n:
        du = du + (da @ v - u @ inner) * _row(_inverted(s, _is_zero(s)))
    elif m < n:
        dv = dv + (transposed(da) @ u - v @ transposed(inner)) * _row(_inverted(s, _is_zero(s)))
    return [du, G.where(is_kink & G.equal(s, 0), 0, _of_values(inner, s)), transposed(dv)]


def _svd_free(a: Value, u: Any, s: Any, vh: Any) -> list[Any]:
    """Marks the singular vectors that are not unique, in the form of `_Decomposition.free`.

    They belong to a repeated value, or to a zero value on the longer side of a rectangular matrix.
    """
    (m, n), is_repeated, is_zero = a.shape[-2:], _is_repeated(s), _is_zero(s)
    return [
        (0, _row, is_repeated | (is_zero & (m > n))),
        (2, _column, is_repeated | (is_zero & (m < n))),
    ]


@dataclass(frozen=True, eq=False, repr=False)
class _Decomposition(Routine):
    """A call of `eigh` or `svd`. Non-unique vectors get NaN tangents, and refuse gradients."""

    values: int  # the position of the eigenvalues or singular values among the results
    free: Callable[..., Any]
    """`free(matrix, *results)` returns a triple for each result that holds vectors: its position,
    `_row` or `_column` to broadcast the values against it, and a mask of its free vectors."""

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        found = super().jvp(tangents, operands, results)
        for n, spread, is_free in self.free(*operands, *results):
            found[n] = G.where(spread(is_free), math.nan, found[n])
        return found

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        (found,) = super().vjp(cotangents, operands, results, wanted)
        of_values = cotangents[self.values]
        for n, spread, is_free in self.free(*operands, *results):
            if cotangents[n] is not None:
                is_used = _matters(cotangents[n])
                if of_values is not None:  # in v * w with w = 0, only w has a cotangent
                    is_used = is_used | spread(_matters(of_values))
                problem = f"the vectors of {self.name} have no derivative {_PLACES[self.name]}"
                found = found + _zero_unless(is_used & spread(is_free), problem, found.dtype)
        return [found]


def _matters(cotangent: Value) -> Any:
    """Returns where a cotangent matters: where it is nonzero, or everywhere if it is a tracer."""
    return G.not_equal(cotangent, 0) | (type(cotangent) is Tracer)


def _first_order_only(name: str, values: Value, is_kink: Value) -> Any:
    """Returns a factor of 1 whose derivative raises if `is_kink` holds for any of `values`."""
    one = np.ones((), values.dtype)
    routine = _FirstOrderOnly(name, lambda *_: one.copy(), (Type((), one.dtype),))
    return bind_call(HOST, routine, [values, is_kink])[0]


class _FirstOrderOnly(HostCall):
    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        problem = f"{self.name} has no second derivative {_PLACES[self.name]}"
        return [_zero_unless(operands[1], problem, results[0].dtype)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        return [G.add(zeros_like(operands[0]), *self.jvp(None, operands, results)), None]


def _zero_unless(is_refused: Value, problem: str, dtype: np.dtype[Any]) -> Any:
    """Returns 0, or raises `problem`. It is a host call, so compiled code checks on each run."""

    def check(flags: Array) -> Array:
        if flags.any():
            raise LoopwrightError(
                f"{problem}.\n  Write the function with solve, cholesky or products of the matrix, "
                "or move the matrix off this point."
            )
        return np.zeros((), dtype)

    return G.host(check, [is_refused], [((), dtype)])


def _noise(values: Any) -> Any:
    """Returns how far LAPACK's rounding may move a value. NumPy runs LAPACK in float64."""
    precision = 8 * math.sqrt(values.shape[-1]) * float(np.finfo(np.float64).eps)
    return G.multiply(G.max(G.abs(values), -1, True), precision)


def _is_zero(values: Value) -> Any:
    return G.less_equal(primal(values), _noise(primal(values)))


def _are_tied(values: Value) -> Any:
    """Returns a matrix that says which pairs of values differ by no more than rounding."""
    own = primal(values)
    slack = G.abs(own) * (8 * float(np.finfo(own.dtype).eps)) + _noise(own) / 2
    return G.less_equal(G.abs(_row(own) - _column(own)), _row(slack) + _column(slack))


def _is_repeated(values: Value) -> Any:
    return G.greater(G.sum(_are_tied(values), -1), 1)


def _of_values(inner: Any, values: Value) -> Any:
    """Returns the values' tangents: the diagonal of `inner`, averaged over equal values."""
    diagonal = G.sum(G.where(np.eye(inner.shape[-1], dtype=bool), inner, 0), -1)
    is_equal = G.equal(_row(values), _column(values))
    count = G.cast(G.sum(is_equal, -1), inner.dtype)
    return G.divide(G.sum(G.where(is_equal, _row(diagonal), 0), -1), count)


def _over_gaps(values: Value) -> Any:
    return _inverted(_row(values) - _column(values), _are_tied(values))


def _inverted(x: Any, is_left_out: Any) -> Any:
    return G.where(is_left_out, 0, G.divide(1, G.where(is_left_out, 1, x)))


def _row(x: Any) -> Any:
    return G.expand_dims(x, -2)


def _column(x: Any) -> Any:
    return G.expand_dims(x, -1)
