"""The determinant, with derivatives of every order at every matrix, singular ones included."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.graph.ir.node import HOST, Array, Value, bind_call, type_of
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._routines.lapack import call


def det(a: Value) -> Any:
    def rule(da: Any, a: Value, _: Value) -> list[Any]:
        return [G.sum(_cofactors(a) * da, (-2, -1))]

    return call("det", np.linalg.det, rule, a, ())[0]


def _cofactors(a: Value, *directions: Value) -> Any:
    """Returns the gradient of the determinant, differentiated once along each of `directions`."""
    routine = _Cofactors("numpy.linalg.det", _evaluate, (type_of(a),))
    return bind_call(HOST, routine, [a, *directions])[0]


class _Cofactors(HostCall):
    """The host call behind `_cofactors`. A tangent or a cotangent just adds one more direction."""

    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        terms = (_along(t, n, operands) for n, t in enumerate(tangents) if t is not None)
        return [functools.reduce(operator.add, terms)]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        return [_along(cotangents[0], n, operands) if w else None for n, w in enumerate(wanted)]


def _along(change: Value, n: int, operands: Sequence[Value]) -> Any:
    """Returns the derivative of `_cofactors(*operands)` as operand `n` moves along `change`.

    The result is linear in each direction, so for n > 0, `change` just replaces that operand.
    """
    return _cofactors(*(x for m, x in enumerate(operands) if m != n or not n), change)


def _evaluate(a: Array, *directions: Array) -> Array:
    if len(directions) >= a.shape[-1]:  # a determinant is a polynomial of that degree
        return np.zeros_like(a)
    u, s, vh = np.linalg.svd(a.astype(np.float64))
    if directions:
        inner = _of_diagonal(s, [u.mT @ e @ vh.mT for e in directions]).mT
    else:
        eye = np.eye(s.shape[-1], dtype=bool)
        inner = np.where(eye, np.where(eye, 1, s[..., None, :]).prod(-1)[..., None], 0)
    sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
    return (sign * u @ inner @ vh).astype(a.dtype)  # type: ignore[no-any-return]


def _of_diagonal(s: Array, directions: Sequence[Array]) -> Any:
    """Returns the adjugate's derivative at diag(s), without dividing by a small singular value.

    With z added to the k smallest values, the result is a polynomial of degree k in z. Its value at
    0 is therefore its mean over k + 1 points on a circle, where the matrix is far from singular.
    """
    k = len(directions) + 1
    large, small = s[..., :-k], s[..., -k:]
    least = large.min(-1, keepdims=True, initial=np.inf)
    radius = 2 * np.where(least == 0, 1, least)  # with k + 1 zeros, the product below is 0 anyway
    of_large = radius / np.where(large == 0, 1, large)
    total: Any = 0
    for z in np.exp(2j * np.pi * np.arange(k + 1) / (k + 1)):
        shifted = small / radius + z
        inverse = np.concatenate([of_large, 1 / shifted], -1)
        total += shifted.prod(-1)[..., None, None] * _over_determinant(inverse, directions)
    return large.prod(-1)[..., None, None] * total.real / (k + 1)


def _over_determinant(inverse: Array, directions: Sequence[Array]) -> Any:
    """Returns the adjugate's derivative divided by det(A), for a diagonal A with that `inverse`.

    It applies the product rule to A adj(A) = det(A) I. `found` has the derivative along each subset
    of the directions.
    """
    eye, count = np.eye(inverse.shape[-1]), len(directions)
    found = {frozenset[int](): inverse[..., None] * eye}
    for size in range(1, count + 1):
        for subset in map(frozenset, combinations(range(count), size)):
            terms = [directions[n] @ found[subset - {n}] for n in subset]
            of_determinant = np.linalg.trace(terms[0])[..., None, None]
            found[subset] = inverse[..., None] * (of_determinant * eye - sum(terms))
    return found[frozenset(range(count))]
