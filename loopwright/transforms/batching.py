"""`vmap`, which maps a function over an axis of its arguments without a loop."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator
from typing import Any

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.control.batching import Batch, Batched
from loopwright.graph.ir.node import Value
from loopwright.numpy._core import tracing
from loopwright.numpy._core.access import peek
from loopwright.numpy._core.arrays import as_result
from loopwright.numpy._core.pytrees import Function, children, tree_map
from loopwright.transforms.leaves import as_user_arrays, checked_value, flatten_reals


def vmap(f: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Returns a function that applies `f` to each example along an axis, and stacks the results.

    `in_axes` is the axis of each positional argument, or None for one that all examples share. It
    is one value for all, or a tuple, whose items may be nested as the arguments are. Keyword
    arguments are mapped along axis 0. `out_axes` places the axis in the results in the same way.

    `f` runs once, and each operation in it works on the whole batch.
    """
    if not callable(f):
        raise LoopwrightError(f"vmap takes a function, got {f!r}.")

    @functools.wraps(f, updated=())
    def batched(*args: Any, **kwargs: Any) -> Any:
        leaves, build = flatten_reals((args, kwargs))
        axes = [*_axes_of(args, in_axes, "in_axes"), *_axes_of(kwargs, 0, "in_axes")]
        given = {n: _examples(leaves[n], d) for n, d in enumerate(axes) if d is not None}
        if len(sizes := {x.shape[0] for x in given.values()}) != 1:
            found = f"the sizes {sorted(sizes)}" if sizes else "none"
            raise LoopwrightError(f"vmap needs mapped axes of one size, got {found}.")
        batch = Batch(*sizes)
        for n, value in given.items():
            leaves[n] = as_result(Batched(batch, value))
        try:
            with tracing.staging():
                own, named = build(iter(leaves))
                result = f(*own, **named)
            outputs, rebuild = flatten_reals(result)
            pairs = zip(outputs, _axes_of(result, out_axes, "out_axes"), strict=True)
            taken = list(given.values())
            return rebuild(_stacked(batch, *pair, taken) for pair in pairs)
        finally:
            batch.is_open = False

    return batched


def _axes_of(tree: Any, axes: Any, what: str) -> Iterator[Any]:
    """Yields the axis of each leaf of `tree`. One axis may stand for a whole part of it."""
    if (parts := children(axes)) is None:
        if axes is not None and not isinstance(axes, numbers.Integral):
            raise LoopwrightError(f"{what} must be made of integers and None, got {axes!r}.")
        yield from (None if x is None else axes for x in flatten_reals(tree)[0])
    elif (own := children(tree)) is None or set(own) != set(parts):
        form = tree_map(lambda _: ..., tree)
        raise LoopwrightError(f"{what} has {axes} for values that are nested as {form}.")
    else:
        for key, part in own.items():
            yield from _axes_of(part, parts[key], what)


def _examples(leaf: Any, axis: int) -> Value:
    value = checked_value(leaf, "each mapped argument")
    if not -value.ndim <= axis < value.ndim:
        raise LoopwrightError(f"vmap cannot map axis {axis} of the shape {value.shape}.")
    return G.moveaxis(value, axis, 0)


def _stacked(batch: Batch, leaf: Any, axis: int | None, inputs: list[Value]) -> Any:
    if axis is None:
        if batch.holds(peek(leaf)):
            raise LoopwrightError("out_axes is None for a result that differs between examples.")
        return leaf
    whole = batch.whole(checked_value(leaf, "each result under vmap"))
    if not -whole.ndim <= axis < whole.ndim:
        raise LoopwrightError(f"out_axes has {axis} for results of the shape {whole.shape}.")
    (array,) = as_user_arrays([G.moveaxis(whole, 0, axis)], inputs)
    inputs.append(whole)  # so that no two results share memory
    return array
