"""Wraps a kernel or a graph as a differentiable call, for `np.wrap` and the PyTorch bridge."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from loopwright import te
from loopwright.errors import LoopwrightError
from loopwright.graph.graph import Graph
from loopwright.graph.ir.inputs import in_order
from loopwright.graph.ir.node import Value, type_of
from loopwright.graph.nested import GraphCall
from loopwright.graph.ops.calls import KernelCall
from loopwright.runtime import Module

_KEPT = 64  # kernels of one function of tensors, each for other shapes


class Wrapped:
    """One calling interface for each kind of `source` that the NumPy and PyTorch `wrap` take."""

    def __init__(self, source: Any) -> None:
        from loopwright.graph.runtime.executable import Executable  # which loads the compiler

        self._call: GraphCall | KernelCall | None = None
        if isinstance(source, Executable):
            self._call = GraphCall.of_executable(source)
        elif isinstance(source, Graph):
            self._call = GraphCall(source)
        elif isinstance(source, Module):
            self._call = KernelCall.of(_arguments(source), source)
        elif isinstance(source, list | tuple):
            self._call = KernelCall.of(source)
        elif callable(source) and not isinstance(source, te.Tensor):
            self._kernel = functools.lru_cache(_KEPT)(
                functools.partial(KernelCall.of_function, source)
            )
        else:
            raise LoopwrightError(
                "wrap takes a graph, an executable, a compiled module, a list of tensors such as "
                f"[A, B, C], or a function from tensors to tensors. It got {source!r}."
            )
        self.name: str = str(self._call) if self._call else getattr(source, "__name__", "kernel")
        self.has_effects = isinstance(self._call, GraphCall) and bool(self._call.graph.effects)

    def arranged(self, args: Sequence[Any], named: dict[str, Any]) -> list[Any]:
        """Returns the arguments in the order of the inputs. They may also be given by name."""
        if self._call is None:
            if named:
                raise LoopwrightError(f"{self.name} takes its arrays by position.")
            return list(args)
        names = self._call.names
        if named and len(args) + len(named) == len(names):
            return in_order(dict(zip(names, args, strict=False)) | named, names)
        if named or len(args) != len(names):
            raise LoopwrightError(
                f"{self.name} takes its inputs ({', '.join(names)}) and returns its outputs. "
                f"It got {len(args) + len(named)} arguments."
            )
        return list(args)

    def __call__(self, operands: Sequence[Value]) -> Sequence[Value]:
        return (self._call or self._kernel(tuple(map(type_of, operands)))).apply(operands)


def _arguments(module: Module) -> Any:
    if (found := getattr(module, "arguments", {}).get(module.entry_name)) is None:
        raise LoopwrightError(
            f"{module.entry_name} has only its code, and a derivative needs its tensors.\n  Wrap "
            "those, or a module that lw.compile, lw.build of a schedule, or a tuning result has "
            "made in this process."
        )
    return found
