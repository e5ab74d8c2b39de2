"""LAPACK's routines as host calls on stacks of matrices, with derivatives to any order.

Each has a rule for tangents. That is linear in them, so a tape of it gives the rule for cotangents.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.derivatives.rules import zeros_like
from loopwright.graph.derivatives.tracers import Tape
from loopwright.graph.node import Shape, Type, Value, bind_call
from loopwright.graph.primitives.calls import HOST, HostCall

Rule = Callable[..., Sequence[Any]]
"""From the tangent of a matrix, the matrix and the results, to the tangents of the results."""


@dataclass(frozen=True, eq=False, repr=False)
class _Routine(HostCall):
    rule: Rule

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        return self.rule(*tangents, *operands, *results)

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        tape = Tape()
        tangent = tape.input(zeros_like(operands[0]))
        outputs = self.rule(tangent, *operands, *results)
        tape.is_open = False
        return tape.pull(outputs, cotangents, [tangent], is_last=True)


class _Solve(HostCall):
    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        (da, db), (x,) = tangents, results
        change = db if da is None else -(da @ x) if db is None else db - da @ x
        return [solve(operands[0], change)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        gb = solve(flipped(operands[0]), cotangents[0])
        return [-(gb @ flipped(results[0])) if wanted[0] else None, gb]


def _call(name: str, function: Any, rule: Rule, a: Value, *shapes: Shape) -> Sequence[Any]:
    """`shapes` are those of the results for one matrix."""
    types = tuple(Type((*a.shape[:-2], *shape), a.dtype) for shape in shapes)
    return bind_call(HOST, _Routine(f"numpy.linalg.{name}", function, types, rule), [a])


def _missing(what: str, way_out: str) -> Rule:
    def rule(*_: Any) -> Any:
        raise LoopwrightError(f"numpy.linalg.{what} has no derivative. {way_out}")

    return rule


def flipped(x: Any) -> Any:
    return G.moveaxis(x, -1, -2)


def _row(x: Any) -> Any:
    return G.expand_dims(x, -2)


def _column(x: Any) -> Any:
    return G.expand_dims(x, -1)


def _lower(x: Any, k: int = 0) -> Any:
    return G.where(np.tri(x.shape[-1], k=k, dtype=bool), x, 0)


def _diagonal(x: Any) -> Any:
    return G.sum(G.where(np.eye(x.shape[-1], dtype=bool), x, 0), -1)


def _mirrored(x: Any) -> Any:
    """The symmetric matrix that LAPACK sees, which reads only the lower triangle."""
    return G.where(np.tri(x.shape[-1], dtype=bool), x, flipped(x))


def _inverted(x: Any) -> Any:
    """1 / x, or 0 for 0: equal eigenvalues leave a basis free, and it then stays as it is."""
    is_zero = G.equal(x, 0)
    return G.where(is_zero, 0, G.divide(1, G.where(is_zero, 1, x)))


def _total(x: Any) -> Any:
    return G.sum(x, (-2, -1))


def solve(a: Value, b: Value) -> Any:
    """Both are stacks of matrices, with the same leading extents."""
    call = _Solve("numpy.linalg.solve", np.linalg.solve, (Type(b.shape, b.dtype),))
    return bind_call(HOST, call, [a, b])[0]


def inv(a: Value) -> Any:
    return _call("inv", np.linalg.inv, lambda da, a, y: [-(y @ da @ y)], a, a.shape[-2:])[0]


def slogdet(a: Value) -> Sequence[Any]:
    def rule(da: Any, a: Value, *_: Any) -> list[Any]:
        return [None, _total(flipped(inv(a)) * da)]

    return _call("slogdet", np.linalg.slogdet, rule, a, (), ())


def det(a: Value) -> Any:
    return _call("det", np.linalg.det, lambda da, a, _: [_total(_cofactors(a) * da)], a, ())[0]


def _cofactors(a: Value) -> Any:
    """From the singular values, without dividing, so that a singular matrix has them too."""

    def cofactors(array: Any) -> Any:
        u, s, vh = np.linalg.svd(array)
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
        return sign * (u * others[..., None, :]) @ vh

    def rule(da: Any, a: Value, c: Any) -> list[Any]:
        y = flipped(inv(a))
        return [c * G.sum(y * da, (-2, -1), True) - c @ flipped(da) @ y]

    return _call("det", cofactors, rule, a, a.shape[-2:])[0]


def cholesky(a: Value) -> Any:
    def rule(da: Any, a: Value, factor: Any) -> list[Any]:
        inner = solve(factor, flipped(solve(factor, _mirrored(da))))
        return [factor @ ((_lower(inner) + _lower(inner, -1)) * 0.5)]

    return _call("cholesky", np.linalg.cholesky, rule, a, a.shape[-2:])[0]


def eigh(a: Value, side: Any) -> Sequence[Any]:
    def rule(da: Any, a: Value, w: Any, v: Any) -> list[Any]:
        inner = flipped(v) @ _mirrored(da if side == "L" else flipped(da)) @ v
        return [_diagonal(inner), v @ (_inverted(_row(w) - _column(w)) * inner)]

    return _call("eigh", lambda x: np.linalg.eigh(x, side), rule, a, a.shape[-1:], a.shape[-2:])


def _svd_rule(da: Any, a: Value, u: Any, s: Any, vh: Any) -> list[Any]:
    v = flipped(vh)
    inner = flipped(u) @ da @ v
    gaps = _inverted(_row(s * s) - _column(s * s))
    right, left = inner * _row(s), _column(s) * inner
    du, dv = u @ (gaps * (right + flipped(right))), v @ (gaps * (left + flipped(left)))
    if a.shape[-2] > a.shape[-1]:
        du = du + (da @ v - u @ inner) * _row(_inverted(s))
    elif a.shape[-2] < a.shape[-1]:
        dv = dv + (flipped(da) @ u - v @ flipped(inner)) * _row(_inverted(s))
    return [du, _diagonal(inner), flipped(dv)]


def svd(a: Value, is_full: bool = False) -> Sequence[Any]:
    m, n = a.shape[-2:]
    k = min(m, n)
    if is_full and m != n:
        rule = _missing("svd of a matrix that is not square", "Pass full_matrices=False.")
        return _call("svd", np.linalg.svd, rule, a, (m, m), (k,), (n, n))
    return _call("svd", lambda x: np.linalg.svd(x, False), _svd_rule, a, (m, k), (k,), (k, n))


def _qr_rule(da: Any, a: Value, q: Any, r: Any) -> list[Any]:
    """The leading square of `r` decides how `q` turns."""
    k = q.shape[-1]
    square, own = (G.slice_along(x, -1, 0, k) for x in (r, da))
    scaled = flipped(solve(flipped(square), flipped(own)))
    inner = flipped(q) @ scaled
    turn = _lower(inner, -1) - flipped(_lower(inner, -1))
    return [q @ (turn - inner) + scaled, flipped(q) @ da - turn @ r]


def qr(a: Value, is_complete: bool = False) -> Sequence[Any]:
    m, n = a.shape[-2:]
    if is_complete and m > n:
        rule = _missing("qr with mode='complete', of a tall matrix,", "Pass mode='reduced'.")
        return _call("qr", lambda x: np.linalg.qr(x, "complete"), rule, a, (m, m), (m, n))
    return _call("qr", np.linalg.qr, _qr_rule, a, (m, min(m, n)), (min(m, n), n))


def pinv(a: Value, **options: Any) -> Any:
    """Its derivative holds while the rank stays the same."""

    def rule(da: Any, a: Any, p: Any) -> list[Any]:
        across = flipped(da)
        left, right = p @ flipped(p) @ across, across @ flipped(p) @ p
        return [(left - left @ a @ p) + (right - p @ (a @ right)) - p @ da @ p]

    return _call("pinv", lambda x: np.linalg.pinv(x, **options), rule, a, a.shape[:-3:-1])[0]
