"""Functions that are shorthand for others, which then convert and check the arguments."""

from __future__ import annotations

import inspect

import numpy as np

from loopwright.numpy._core.dispatch import implements, lnp
from loopwright.numpy._core.operands import as_array
from loopwright.numpy._core.pytrees import Function

_VIEWS: dict[Function, Function] = {
    np.flipud: lambda m: lnp.flip(m, 0),
    np.fliplr: lambda m: lnp.flip(m, 1),
    np.dsplit: lambda ary, indices_or_sections: lnp.split(ary, indices_or_sections, 2),
    np.unstack: lambda x, *, axis=0: tuple(lnp.moveaxis(x, axis, 0)),
    np.linalg.diagonal: lambda x, *, offset=0: lnp.diagonal(x, offset, -2, -1),
}

_OTHERS: dict[Function, Function] = {
    np.asanyarray: lambda a, dtype=None, order=None: lnp.array(a, dtype, copy=None, order=order),
    np.ascontiguousarray: lambda a, dtype=None: lnp.array(a, dtype, copy=None, order="C", ndmin=1),
    np.asfortranarray: lambda a, dtype=None: lnp.array(a, dtype, copy=None, order="F", ndmin=1),
    np.real: lambda val: as_array(val),
    np.fix: lambda x: lnp.trunc(x),
    np.isposinf: lambda x: as_array(x) == np.inf,
    np.isneginf: lambda x: as_array(x) == -np.inf,
    np.append: lambda arr, values, axis=None: lnp.concatenate([arr, values], axis),
    np.dstack: lambda tup: lnp.concatenate([lnp.atleast_3d(x) for x in tup], 2),
    np.compress: lambda condition, a, axis=None: lnp.take(a, lnp.flatnonzero(condition), axis),
    np.extract: lambda condition, arr: lnp.take(arr, lnp.flatnonzero(condition)),
    np.linalg.eigvalsh: lambda a, UPLO="L": lnp.linalg.eigh(a, UPLO)[0],
    np.linalg.svdvals: lambda x: lnp.linalg.svd(x, compute_uv=False),
    np.linalg.matmul: lambda x1, x2: lnp.matmul(x1, x2),
    np.linalg.tensordot: lambda x1, x2, *, axes=2: lnp.tensordot(x1, x2, axes),
    np.linalg.cross: lambda x1, x2, *, axis=-1: lnp.cross(x1, x2, axis=axis),
    np.linalg.trace: lambda x, *, offset=0, dtype=None: lnp.trace(x, offset, -2, -1, dtype),
}

for _original, _meaning in (_VIEWS | _OTHERS).items():
    _count = len(inspect.signature(_meaning).parameters)
    implements(_original, arrays=_count, is_view=_original in _VIEWS)(_meaning)
