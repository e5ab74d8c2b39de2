"""`custom_derivative`: functions whose derivatives are rules that a user gives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from loopwright.errors import LoopwrightError
from loopwright.graph.autodiff.rules import zeros_like
from loopwright.graph.control.batching import Batch, Batched
from loopwright.graph.ir.node import (
    HOST,
    Array,
    Traced,
    Value,
    bind_call,
    is_float,
    type_of,
)
from loopwright.graph.ir.tracers import Tangents, Tracer
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._core import tracing
from loopwright.numpy._core.access import value_of
from loopwright.numpy._core.arrays import as_result, new_array
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.pytrees import Function, flatten, flatten_like, tree_map
from loopwright.transforms.batching import vmap
from loopwright.transforms.leaves import (
    checked_seed,
    checked_value,
    copy_of,
    fresh,
    is_array,
)
from loopwright.transforms.staging import Body, Staged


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
        if Pair in map(type, values := [value_of(x) for x in leaves]):
            raise LoopwrightError(
                f"{self.name} has rules of its own, and so takes only real arrays."
            )
        if not (tracers := [x for x in values if type(x) in (Tracer, Batched, Staged)]):
            return self.function(*args, **kwargs)
        if type(top := max(tracers, key=lambda x: x.level)) is Batched:
            return self._batched(top.batch, args, kwargs)
        if type(top) is Staged:
            return self._staged(top.body, args, kwargs)
        operands, notes = (mode := top.mode).unwrapped(values)
        below = (
            x
            for x in (tracing.current_state() or tracing.TraceState()).modes
            if x.level < mode.level
        )
        with tracing.updated_state(modes=tuple(below)):
            result = self(*build(map(copy_of, leaves, operands)), **kwargs)
        outputs, rebuild = flatten(result)
        results = [checked_value(x, f"a result of {self.name}") for x in outputs]
        if any(isinstance(x, Traced) and x.level >= mode.level for x in results):
            raise LoopwrightError(
                f"{self.name} has rules of its own, so each array that it is differentiated by "
                "must be a positional argument."
            )
        call = _CustomCall(self, build(map(copy_of, leaves, operands)), kwargs, result)
        return rebuild(map(copy_of, outputs, mode.wrap_results(call, notes, operands, results)))

    def _batched(self, batch: Batch, args: Any, kwargs: Any) -> Any:
        """Calls a function of the whole batch, whose rules are these ones under `vmap`."""

        def over_arrays(f: Function) -> Function:
            def whole(*given: Any) -> Any:
                axes = tree_map(lambda x: 0 if is_array(x) else None, given)
                return vmap(lambda *own: f(*own, **kwargs), axes)(*given)

            return whole

        def stacked(x: Any) -> Any:
            return new_array(batch.whole(checked_value(x, "an argument"))) if is_array(x) else x

        other = CustomFunction(over_arrays(self.function))
        other.name, other.rules = self.name, {x: over_arrays(f) for x, f in self.rules.items()}
        found = other(*tree_map(stacked, args))
        return tree_map(lambda x: x if x is None else as_result(Batched(batch, value_of(x))), found)

    def _staged(self, body: Body, args: Any, kwargs: Any) -> Any:
        """Makes the call a node, since the body of a loop is differentiated after it is traced."""
        result = self.function(*args, **kwargs)
        if any(isinstance(x, Traced) for x in map(value_of, flatten(kwargs)[0])):
            raise LoopwrightError(f"in {body.name}, {self.name} takes arrays only by position.")
        outputs, rebuild = flatten(result)
        types = tuple(type_of(checked_value(x, f"a result of {self.name}")) for x in outputs)
        given = [checked_value(x, "an argument") for x in flatten(args)[0] if is_array(x)]
        call = _LaterCall(self.name, self, types, args, kwargs, result)
        return rebuild(map(as_result, bind_call(HOST, call, given)))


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
        return None if given is None else checked_seed(value, given, what)


@dataclass(frozen=True, eq=False, repr=False)
class _LaterCall(HostCall):
    """A call of a `CustomFunction` in a graph. Its operands replace the arrays in `args`."""

    args: Any
    kwargs: Any
    result: Any

    def __call__(self, *arrays: Array) -> Sequence[Array]:
        found = flatten(self.function(*self._arguments(arrays), **self.kwargs))[0]
        return [np.asarray(x, own.dtype) for x, own in zip(found, self.types, strict=True)]

    def jvp(self, tangents: Tangents, operands: Any, results: Any) -> Tangents:  # type: ignore[override]
        with tracing.staging():
            return self._call(operands, results).jvp(
                self._spread(tangents), self._spread(operands), results
            )

    def vjp(self, cotangents: Tangents, operands: Any, results: Any, wanted: Any) -> Tangents:  # type: ignore[override]
        call = self._call(operands, results)
        with tracing.staging():
            found = call.vjp(cotangents, self._spread(operands), results, self._spread(wanted))
        return list(compress(found, map(is_array, flatten(self.args)[0])))

    def _call(self, operands: Sequence[Value], results: Sequence[Value]) -> _CustomCall:
        result = flatten(self.result)[1](as_result(fresh(x)) for x in results)
        return _CustomCall(self.function, self._arguments(operands), self.kwargs, result)  # type: ignore[arg-type]

    def _arguments(self, operands: Sequence[Value]) -> Any:
        rest = iter(operands)
        return tree_map(lambda x: as_result(fresh(next(rest))) if is_array(x) else x, self.args)

    def _spread(self, items: Sequence[Any]) -> list[Any]:
        """Returns an item for each leaf of `args`: one of `items` for an array, and else None."""
        rest = iter(items)
        return [next(rest) if is_array(x) else None for x in flatten(self.args)[0]]


def _with_zeros(tree: Any, values: Sequence[Any], seeds: Tangents) -> Any:
    """Returns `seeds` in the structure of `tree`, with zeros for the floats that have none."""
    zeros = (zeros_like(x) if hasattr(x, "dtype") and is_float(x.dtype) else None for x in values)
    own = (zero if seed is None else seed for zero, seed in zip(zeros, seeds, strict=True))
    return flatten(tree)[1](None if x is None else as_result(fresh(x)) for x in own)
