"""Complex moves, sums and products, in terms of the same functions of the parts."""

from __future__ import annotations

import itertools
import operator
from functools import reduce
from typing import Any

import numpy as np

from loopwright.graph.ops.pointwise import root
from loopwright.numpy._complex.rules import rule
from loopwright.numpy._core.arrays import BaseArray, as_result
from loopwright.numpy._core.dispatch import lnp, override_of
from loopwright.numpy._core.operands import UnsupportedError, operand
from loopwright.numpy._core.parts import complex_of, has_complex, parts_of
from loopwright.numpy._core.pytrees import Function
from loopwright.numpy._routines import selection
from loopwright.numpy._routines.products import einsum_view
from loopwright.numpy._routines.reductions import axes_of

# Each is linear in its first argument, with real coefficients.
_LINEAR = """
sum mean cumsum trace copy take take_along_axis repeat tile roll resize delete tril triu diag
diagflat concatenate stack hstack vstack dstack column_stack block
"""
_MULTILINEAR = "dot matmul matvec inner outer tensordot einsum kron cross convolve"
_NOT_LINEAR = {"dtype", "initial"}


def _linear(original: Function, a: Any, *args: Any, **kwargs: Any) -> Any:
    is_cast = any(isinstance(x, type | np.dtype | str) for x in args) or len(args) > 3
    if is_cast or has_complex((args, kwargs)) or not _NOT_LINEAR.isdisjoint(kwargs):
        raise UnsupportedError
    return complex_of(*(override_of(original)(x, *args, **kwargs) for x in parts_of(a)))


def _multilinear(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Sums over each choice of a part from each complex argument."""
    if original in (np.dot, np.outer) and len(args) > 2:
        return override_of(original)(*args[:2], out=args[2])
    if original is np.einsum and (view := einsum_view(*args)) is not None:
        return view
    choices = [list(enumerate(parts_of(x))) if has_complex(x) else [(0, x)] for x in args]
    if "dtype" in kwargs or has_complex(kwargs) or not has_complex(args):
        raise UnsupportedError
    terms: tuple[list[Any], list[Any]] = [], []
    for chosen in itertools.product(*choices):
        powers, own = zip(*chosen, strict=True)
        term, (turns, part) = override_of(original)(*own, **kwargs), divmod(sum(powers), 2)
        terms[part].append(-term if turns % 2 else term)
    return complex_of(*(reduce(operator.add, own) for own in terms))


for _names, _implementation in ((_LINEAR, _linear), (_MULTILINEAR, _multilinear)):
    for _original in (getattr(np, name) for name in _names.split()):
        rule(_original, _original)(_implementation)


@rule(np.array, True, takes_reals=True)
@rule(np.asarray, None, takes_reals=True)
@rule(np.astype, True, takes_reals=True)
def _converted(usual: Any, a: Any, dtype: Any = None, *, copy: Any = ..., ndmin: int = 0) -> Any:
    wanted = None if dtype is None else np.dtype(dtype)
    if not (has_complex(a) or (wanted is not None and wanted.kind == "c")):
        raise UnsupportedError
    is_same = isinstance(a, BaseArray) and (wanted is None or wanted == a.dtype)
    if is_same and not (usual if copy is ... else copy) and a.ndim >= max(ndmin, 1):
        return a
    if wanted is not None and wanted.kind != "c":
        return a != 0 if wanted.kind == "b" else lnp.array(parts_of(a)[0], wanted, ndmin=ndmin)
    own = None if wanted is None else wanted.type().real.dtype
    return complex_of(*(lnp.array(x, own, ndmin=ndmin) for x in parts_of(a)))


rule(np.fill_diagonal)(selection.fill_diagonal)
rule(np.put)(selection.put)


@rule(np.where)
def _where(condition: Any, x: Any, y: Any) -> Any:
    chosen = condition != 0 if has_complex(condition) else condition
    if not has_complex((x, y)):
        return lnp.where(chosen, x, y)
    return complex_of(*map(lnp.where, (chosen, chosen), parts_of(x), parts_of(y)))


@rule(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant") -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedError
    return _linear(np.pad, array, pad_width, mode=mode)


@rule(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    return _linear(np.diff, a, n, axis)


@rule(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return lnp.concatenate([arr, values], axis)


@rule(np.vdot)
def _vdot(a: Any, b: Any) -> Any:
    return lnp.dot(lnp.conjugate(lnp.ravel(a)), lnp.ravel(b))


@rule(np.vecdot)
def _vecdot(x1: Any, x2: Any) -> Any:
    return _multilinear(np.vecdot, lnp.conjugate(x1), x2)


@rule(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    return _multilinear(np.correlate, a, lnp.conjugate(v), mode)


@rule(np.var, lambda x: x)
@rule(np.std, lambda x: as_result(root(operand(x))))
def _spread(
    finish: Function, a: Any, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False
) -> Any:
    real, imag = (lnp.var(x, axis, ddof=ddof, keepdims=keepdims) for x in parts_of(a))
    return finish(real + imag) if real.size < np.size(a) else real + imag


@rule(np.prod, np.multiply)
@rule(np.max, np.maximum)
@rule(np.amax, np.maximum)
@rule(np.min, np.minimum)
@rule(np.amin, np.minimum)
def _by_halves(join: Function, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """Reduces by joining one half of an axis with the other, until one element is left."""
    axes = axes_of(axis, (a := lnp.asarray(a)).ndim)
    if not a.size:
        raise UnsupportedError
    for d in axes:
        while (half := a.shape[d] // 2) > 0:
            first, second, rest = lnp.split(a, [half, 2 * half], d)
            a = lnp.concatenate([join(first, second), rest], d)
    return (a if keepdims else lnp.squeeze(a, axes)).copy()[()]
