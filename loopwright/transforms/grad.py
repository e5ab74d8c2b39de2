"""`grad`, `vjp` and `jvp`, for Python functions of arrays and pytrees."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.modes import Forward, Tape
from loopwright.graph.ir.node import Value, as_value, is_float
from loopwright.graph.ir.tracers import Mode, Tracer, primal
from loopwright.numpy._core import arrays, tracing
from loopwright.numpy._core.access import peek, value_of
from loopwright.numpy._core.arrays import BaseArray, Role, role_of
from loopwright.numpy._core.parts import is_complex
from loopwright.numpy._core.placement import placed
from loopwright.numpy._core.pytrees import Function, tree_map
from loopwright.numpy._core.tracing import Borrow, Deferred, current_recorder
from loopwright.transforms.aliasing import AliasCheck
from loopwright.transforms.leaves import (
    as_user_arrays,
    checked_seed,
    checked_value,
    conjugated,
    copy_of,
    flatten_reals,
    reals_like,
    untraced,
)

Positions = int | Sequence[int]


def grad(
    f: Function, argnum: Positions = 0, *, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Returns a function that takes the arguments of `f`, and gives its scalar result's gradient.

    The gradient is with respect to the argument at position `argnum`. That may be an array, a
    float, or nested lists, tuples, dicts and dataclasses of them, and the gradient has the same
    structure. A list of positions gives a list of gradients. With `has_aux`, `f` returns `(loss,
    more)`, and the new function returns `(gradient, more)`. The result must be real, unless you
    promise that `f` is `holomorphic`.
    """
    return _differentiated(f, argnum, has_aux, False, holomorphic)


def grad_and_loss(f: Function, argnum: Positions = 0, *, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns a pair: the gradient, and what `f` returns."""
    return _differentiated(f, argnum, has_aux, has_loss=True)


def value_and_grad(
    f: Function, argnums: Positions = 0, has_aux: bool = False, holomorphic: bool = False
) -> Function:
    """Like `grad_and_loss`, in JAX's order: the new function returns `(result, gradient)`."""
    both = _differentiated(f, argnums, has_aux, True, holomorphic)

    @functools.wraps(f, updated=())
    def swapped(*args: Any, **kwargs: Any) -> Any:
        gradient, result = both(*args, **kwargs)
        return result, tuple(gradient) if isinstance(argnums, list | tuple) else gradient

    return swapped


def _differentiated(
    f: Function, argnum: Positions, has_aux: bool, has_loss: bool, holomorphic: bool = False
) -> Function:
    positions: list[Any] = list(argnum) if isinstance(argnum, list | tuple) else [argnum]
    if not callable(f) or not all(isinstance(n, numbers.Integral) for n in positions):
        raise LoopwrightError(f"expected a function and positions, got {f!r} and {argnum!r}.")

    def derivative(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= n < len(args) for n in positions):
            raise LoopwrightError(f"argnum is {argnum}, but {len(args)} arguments are positional.")
        places, tape = sorted({n % len(args) for n in positions}), Tape()
        leaves, build = flatten_reals([args[n] for n in places])
        with _borrowing() as borrow:
            with _differentiating(tape, borrow):
                inputs = list(map(tape.input, _differentiable(leaves)))
                with _traced_arguments(leaves, inputs) as traced:
                    own = dict(zip(places, build(traced), strict=True))
                    result = f(*(own.get(n, x) for n, x in enumerate(args)), **kwargs)
                loss = _loss(result, has_aux, holomorphic)
            found = _backward(tape, [loss], [np.ones(loss.shape, loss.dtype)], inputs, is_last=True)
        gradients = dict(zip(places, conjugated(build(as_user_arrays(found))), strict=True))
        listed = [gradients[n % len(args)] for n in positions]
        wanted = listed if isinstance(argnum, list | tuple) else listed[0]
        if not (has_loss or has_aux):
            return wanted
        return wanted, tree_map(untraced, result if has_loss else result[1])

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if (recorder := current_recorder()) and not tracing.is_transforming():
            return recorder.derivative(f, derivative, args, kwargs)
        return derivative(*args, **kwargs)

    return gradient


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `f(*primals)`, and a function from its cotangent to a tuple of primal cotangents.

    With `has_aux`, `f` returns `(result, more)`, and `more` comes third.
    """
    (leaves, build), tape = flatten_reals(primals), Tape()
    with _differentiating(tape, Borrow()):  # the borrow never ends, as `pullback` may be kept
        inputs = list(map(tape.input, _differentiable(leaves)))
        with _traced_arguments(leaves, inputs) as traced:
            result, *more = _parts(f(*build(traced)), has_aux)
        outputs = [checked_value(x, "a result") for x in flatten_reals(result)[0]]
    result = tree_map(untraced, result)

    def pullback(cotangent: Any) -> Any:
        pairs = zip(
            outputs, reals_like(result, conjugated(cotangent), "the cotangent"), strict=True
        )
        given = [checked_seed(x, g, "cotangent") for x, g in pairs]
        found = _backward(tape, outputs, given, inputs, is_last=False)
        return conjugated(build(as_user_arrays(found, given)))

    return result, pullback, *tree_map(untraced, more)


def jvp(
    f: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `f(*primals)` and its derivative along `tangents`, a tuple with one per primal.

    With `has_aux`, `f` returns `(result, more)`, and `more` comes third.
    """
    if not (isinstance(primals, list | tuple) and isinstance(tangents, list | tuple)):
        raise LoopwrightError("jvp takes a tuple of arguments, and a tuple of their tangents.")
    (leaves, build), mode = flatten_reals(primals), Forward()
    with _borrowing() as borrow, _differentiating(mode, borrow):
        values = _differentiable(leaves)
        pairs = zip(values, reals_like(primals, tangents, "the tangents"), strict=True)
        given = [checked_seed(x, t, "tangent") for x, t in pairs]
        with _traced_arguments(leaves, list(map(mode.input, values, given))) as traced:
            result, *more = _parts(f(*build(traced)), has_aux)
        outputs, rebuild = flatten_reals(result)
        _, found = mode.close([checked_value(x, "a result") for x in outputs])
    return (
        tree_map(untraced, result),
        rebuild(as_user_arrays(found, given)),
        *tree_map(untraced, more),
    )


def stop_gradient(x: Any) -> Any:
    """Returns `x`, an array or a pytree, as a constant that no derivative flows through."""

    def stopped(leaf: Any) -> Any:
        return copy_of(leaf, primal(value_of(leaf))) if isinstance(leaf, BaseArray) else leaf

    return tree_map(stopped, x)


def _backward(
    tape: Tape, outputs: list[Value], cotangents: list[Value], inputs: list[Tracer], is_last: bool
) -> list[Value]:
    recorder = None if tracing.is_staging() else current_recorder()
    found = recorder.record_backward(tape, outputs, cotangents, inputs) if recorder else None
    if found is None:
        return tape.pull(outputs, cotangents, inputs, is_last)
    if is_last:
        tape.entries.clear()
    return found


@contextmanager
def _borrowing() -> Iterator[Borrow]:
    try:
        yield (borrow := Borrow())
    finally:
        borrow.is_over = True


@contextmanager
def _differentiating(mode: Mode, borrow: Borrow) -> Iterator[None]:
    state = tracing.current_state() or tracing.TraceState()
    if not state.modes and (recorder := current_recorder()):
        recorder.note_tape()
    try:
        with tracing.updated_state(modes=(*state.modes, mode), borrow=state.borrow or borrow):
            yield
    finally:
        mode.is_open = False


@contextmanager
def _traced_arguments(leaves: Sequence[Any], tracers: Sequence[Tracer]) -> Iterator[Iterator[Any]]:
    """Yields the arrays that the function gets for `leaves`, each with an `AliasCheck`."""
    traced, checks = list(map(arrays.tracer_like, leaves, tracers)), {}
    for leaf, tracer, array in zip(leaves, tracers, traced, strict=True):
        if isinstance(primal(tracer), np.ndarray | Deferred) and role_of(leaf) is Role.ARRAY:
            checks[array._storage] = check = AliasCheck(functools.partial(peek, leaf), tracer.value)
            array._storage.on_read = check.on_read
    try:
        yield iter(traced)
        for check in checks.values():
            check.at_end()
    finally:
        for storage in checks:
            storage.on_read = None


def _differentiable(leaves: Sequence[Any]) -> list[Value]:
    are_arrays = [type(x) is np.ndarray or isinstance(x, BaseArray) for x in leaves]
    if any(are_arrays) and (recorder := current_recorder()):
        recorder.should_record(grad, leaves[are_arrays.index(True)].size)
    values = [
        as_value(placed(x) if is_array else checked_value(x, "each argument to differentiate by"))
        for x, is_array in zip(leaves, are_arrays, strict=True)
    ]
    if wrong := [x.dtype for x in values if not is_float(x.dtype)]:
        raise LoopwrightError(
            f"cannot differentiate by a value of type {wrong[0]}. Make it a float, as in 2.0."
        )
    return values


def _parts(result: Any, has_aux: bool) -> Sequence[Any]:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise LoopwrightError("with has_aux, the function must return a pair: (loss, more).")
    return result if has_aux else [result]


def _loss(result: Any, has_aux: bool, holomorphic: bool) -> Value:
    if is_complex(given := _parts(result, has_aux)[0]) and not holomorphic:
        raise LoopwrightError(
            "grad needs a function with a real result, and this one's is complex.\n"
            "  Take np.real or np.abs of it, or pass holomorphic=True."
        )
    loss = checked_value(
        given.real if is_complex(given) else given, "the result of a function under grad"
    )
    if loss.size != 1:
        raise LoopwrightError(
            f"grad needs a function that returns one number, and this one returns the shape "
            f"{loss.shape}.\n  Sum it, or use lw.vjp."
        )
    return loss
