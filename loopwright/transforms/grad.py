"""`grad`, `vjp`, `jvp` and custom derivative rules, for Python functions of arrays and pytrees."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.modes import Forward, Tape
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.ir.node import Traced, Value, as_value, is_float
from loopwright.graph.ir.tracers import Mode, Tangents, Tracer, primal
from loopwright.numpy._core import arrays, tracing
from loopwright.numpy._core.access import peek, value_of
from loopwright.numpy._core.arrays import BaseArray, Role, as_result, new_array, role_of
from loopwright.numpy._core.operands import check_subclass
from loopwright.numpy._core.placement import placed
from loopwright.numpy._core.pytrees import Function, flatten, flatten_like, tree_map
from loopwright.numpy._core.tracing import Borrow, Deferred, current_recorder
from loopwright.transforms.aliasing import AliasCheck

Positions = int | Sequence[int]


def grad(f: Function, argnum: Positions = 0, *, has_aux: bool = False) -> Function:
    """Returns a function that takes the arguments of `f`, and gives its scalar result's gradient.

    The gradient is with respect to the argument at position `argnum`. That may be an array, a
    float, or nested lists, tuples, dicts and dataclasses of them, and the gradient has the same
    structure. A list of positions gives a list of gradients. With `has_aux`, `f` returns `(loss,
    more)`, and the new function returns `(gradient, more)`.
    """
    return _differentiated(f, argnum, has_aux, has_loss=False)


def grad_and_loss(f: Function, argnum: Positions = 0, *, has_aux: bool = False) -> Function:
    """Like `grad`, but the new function returns a pair: the gradient, and what `f` returns."""
    return _differentiated(f, argnum, has_aux, has_loss=True)


def _differentiated(f: Function, argnum: Positions, has_aux: bool, has_loss: bool) -> Function:
    positions: list[Any] = list(argnum) if isinstance(argnum, list | tuple) else [argnum]
    if not callable(f) or not all(isinstance(n, numbers.Integral) for n in positions):
        raise LoopwrightError(f"expected a function and positions, got {f!r} and {argnum!r}.")

    def derivative(*args: Any, **kwargs: Any) -> Any:
        if not all(-len(args) <= n < len(args) for n in positions):
            raise LoopwrightError(f"argnum is {argnum}, but {len(args)} arguments are positional.")
        places, tape = sorted({n % len(args) for n in positions}), Tape()
        leaves, build = flatten([args[n] for n in places])
        with _borrowing() as borrow:
            with _differentiating(tape, borrow):
                inputs = list(map(tape.input, _differentiable(leaves)))
                with _traced_arguments(leaves, inputs) as traced:
                    own = dict(zip(places, build(traced), strict=True))
                    result = f(*(own.get(n, x) for n, x in enumerate(args)), **kwargs)
                loss = _loss(result, has_aux)
            found = _backward(tape, [loss], [np.ones(loss.shape, loss.dtype)], inputs, is_last=True)
        gradients = dict(zip(places, build(_as_user_arrays(found)), strict=True))
        listed = [gradients[n % len(args)] for n in positions]
        wanted = listed if isinstance(argnum, list | tuple) else listed[0]
        if not (has_loss or has_aux):
            return wanted
        return wanted, tree_map(_untraced, result if has_loss else result[1])

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        if (recorder := current_recorder()) and not tracing.is_differentiating():
            return recorder.derivative(f, derivative, args, kwargs)
        return derivative(*args, **kwargs)

    return gradient


def vjp(f: Function, *primals: Any) -> tuple[Any, Function]:
    """Returns `f(*primals)`, and a function from its cotangent to a tuple of primal cotangents."""
    (leaves, build), tape = flatten(primals), Tape()
    with _differentiating(tape, Borrow()):  # the borrow never ends, as `pullback` may be kept
        inputs = list(map(tape.input, _differentiable(leaves)))
        with _traced_arguments(leaves, inputs) as traced:
            result = f(*build(traced))
        outputs = [_value(x, "a result") for x in flatten(result)[0]]
    result = tree_map(_untraced, result)

    def pullback(cotangent: Any) -> Any:
        pairs = zip(outputs, flatten_like(result, cotangent, "the cotangent"), strict=True)
        given = [_seed(x, g, "cotangent") for x, g in pairs]
        return build(_as_user_arrays(_backward(tape, outputs, given, inputs, is_last=False), given))

    return result, pullback


def jvp(f: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Returns `f(*primals)` and its derivative along `tangents`, a tuple with one per primal."""
    if not (isinstance(primals, list | tuple) and isinstance(tangents, list | tuple)):
        raise LoopwrightError("jvp takes a tuple of arguments, and a tuple of their tangents.")
    (leaves, build), mode = flatten(primals), Forward()
    with _borrowing() as borrow, _differentiating(mode, borrow):
        values = _differentiable(leaves)
        pairs = zip(values, flatten_like(primals, tangents, "the tangents"), strict=True)
        given = [_seed(x, t, "tangent") for x, t in pairs]
        with _traced_arguments(leaves, list(map(mode.input, values, given))) as traced:
            result = f(*build(traced))
        outputs, rebuild = flatten(result)
        _, found = mode.close([_value(x, "a result") for x in outputs])
    return tree_map(_untraced, result), rebuild(_as_user_arrays(found, given))


def stop_gradient(x: Any) -> Any:
    """Returns `x`, an array or a pytree, as a constant that no derivative flows through."""

    def stopped(leaf: Any) -> Any:
        return _copy_of(leaf, primal(value_of(leaf))) if isinstance(leaf, BaseArray) else leaf

    return tree_map(stopped, x)


class CustomFunction:
    """A decorator that replaces a function's derivatives with rules of your own.

    ```python
    @lw.custom_derivative
    def product(x, y):
        return x * y

    product.defvjp(lambda g, result, x, y: (g * y, g * x))
    product.defjvp(lambda tangents, result, x, y: tangents[0] * y + x * tangents[1])
    ```

    The rules give or take a value for each positional argument, where None is zero. The body is
    never differentiated, so it may call any library. Rules that are written with
    `loopwright.numpy` can be differentiated in turn.
    """

    def __init__(self, f: Function) -> None:
        functools.update_wrapper(self, f)
        self.function, self.name = f, getattr(f, "__name__", repr(f))
        self.rules: dict[str, Function] = {}

    def defvjp(self, rule: Function) -> Function:
        """Sets the rule for `grad` and `vjp`: `rule(cotangent, result, *args, **kwargs)`.

        The rule returns a cotangent for each argument, in a tuple unless there is only one.
        """
        self.rules["vjp"] = rule
        return rule

    def defjvp(self, rule: Function) -> Function:
        """Sets the rule for `jvp`: `rule(tangents, result, *args, **kwargs)`.

        It returns the tangent of the result.
        """
        self.rules["jvp"] = rule
        return rule

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, build = flatten(args)
        values = [value_of(x) for x in leaves]
        if not (tracers := [x for x in values if type(x) is Tracer]):
            return self.function(*args, **kwargs)
        mode = max(tracers, key=lambda x: x.level).mode
        operands, notes = mode.unwrapped(values)
        below = (
            x
            for x in (tracing.current_state() or tracing.TraceState()).modes
            if x.level < mode.level
        )
        with tracing.updated_state(modes=tuple(below)):
            result = self(*build(map(_copy_of, leaves, operands)), **kwargs)
        outputs, rebuild = flatten(result)
        results = [_value(x, f"a result of {self.name}") for x in outputs]
        if any(isinstance(x, Traced) and x.level >= mode.level for x in results):
            raise LoopwrightError(
                f"{self.name} has rules of its own, so each array that it is differentiated by "
                "must be a positional argument."
            )
        call = _CustomCall(self, build(map(_copy_of, leaves, operands)), kwargs, result)
        return rebuild(map(_copy_of, outputs, mode.wrap_results(call, notes, operands, results)))


custom_derivative = CustomFunction


class _CustomCall:
    """One call of a `CustomFunction`, as a tape or forward mode sees it."""

    has_effects = False

    def __init__(self, function: CustomFunction, args: Any, kwargs: Any, result: Any) -> None:
        self.function, self.args, self.kwargs, self.result = function, args, kwargs, result

    def jvp(self, tangents: Tangents, operands: Sequence[Value], results: Any) -> Tangents:
        found = self._by_rule("jvp", _with_zeros(self.args, operands, tangents))
        leaves = flatten_like(self.result, found, "what a jvp rule returns")
        return list(map(self._checked, results, leaves))

    def vjp(self, cotangents: Tangents, operands: Any, results: Any, wanted: Any) -> Tangents:
        found = self._by_rule("vjp", _with_zeros(self.result, results, cotangents))
        is_bare = len(self.args) == 1 and not (isinstance(found, tuple) and len(found) == 1)
        each = (found,) if is_bare else found
        if not isinstance(each, list | tuple) or len(each) != len(self.args):
            raise LoopwrightError(
                f"the vjp rule of {self.function.name} must return a value for each of its "
                f"{len(self.args)} arguments."
            )
        leaves = []
        for arg, own in zip(self.args, each, strict=True):
            given = tree_map(lambda _: None, arg) if own is None else own
            leaves += flatten_like(arg, given, "a cotangent")
        triples = zip(operands, leaves, wanted, strict=True)
        return [self._checked(x, leaf) if is_wanted else None for x, leaf, is_wanted in triples]

    def _by_rule(self, mode: str, seeds: Any) -> Any:
        if mode not in self.function.rules:
            name = self.function.name
            raise LoopwrightError(f"{name} has no {mode} rule. Give it one with {name}.def{mode}.")
        return self.function.rules[mode](seeds, self.result, *self.args, **self.kwargs)

    def _checked(self, value: Value, given: Any) -> Value | None:
        what = f"derivative from the rule of {self.function.name}"
        return None if given is None else _seed(value, given, what)


def _with_zeros(tree: Any, values: Sequence[Any], seeds: Tangents) -> Any:
    """Returns `seeds` in the structure of `tree`, with zeros for the floats that have none."""
    zeros = (zeros_like(x) if hasattr(x, "dtype") and is_float(x.dtype) else None for x in values)
    own = (zero if seed is None else seed for zero, seed in zip(zeros, seeds, strict=True))
    return flatten(tree)[1](None if x is None else as_result(_fresh(x)) for x in own)


def _backward(
    tape: Tape, outputs: list[Value], cotangents: list[Value], inputs: list[Tracer], is_last: bool
) -> list[Value]:
    recorder = current_recorder()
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


def _value(x: Any, what: str) -> Value:
    if type(x) in arrays.NUMBERS:
        return np.asarray(x)
    if not isinstance(x, BaseArray | np.ndarray | np.generic):
        raise LoopwrightError(f"{what} must be an array or a number, got {x!r}.")
    return as_value(value_of(check_subclass(x)))


def _differentiable(leaves: Sequence[Any]) -> list[Value]:
    are_arrays = [type(x) is np.ndarray or isinstance(x, BaseArray) for x in leaves]
    if any(are_arrays) and (recorder := current_recorder()):
        recorder.should_record(grad, leaves[are_arrays.index(True)].size)
    values = [
        as_value(placed(x) if is_array else _value(x, "each argument to differentiate by"))
        for x, is_array in zip(leaves, are_arrays, strict=True)
    ]
    if wrong := [x.dtype for x in values if not is_float(x.dtype)]:
        raise LoopwrightError(
            f"cannot differentiate by a value of type {wrong[0]}. Make it a float, as in 2.0."
        )
    return values


def _loss(result: Any, has_aux: bool) -> Value:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise LoopwrightError("with has_aux, the function must return a pair: (loss, more).")
    loss = _value(result[0] if has_aux else result, "the result of a function under grad")
    if loss.size != 1:
        raise LoopwrightError(
            f"grad needs a function that returns one number, and this one returns the shape "
            f"{loss.shape}.\n  Sum it, or use lw.vjp."
        )
    return loss


def _seed(value: Value, given: Any, what: str) -> Value:
    """Checks the user's tangent or cotangent of `value`, and casts it to match."""
    if (seed := _value(given, f"a {what}")).shape != value.shape:
        raise LoopwrightError(f"a {what} must have the shape {value.shape}, got {seed.shape}.")
    return G.cast(seed, value.dtype)


def _untraced(leaf: Any) -> Any:
    """Returns a result without the tracers of the differentiation that has just ended."""
    return _copy_of(leaf, value_of(leaf)) if isinstance(leaf, BaseArray) else leaf


def _copy_of(leaf: Any, value: Any) -> Any:
    """Returns a copy of `value` as the kind of object that `leaf` is: array, scalar or number."""
    if not isinstance(value, Traced | np.ndarray):
        return value
    value = value if role_of(leaf) is Role.ARRAY else arrays.forced(value)
    if isinstance(value, Traced) or (role := role_of(leaf)) is Role.ARRAY:
        return new_array(_fresh(value), role_of(leaf))
    return value.item() if role is Role.NUMBER and not isinstance(leaf, BaseArray) else value[()]


def _fresh(value: Any) -> Any:
    return value if isinstance(value, Traced) else np.array(value)


def _as_user_arrays(values: Sequence[Any], others: Sequence[Any] = ()) -> Iterator[Any]:
    """Wraps derivatives as writable arrays. Only read-only or aliased ones are copied."""
    seen = {id(x if getattr(x, "base", None) is None else x.base) for x in others}
    for value in values:
        if type(value) is np.ndarray:
            owner: Any = value if value.base is None else value.base
            is_own = value.flags.writeable and getattr(owner, "size", -1) == value.size
            value = value if is_own and id(owner) not in seen else value.copy()
            seen.add(id(owner))
        yield as_result(value)
