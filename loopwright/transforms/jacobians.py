"""Whole Jacobians and Hessians, as `vmap` of `jvp` or of `vjp` over a basis."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.numpy._core.operands import as_array
from loopwright.numpy._core.parts import has_complex
from loopwright.numpy._core.pytrees import Function, flatten
from loopwright.transforms.batching import vmap
from loopwright.transforms.grad import Positions, jvp, vjp


def jacfwd(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Returns a function for the Jacobian of `f`, in forward mode. It suits few inputs.

    For each array of the result, the Jacobian has a block for each array of the argument, whose
    shape is the first's followed by the second's. A tuple of `argnums` gives a tuple of Jacobians.
    With `has_aux`, `f` returns `(result, more)`, and the new function `(Jacobian, more)`.
    """

    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, point = _of_one(f, argnums, has_aux, args, kwargs)
        inputs, build = flatten(point)
        _require_real(inputs, holomorphic, "jacfwd needs real arguments")

        def column(*tangents: Any) -> Any:
            return jvp(function, [point], [build(iter(tangents))], has_aux=True)[1:]

        columns, more = vmap(column, out_axes=(-1, None))(*_basis(inputs))
        outputs, rebuild = flatten(columns)
        found = rebuild(build(_blocks(x, inputs, x.ndim - 1)) for x in outputs)
        return (found, more) if has_aux else found

    return jacobian


def jacrev(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Like `jacfwd`, in reverse mode. It suits few results."""

    @functools.wraps(f, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        function, point = _of_one(f, argnums, has_aux, args, kwargs)
        result, pullback, more = vjp(function, point, has_aux=True)
        outputs, rebuild = flatten(result)
        _require_real(outputs, holomorphic, "jacrev needs real results")
        rows, build = flatten(vmap(lambda *x: pullback(rebuild(iter(x)))[0])(*_basis(outputs)))
        blocks = [_blocks(x, outputs, 0) for x in rows]
        found = rebuild(build(map(next, blocks)) for _ in outputs)
        return (found, more) if has_aux else found

    return jacobian


jacobian = jacrev


def hessian(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Returns a function for the second derivatives of `f`. It is `jacfwd` of `jacrev`."""
    return jacfwd(jacrev(f, argnums, has_aux, holomorphic), argnums, has_aux, holomorphic)


def _require_real(leaves: list[Any], holomorphic: bool, need: str) -> None:
    if has_complex(leaves) and not holomorphic:
        raise LoopwrightError(f"{need}, unless you promise holomorphic=True.")


def _of_one(
    f: Function, argnums: Any, has_aux: bool, args: Sequence[Any], kwargs: Any
) -> tuple[Function, Any]:
    """Returns `f` as a function from one pytree to `(result, more)`, and that pytree."""
    is_many = isinstance(argnums, list | tuple)
    positions = argnums if is_many else [argnums]
    if not all(isinstance(n, int) and -len(args) <= n < len(args) for n in positions):
        raise LoopwrightError(f"argnums is {argnums}, but {len(args)} arguments are positional.")
    if len(places := dict.fromkeys(n % len(args) for n in positions)) < len(positions):
        raise LoopwrightError(f"argnums names an argument twice: {argnums}.")

    def function(point: Any) -> Any:
        own = dict(zip(places, point if is_many else [point], strict=True))
        result = f(*(own.get(n, x) for n, x in enumerate(args)), **kwargs)
        return result if has_aux else (result, None)

    return function, tuple(args[n] for n in places) if is_many else args[positions[0]]


def _basis(leaves: Sequence[Any]) -> Iterator[Any]:
    """Yields each leaf's part of all the unit vectors."""
    arrays = list(map(as_array, leaves))
    *starts, total = itertools.accumulate((x.size for x in arrays), initial=0)
    for x, start in zip(arrays, starts, strict=True):
        yield np.eye(total, x.size, -start, x.dtype).reshape(total, *x.shape)


def _blocks(x: Any, leaves: Sequence[Any], axis: int) -> Iterator[Any]:
    """Cuts the axis of `x` that runs over all unit vectors into the shapes of `leaves`."""
    start = 0
    for leaf in map(as_array, leaves):
        part = x[(*[slice(None)] * axis, slice(start, start := start + leaf.size))]
        yield part.reshape((*x.shape[:axis], *leaf.shape, *x.shape[axis + 1 :]))[()]
