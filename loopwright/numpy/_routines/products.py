"""Sums of products, and the diagonals and triangles of matrices."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from loopwright import graph as G
from loopwright.graph.ir.node import Value
from loopwright.graph.ops.products import contract
from loopwright.numpy._core.access import viewed
from loopwright.numpy._core.arrays import BaseArray
from loopwright.numpy._core.dispatch import ArrayLike, AsArray, implements, lnp
from loopwright.numpy._core.formulas import allowing_bools, matrix_product
from loopwright.numpy._core.operands import UnsupportedError, common_values
from loopwright.numpy._core.views import Taken, Transposed


def _contracted(x: Value, y: Value, these: Any, those: Any) -> Value:
    first, second = normalize_axis_tuple(these, x.ndim), normalize_axis_tuple(those, y.ndim)
    if [x.shape[d] for d in first] != [y.shape[d] for d in second]:
        raise ValueError(f"axes {first} of {x.shape} do not match axes {second} of {y.shape}.")
    left = list(range(x.ndim))
    right = [first[second.index(d)] if d in second else x.ndim + d for d in range(y.ndim)]
    kept = [n for n in (*left, *right) if n not in first]

    def product(a: Value, b: Value) -> Value:
        if first:
            return contract(a, left, b, right, kept)
        return G.multiply(G.reshape(a, a.shape + (1,) * b.ndim), b)

    return allowing_bools(product)(x, y)  # type: ignore[no-any-return]


@implements(np.dot, arrays=2)
def dot(a: Any, b: Any) -> Any:
    x, y = common_values(a, b)
    if x.ndim == y.ndim == 2:
        return matrix_product(x, y)
    return _contracted(x, y, *((-1, -min(y.ndim, 2)) if x.ndim and y.ndim else ((), ())))


@implements(np.inner, arrays=2)
def inner(a: Any, b: Any) -> Any:
    x, y = common_values(a, b)
    return _contracted(x, y, *((-1, -1) if x.ndim and y.ndim else ((), ())))


@implements(np.vdot, 0, arrays=2)
@implements(np.outer, (), arrays=2)
def of_flattened(summed_axes: Any, a: Any, b: Any) -> Any:
    x, y = (G.reshape(x, x.size) for x in common_values(a, b))
    return _contracted(x, y, summed_axes, summed_axes)


@implements(np.tensordot, arrays=2)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    x, y = common_values(a, b)
    return _contracted(x, y, *(axes if np.iterable(axes) else (range(-axes, 0), range(axes))))


def einsum_view(*operands: Any) -> Any:
    """Returns the view that NumPy gives for one operand and no sum, such as a diagonal. Or None."""
    place = int(isinstance(operands[0], str))
    if len(operands) not in (2, 3 - place) or not isinstance(x := operands[place], BaseArray):
        return None
    # The stride of each axis of NumPy's result has a bit for each axis that it runs along.
    rank, given = len(x.shape), list(operands)
    memory = np.zeros(1 << rank, bool)
    given[place] = np.ndarray((2,) * rank, bool, memory, 0, [1 << d for d in range(rank)])
    if not (rank and np.may_share_memory(model := np.einsum(*given), memory)):
        return None
    groups = [[d for d in range(rank) if stride >> d & 1] for stride in model.strides]
    if len(groups) == rank:
        return viewed(x, Transposed(tuple(d for (d,) in groups)))
    if any(len({x.shape[d] for d in own}) > 1 for own in groups):
        return None
    grids = np.ix_(*(np.arange(x.shape[own[0]]) for own in groups))
    indices = {d: grid for own, grid in zip(groups, grids, strict=True) for d in own}
    return viewed(x, Taken(tuple(indices[d] for d in range(rank)), 0))


@implements(np.einsum, arrays=0)
def einsum(*operands: ArrayLike, dtype: Any = None, optimize: Any = False) -> Any:
    if dtype is None and (view := einsum_view(*operands)) is not None:
        return view
    if isinstance(operands[0], str):
        subscripts, arrays = operands[0], operands[1:]
    else:  # each operand is followed by a list of its labels
        letters = string.ascii_uppercase + string.ascii_lowercase
        lists = [*operands[1::2], *operands[-1:][: len(operands) % 2]]
        words = ["".join("..." if n is ... else letters[n] for n in own) for own in lists]
        arrays = operands[: len(operands) // 2 * 2 : 2]
        subscripts = "->".join([",".join(words[: len(arrays)]), *words[len(arrays) :]])
    values = common_values(*arrays, dtype=dtype)
    return allowing_bools(lambda *xs: G.einsum(subscripts.replace(" ", ""), *xs))(*values)


@implements(np.kron)
def kron(a: AsArray, b: AsArray) -> Any:
    first, second = ((1,) * (max(a.ndim, b.ndim) - x.ndim) + x.shape for x in (a, b))
    slow = a.reshape([n for extent in first for n in (extent, 1)])
    fast = b.reshape([n for extent in second for n in (1, extent)])
    return (slow * fast).reshape(list(map(math.prod, zip(first, second, strict=True))))


@implements(np.cross, arrays=2)
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = lnp.unstack(a, axis=axisa), lnp.unstack(b, axis=axisb)
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    if not len(u) == len(v) == 3:
        raise UnsupportedError
    return lnp.stack([u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2] for n in range(3)], axisc)


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return lnp.sum(lnp.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.diag, is_view=True)
def diag(v: AsArray, k: int = 0) -> Any:
    if v.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, got the shape {v.shape}.")
    return lnp.diagflat(v, k) if v.ndim == 1 else lnp.diagonal(v, k)


@implements(np.diagflat)
def diagflat(v: Value, k: int = 0) -> Any:
    row = G.pad(G.reshape(v, v.size), [(max(k, 0), max(-k, 0))])
    return G.where(np.eye(row.size, k=k, dtype=bool), row, np.zeros((), v.dtype))


@implements(np.tril, True)
@implements(np.triu, False)
def triangle(is_lower: bool, m: Value, k: int = 0) -> Any:
    rows, columns = (m.shape * 2)[-2:]  # a vector is repeated as each row of a square matrix
    mask = np.tri(rows, columns, k - (not is_lower), bool)
    return G.where(mask if is_lower else ~mask, m, np.zeros((), m.dtype))
