"""Registers the rules, and lets them call NumPy on complex values."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loopwright.graph.autodiff.modes import run_backwards
from loopwright.graph.autodiff.rules import or_zeros
from loopwright.graph.ir.node import HOST, Shape, Type, as_list, bind_call
from loopwright.graph.ops.calls import HostCall
from loopwright.numpy._core.dispatch import lnp, write_out
from loopwright.numpy._core.fallbacks import COMPLEX_RULES
from loopwright.numpy._core.operands import UnsupportedError, operand, promoted
from loopwright.numpy._core.pairs import Pair
from loopwright.numpy._core.parts import array_of, has_complex, parts_of
from loopwright.numpy._core.pytrees import Function, map_results


def rule(original: Any, *given: Any, takes_reals: bool = False) -> Callable[[Function], Function]:
    """Is like `implements`. The rule may return a `Pair`, and is for complex arguments only."""

    def register(implementation: Function) -> Function:
        signature = inspect.signature(function := partial(implementation, *given))

        def apply(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            if not (takes_reals or has_complex((args, kwargs, out))):
                raise UnsupportedError
            try:
                signature.bind(*args, **kwargs)
            except TypeError:
                raise UnsupportedError from None
            result = function(*args, **kwargs)
            return write_out(map_results(_as_array, result), out)

        COMPLEX_RULES[original] = apply
        return implementation

    return register


def _as_array(x: Any) -> Any:
    return array_of(x) if type(x) is Pair else x


def pairs_of(*given: Any) -> list[Pair]:
    """Converts operands to pairs of one dtype, by NumPy's promotion rules."""
    parts = [lnp.array(x) if type(x) in (list, tuple) else x for y in given for x in parts_of(y)]
    dtype = np.result_type(promoted(*parts)[0].dtype, 1j).type().real.dtype
    return list(_paired(operand(x, dtype) for x in parts))


def _paired(parts: Iterable[Any]) -> Iterator[Pair]:
    return map(Pair, *[iter(parts)] * 2)


@dataclass(frozen=True, eq=False, repr=False)
class _Call(HostCall):
    """Its operands and results are the parts of complex values."""

    rule: Function
    adjoint: Function | None
    takes_stacks = True

    def jvp(self, tangents: Any, operands: Any, results: Any) -> Any:  # type: ignore[override]
        own = or_zeros(tangents, operands)
        return [x for pair in self.rule(*_paired([*own, *operands, *results])) for x in pair]

    def vjp(self, cotangents: Any, operands: Any, results: Any, wanted: Any) -> Any:  # type: ignore[override]
        if self.adjoint:
            return list(self.adjoint(Pair(*or_zeros(cotangents, results))))
        return run_backwards(lambda x: self.jvp(x, operands, results), operands, cotangents)


def call(
    name: str,
    function: Function,
    operands: Sequence[Pair],
    shapes: Sequence[Shape],
    rule: Function,
    adjoint: Function | None = None,
) -> list[Pair]:
    """Applies a function of NumPy's, which must map itself over leading axes.

    `rule(*tangents, *operands, *results)` returns the results' tangents. A linear function is its
    own rule, so that cannot be run backwards, and it needs its `adjoint`.
    """
    dtype = operands[0].real.dtype

    def on_parts(*parts: Any) -> list[Any]:
        results = as_list(function(*(x.settled() for x in _paired(parts))))
        return [np.array(part, dtype) for x in results for part in (x.real, x.imag)]

    types = tuple(Type(shape, dtype) for shape in shapes for _ in range(2))
    given = [x for pair in operands for x in pair]
    return list(_paired(bind_call(HOST, _Call(name, on_parts, types, rule, adjoint), given)))
