"""LAPACK's solvers and factorisations, as host calls with derivatives of any order."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.modes import run_backwards
from loopwright.graph.ir.node import HOST, Array, Shape, Type, Value, bind_call, type_of
from loopwright.graph.ir.tracers import primal
from loopwright.graph.ops.calls import HostCall

Rule = Callable[..., Sequence[Any]]
"""`rule(tangent, matrix, *results)` returns the tangents of the results."""


@dataclass(frozen=True, eq=False, repr=False)
class Routine(HostCall):
    """A LAPACK call whose `rule` gives its tangents. `vjp` runs that linear rule backwards."""

    rule: Rule
    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        return self.rule(*tangents, *operands, *results)

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        return run_backwards(lambda x: self.rule(*x, *operands, *results), operands, cotangents)


def call(name: str, function: Any, rule: Rule, a: Value, *shapes: Shape) -> Sequence[Any]:
    """Applies `function` to the stack of matrices `a`. `shapes` are its results' for one matrix."""
    return bind_call(HOST, Routine(f"numpy.linalg.{name}", function, types(a, *shapes), rule), [a])


def types(a: Value, *shapes: Shape) -> tuple[Type, ...]:
    return tuple(Type((*a.shape[:-2], *shape), a.dtype) for shape in shapes)


def missing(what: str, way_out: str) -> Rule:
    """Returns a rule that raises an error, for a routine with no derivative."""

    def rule(*_: Any) -> Any:
        raise LoopwrightError(f"numpy.linalg.{what} has no derivative. {way_out}")

    return rule


def transposed(x: Any) -> Any:
    return G.moveaxis(x, -1, -2)


class _Solve(HostCall):
    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        (da, db), (x,) = tangents, results
        change = db if da is None else -(da @ x) if db is None else db - da @ x
        return [solve(operands[0], change)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        gb = solve(transposed(operands[0]), cotangents[0])
        return [-(gb @ transposed(results[0])) if wanted[0] else None, gb]


def _lower(x: Any, k: int = 0) -> Any:
    return G.where(np.tri(x.shape[-1], k=k, dtype=bool), x, 0)


def symmetrized(x: Any) -> Any:
    """Returns the symmetric matrix that LAPACK sees when it reads only the lower triangle."""
    return G.where(np.tri(x.shape[-1], dtype=bool), x, transposed(x))


def solve(a: Value, b: Value) -> Any:
    """Solves a x = b. Both are stacks of matrices, with the same batch shape."""
    return bind_call(HOST, _Solve("numpy.linalg.solve", np.linalg.solve, (type_of(b),)), [a, b])[0]


def inv(a: Value) -> Any:
    return call("inv", np.linalg.inv, lambda da, a, y: [-(y @ da @ y)], a, a.shape[-2:])[0]


def slogdet(a: Value) -> Sequence[Any]:
    def rule(da: Any, a: Value, *_: Any) -> list[Any]:
        return [None, G.sum(transposed(inv(a)) * da, (-2, -1))]

    return call("slogdet", np.linalg.slogdet, rule, a, (), ())


def cholesky(a: Value) -> Any:
    def rule(da: Any, a: Value, factor: Any) -> list[Any]:
        inner = solve(factor, transposed(solve(factor, symmetrized(da))))
        return [factor @ ((_lower(inner) + _lower(inner, -1)) * 0.5)]

    return call("cholesky", np.linalg.cholesky, rule, a, a.shape[-2:])[0]


def _qr_rule(da: Any, a: Value, q: Any, r: Any) -> list[Any]:
    """Returns the tangents of q and r. That of q depends only on the leading square of r."""
    k = q.shape[-1]
    square, own = (G.slice_along(x, -1, 0, k) for x in (r, da))
    scaled = transposed(solve(transposed(square), transposed(own)))
    inner = transposed(q) @ scaled
    turn = _lower(inner, -1) - transposed(_lower(inner, -1))
    return [q @ (turn - inner) + scaled, transposed(q) @ da - turn @ r]


def qr(a: Value, is_complete: bool = False) -> Sequence[Any]:
    m, n = a.shape[-2:]
    if is_complete and m > n:
        rule = missing("qr with mode='complete', of a tall matrix,", "Pass mode='reduced'.")
        return call("qr", lambda x: np.linalg.qr(x, "complete"), rule, a, (m, m), (m, n))
    return call("qr", np.linalg.qr, _qr_rule, a, (m, min(m, n)), (min(m, n), n))


def pinv(a: Value, cutoff: Any) -> Any:
    """Returns the pseudoinverse. Singular values up to `cutoff` times the largest count as 0.

    The derivative assumes that they still do after a small change of `a`.
    """

    def rule(da: Any, a: Any, p: Any) -> list[Any]:
        solver = _Truncation("numpy.linalg.pinv", partial(_solve_truncation, cutoff), (type_of(a),))
        kept = solver.apply(da, p, a - a @ p @ a, primal(a))
        across = transposed(kept)
        left, right = p @ transposed(p) @ across, across @ transposed(p) @ p
        return [(left - left @ a @ p) + (right - p @ (a @ right)) - p @ kept @ p]

    return call("pinv", lambda x: np.linalg.pinv(x, cutoff), rule, a, a.shape[:-3:-1])[0]


class _Truncation(HostCall):
    """The tangent z of the truncated matrix (the part of `a` above the cutoff), given a tangent b.

    The truncated matrix stays orthogonal to the dropped part n. So with p as the pseudoinverse, z
    solves z = b + p.T z.T n + n z.T p.T, which is self-adjoint. `a` is only used to solve it.
    """

    takes_stacks = True

    def apply(self, b: Value, p: Value, n: Value, a: Value) -> Any:
        return bind_call(HOST, self, [b, p, n, a])[0]

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        (db, dp, dn, _), (_, p, n, a), (z,) = tangents, operands, results
        pairs = ((x, y) for x, y in ((dp, n), (p, dn)) if x is not None and y is not None)
        terms = [transposed(z @ x) @ y + y @ transposed(x @ z) for x, y in pairs]
        change = reduce(operator.add, terms if db is None else [*terms, db])
        return [self.apply(change, p, n, a)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        (_, p, n, a), (z,) = operands, results
        g = self.apply(cotangents[0], p, n, a)
        gp = None
        if wanted[1]:
            gp = transposed(z) @ n @ transposed(g) + transposed(g) @ n @ transposed(z)
        return [g, gp, z @ p @ g + g @ p @ z if wanted[2] else None, None]


def _solve_truncation(cutoff: Any, b: Array, p: Array, n: Array, a: Array) -> Any:
    """Solves `_Truncation`'s equation. In the SVD's basis it splits into 2 by 2 systems."""
    u, s, vh = np.linalg.svd(a, full_matrices=False)
    is_kept = s > np.asarray(cutoff)[..., None] * s[..., :1]
    dropped, inverse = np.where(is_kept, 0, s), 1 / np.where(is_kept, s, np.inf)
    ratio = dropped[..., None] * inverse[..., None, :]
    ratio, inner = ratio + ratio.mT, u.mT @ b @ vh.mT
    return b + u @ (ratio * (inner.mT + ratio * inner) / (1 - ratio * ratio)) @ vh
