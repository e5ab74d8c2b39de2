"""`scan`, `fori_loop`, `while_loop`, `cond` and `checkpoint`, which run as compiled graphs."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from loopwright import graph as G
from loopwright.errors import LoopwrightError
from loopwright.graph.control.branches import truth_of
from loopwright.graph.control.loops import Values, repeated
from loopwright.graph.ir.node import Traced, Type, Value, type_of
from loopwright.numpy._core.arrays import Role, role_of
from loopwright.numpy._core.pytrees import Function
from loopwright.transforms.leaves import as_user_arrays, checked_value, is_array, reals_like
from loopwright.transforms.staging import Body, arrays_of, run


def scan(
    f: Function, init: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Repeats `state, y = f(state, x)` for each row x of `xs`. Returns the state and the stacked y.

    All of those may be pytrees. Without `xs`, give the `length`. `f` is traced and not run for each
    row, and must keep the shapes and dtypes of the state.
    """
    leaves, build = arrays_of(xs)
    rows = [checked_value(x, "what scan goes through") for x in leaves]
    counts = {x.shape[0] if x.ndim else -1 for x in rows} | {length} - {None}
    if len(counts) != 1 or (count := operator.index(*counts)) < 0:  # type: ignore[arg-type]
        shapes = ", ".join(str(x.shape) for x in rows) or "none"
        raise LoopwrightError(
            f"scan needs one number of steps. The arrays are {shapes}, and length is {length}."
        )

    def step(body: Body, state: Any) -> Any:
        made = f(state, build(body.input(Type(x.shape[1:], x.dtype)) for x in rows))
        if not isinstance(made, list | tuple) or len(made) != 2:
            raise LoopwrightError(f"the function of a scan must return (state, y), got {made!r}.")
        return made

    body, state, ys = _loop_body("the body of a scan", step, init)
    n, m = len(state), len(state) + len(rows)

    def loop(*given: Value) -> Values:
        def apply(*groups: Values) -> tuple[Values, Values]:
            made = body(*(x for group in groups for x in group))
            return made[:n], made[n:]

        last, stacked = repeated(apply, given[:n], given[n:m], given[m:], count, bool(reverse))
        return [*last, *stacked]

    key, given = (n, m, count, bool(reverse), *body.steps), [*state, *rows, *body.captured]
    return _results((init, ys), run("scan", key, loop, given), given)  # type: ignore[no-any-return]


def while_loop(cond_fun: Function, body_fun: Function, init_val: Any) -> Any:
    """Repeats `state = body_fun(state)` while `cond_fun(state)`. Returns the last state."""
    body, state, _ = _loop_body("the body of a loop", lambda _, x: (body_fun(x), None), init_val)
    test, n = Body("the condition of a loop"), len(state)
    test.trace(cond_fun, arrays_of(init_val)[1](test.input(type_of(x)) for x in state))
    if len(test.outputs) != 1:
        raise LoopwrightError("the condition of a loop must give one value.")

    def loop(*given: Value) -> Values:
        def tested(now: Values, fixed: Values) -> Values:
            (goes_on,) = test(*now, *fixed[len(body.captured) :])
            return [truth_of(goes_on, test.name), *now]

        def apply(now: Values, _: Values, fixed: Values) -> tuple[Values, Values]:
            return tested(body(*now[1:], *fixed[: len(body.captured)]), fixed), ()

        return repeated(apply, tested(given[:n], given[n:]), (), given[n:], None)[0][1:]

    key, given = (n, *body.steps, *test.steps), [*state, *body.captured, *test.captured]
    return _results(init_val, run("while_loop", key, loop, given), given)


def fori_loop(lower: Any, upper: Any, body_fun: Function, init_val: Any) -> Any:
    """Repeats `state = body_fun(i, state)` for each i in `range(lower, upper)`."""
    bounds = [checked_value(x, "a bound of fori_loop") for x in (lower, upper)]
    if wrong := [type_of(x) for x in bounds if x.shape or x.dtype.kind not in "iu"]:
        raise LoopwrightError(f"the bounds of fori_loop must be integers, got {wrong[0]}.")

    def step(state: Any) -> Any:
        return state[0] + 1, body_fun(*state)

    first = *as_user_arrays([G.cast(bounds[0], np.int64)], bounds), init_val
    if any(isinstance(x, Traced) for x in bounds):
        return while_loop(lambda state: state[0] < upper, step, first)[1]
    count = max(int(bounds[1]) - int(bounds[0]), 0)  # type: ignore[arg-type]
    return scan(lambda state, _: (step(state), None), first, length=count)[0][1]


def cond(pred: Any, true_fun: Function, false_fun: Function, *operands: Any) -> Any:
    """`true_fun(*operands) if pred else false_fun(*operands)`, for a `pred` that may be traced.

    The two results must be alike in structure, shapes and dtypes.
    """
    test = truth_of(checked_value(pred, "the predicate of cond"), "the predicate of cond")
    if not isinstance(test, Traced):
        return (true_fun if test else false_fun)(*operands)
    first, second = Body("a branch of cond"), Body("a branch of cond")
    result = first.trace(true_fun, *first.staged(operands))
    given = second.staged(operands)
    second.trace(lambda: _in_order_of(result, false_fun(*given), "the results of both branches"))
    _require_alike("the results of both branches", first.outputs, second.outputs)
    n = len(first.captured)

    def branches(chosen: Value, *given: Value) -> Any:
        return G.cond(chosen, lambda *x: first(*x[:n]), lambda *x: second(*x[n:]), *given)

    key, given = (n, *first.steps, *second.steps), [test, *first.captured, *second.captured]
    return _results(result, run("cond", key, branches, given), given)


def checkpoint(f: Function) -> Function:
    """Returns `f`, with a gradient that recomputes its intermediates instead of keeping them."""

    @functools.wraps(f, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        own, named = (body := Body("a function under checkpoint")).staged((args, kwargs))
        result, given = body.trace(lambda: f(*own, **named)), body.captured
        return _results(result, run("checkpoint", tuple(body.steps), body, given), given)

    return checkpointed


def _loop_body(name: str, step: Callable[[Body, Any], Any], init: Any) -> tuple[Body, Values, Any]:
    """Traces `step`, which gives the next state and more. Returns the first state and that more.

    A Python number in `init` takes the dtype that a step gives it.
    """
    leaves, build = arrays_of(init)
    state = [checked_value(x, "the state of a loop") for x in leaves]

    def traced(roles: Sequence[Role]) -> tuple[Body, Any]:
        def apply() -> Any:
            made, more = step(body, build(map(body.input, map(type_of, state), roles)))
            return _in_order_of(init, made, "a loop's state after a step"), more

        return (body := Body(name)), body.trace(apply)[1]

    roles = list(map(role_of, leaves))
    body, more = traced(roles)
    if Role.NUMBER in roles:
        for n, (role, after) in enumerate(zip(roles, body.outputs, strict=False)):
            if role is Role.NUMBER:
                state[n] = G.cast(state[n], np.result_type(_number(state[n]), after.dtype))
        body, more = traced([Role.ARRAY] * len(state))
    _require_alike("a loop's state before and after a step", state, body.outputs[: len(state)])
    return body, state, more


def _number(value: Value) -> Any:
    return value.dtype.type().item()


def _in_order_of(model: Any, tree: Any, what: str) -> list[Any]:
    """Returns the leaves of `tree`, which must be nested as `model` is."""
    leaves = reals_like(model, tree, what)
    if wrong := [x for x in leaves if x is not None and not np.isscalar(x) and not is_array(x)]:
        raise LoopwrightError(f"{what} must be nested alike, got {wrong[0]!r} for an array.")
    return leaves


def _require_alike(what: str, first: Values, second: Values) -> None:
    if list(map(type_of, first)) != list(map(type_of, second)):
        a, b = (", ".join(str(type_of(x)) for x in own) or "nothing" for own in (first, second))
        raise LoopwrightError(f"{what} must have the same shapes and dtypes, got {a} and {b}.")


def _results(like: Any, values: Values, inputs: Values) -> Any:
    return arrays_of(like)[1](as_user_arrays(values, inputs))
